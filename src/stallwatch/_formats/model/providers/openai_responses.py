"""OpenAI's Responses API: its events, and the response that is sent whole or polled for."""

import re

from stallwatch._formats.model.providers import llama_cpp
from stallwatch._formats.model.providers.base import Event, Meaning, dig, has_value, objects

_DELTA = re.compile(rb'"delta": ?"[^"]')
# The server runs every other kind of call itself, so the agent does not wait for those.
_CALLS = ("function_call", "custom_tool_call")
_TOOL_STAGES = ("in_progress", "searching", "interpreting", "generating")


def read(kind: str, event: Event) -> Meaning | None:
    if event.get("object") == "response":
        return _read_response(event.get("status", "completed"), event)
    if not kind.startswith("response."):
        return None
    subject, _, stage = kind.removeprefix("response.").rpartition(".")
    if not subject and stage in ("created", "queued", "in_progress"):
        return Meaning(counts=llama_cpp.counts(event))
    if not subject:
        return _read_response(stage, event.get("response"))
    if stage == "delta":
        return Meaning(content=has_value(event.get("delta")), shortcut=_DELTA)
    if subject == "output_item":
        # An item is announced before any work on it. One that is done may be hidden reasoning.
        item = event.get("item")
        return Meaning(content=stage == "done" or bool(dig(item, "name")), tools=_tools([item]))
    if stage in ("added", "done"):
        fields = ("part", "text", "refusal", "arguments", "input", "code", "command", "annotation")
        return Meaning(content=has_value(*map(event.get, fields)))
    if stage in _TOOL_STAGES:
        # Each of the server's own tool calls reaches a stage once, however often it says so.
        index = event.get("output_index")
        return Meaning(counts={stage: index + 1 if isinstance(index, int) else 1})
    return Meaning(content=True)


def _read_response(status: object, response: object) -> Meaning:
    if status in ("queued", "in_progress"):
        return Meaning()
    if status in ("failed", "cancelled"):
        return Meaning(failed=status == "failed")
    return Meaning(ended=True, tools=_tools(dig(response, "output")))


def _tools(items: object) -> list[object]:
    return [item.get("name") for item in objects(items) if item.get("type") in _CALLS]
