"""Bedrock's Converse API, and the formats of Nova, Llama and Titan under `invoke`."""

from stallwatch._formats.model.providers.base import (
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_TEXT = text_after(rb'"delta": ?\{"text')
_IN_BLOCK = text_after(rb'"delta": ?\{"(?:reasoningContent|toolUse)": ?\{"(?:text|input)')
_SAY_NOTHING = ("messageStart", "contentBlockStop", "metadata")
_KINDS = (*_SAY_NOTHING, "contentBlockStart", "contentBlockDelta", "messageStop")


def read(kind: str, event: Event) -> Meaning | None:
    # Converse names an event in its frame. Nova puts the same event under that name as a key.
    if len(event) == 1 and (key := next(iter(event))) in _KINDS and isinstance(event[key], dict):
        kind, event = key, event[key]
    if kind == "contentBlockDelta":
        delta = event.get("delta")
        in_block = dig(delta, "text") is None and dig(delta, "citation") is None
        shortcut = _IN_BLOCK if in_block else _TEXT
        return Meaning(content=content_of(delta), in_block=in_block, shortcut=shortcut)
    if kind == "contentBlockStart":
        return _read_blocks([event.get("start")], in_block=bool(event.get("start")))
    if kind == "messageStop":
        return Meaning(ended=True)
    if kind in _SAY_NOTHING:
        # Other services send events called "metadata" too.
        return Meaning(in_block=False) if kind != "metadata" or "usage" in event else None
    if "stopReason" in event and "output" in event:
        return _read_blocks(dig(event, "output", "message", "content"), ended=True)
    if "generation_token_count" in event or "totalOutputTextTokenCount" in event:
        return Meaning(
            content=content_of(event.get("generation"), event.get("outputText")),
            ended=bool(event.get("stop_reason") or event.get("completionReason")),
            counts={"tokens": event.get("generation_token_count")},
        )
    return None


def _read_blocks(blocks: object, *, ended: bool = False, in_block: bool = False) -> Meaning:
    uses = [block.get("toolUse") for block in objects(blocks)]
    tools = [dig(use, "name") for use in uses if dig(use, "type") != "server_tool_use"]
    return Meaning(content=content_of(blocks), ended=ended, tools=tools, in_block=in_block)
