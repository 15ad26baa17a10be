"""OpenAI's Responses API: its events, and the response that is sent whole or polled for."""

from stallwatch._formats.model.providers import llama_cpp
from stallwatch._formats.model.providers.base import (
    Content,
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_DELTA = text_after(rb'"delta')
# The server runs every other kind of call itself, so the agent does not wait for those.
_CALLS = ("function_call", "custom_tool_call")
_TOOL_STAGES = ("in_progress", "searching", "interpreting", "generating")


def read(kind: str, event: Event) -> Meaning | None:
    if event.get("object") == "response":
        meaning = _read_response(event.get("status", "completed"), event)
        content = content_of(event.get("output")) if meaning.ended else Content.NONE
        return meaning._replace(content=content)
    if not kind.startswith("response."):
        return None
    subject, _, stage = kind.removeprefix("response.").rpartition(".")
    if not subject and stage in ("created", "queued", "in_progress"):
        return Meaning(counts=llama_cpp.counts(event))
    if not subject:
        return _read_response(stage, event.get("response"))
    if stage == "delta":
        return Meaning(content=content_of(event.get("delta")), shortcut=_DELTA)
    if subject == "output_item":
        # An item is announced before any work on it. One that is done may be hidden reasoning.
        item = event.get("item")
        return Meaning(
            content=Content.REAL if stage == "done" else content_of(dig(item, "name")),
            tools=_tools([item]),
            in_block=stage != "done" and dig(item, "type") != "message",
        )
    if stage in ("added", "done"):
        fields = ("part", "text", "refusal", "arguments", "input", "code", "command", "annotation")
        return Meaning(content=content_of(*map(event.get, fields)))
    if stage in _TOOL_STAGES:
        # Each of the server's own tool calls reaches a stage once, however often it says so.
        index = event.get("output_index")
        return Meaning(counts={stage: index + 1 if isinstance(index, int) else 1})
    return Meaning(content=Content.REAL)


def _read_response(status: object, response: object) -> Meaning:
    if status in ("queued", "in_progress"):
        return Meaning()
    if status in ("failed", "cancelled"):
        return Meaning(failed=status == "failed")
    return Meaning(ended=True, tools=_tools(dig(response, "output")))


def _tools(items: object) -> list[object]:
    return [item.get("name") for item in objects(items) if item.get("type") in _CALLS]
