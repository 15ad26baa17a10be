"""Bedrock's Converse API, and the formats of Nova, Llama and Titan under `invoke`."""

import re

from stallwatch._formats.model.providers.base import Event, Meaning, dig, has_value, objects

_DELTA = re.compile(
    rb'"delta": ?\{(?:"(?:reasoningContent|toolUse)": ?\{)?"(?:text|input)": ?"[^"]'
)
_SAY_NOTHING = ("messageStart", "contentBlockStop", "metadata")
_KINDS = (*_SAY_NOTHING, "contentBlockStart", "contentBlockDelta", "messageStop")


def read(kind: str, event: Event) -> Meaning | None:
    # Converse names an event in its frame. Nova puts the same event under that name as a key.
    if len(event) == 1 and (key := next(iter(event))) in _KINDS and isinstance(event[key], dict):
        kind, event = key, event[key]
    if kind == "contentBlockDelta":
        return Meaning(content=has_value(event.get("delta")), shortcut=_DELTA)
    if kind == "contentBlockStart":
        return _read_blocks([event.get("start")])
    if kind == "messageStop":
        return Meaning(ended=True)
    if kind in _SAY_NOTHING:
        # Other services send events called "metadata" too.
        return Meaning() if kind != "metadata" or "usage" in event else None
    if "stopReason" in event and "output" in event:
        return _read_blocks(dig(event, "output", "message", "content"), ended=True)
    if "generation_token_count" in event or "totalOutputTextTokenCount" in event:
        return Meaning(
            content=has_value(event.get("generation"), event.get("outputText")),
            ended=has_value(event.get("stop_reason"), event.get("completionReason")),
            counts={"tokens": event.get("generation_token_count")},
        )
    return None


def _read_blocks(blocks: object, *, ended: bool = False) -> Meaning:
    uses = [block.get("toolUse") for block in objects(blocks)]
    tools = [dig(use, "name") for use in uses if dig(use, "type") != "server_tool_use"]
    return Meaning(content=has_value(blocks), ended=ended, tools=tools)
