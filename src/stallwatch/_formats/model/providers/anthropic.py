"""Anthropic's Messages API, which is the same on Vertex AI and inside Bedrock's chunks."""

from stallwatch._formats.model.providers.base import (
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_TEXT = text_after(rb'_delta", ?"text')
_IN_BLOCK = text_after(rb'_delta", ?"(?:thinking|partial_json)')


def read(kind: str, event: Event) -> Meaning | None:
    match kind:
        case "content_block_delta":
            delta = event.get("delta")
            in_block = dig(delta, "text") is None and dig(delta, "citation") is None
            shortcut = _IN_BLOCK if in_block else _TEXT
            return Meaning(content=content_of(delta), in_block=in_block, shortcut=shortcut)
        case "content_block_start":
            block = event.get("content_block")
            return _read_blocks([block], in_block=dig(block, "type") != "text")
        case "content_block_stop":
            return Meaning(in_block=False)
        case "message_delta":
            return Meaning(
                ended=bool(dig(event, "delta", "stop_reason")),
                counts={"tokens": dig(event, "usage", "output_tokens")},
            )
        case "message_start" | "message_stop":
            # The token count in "message_start" is there even if an error is all that follows.
            return Meaning()
        case "message" if "stop_reason" in event:
            return _read_blocks(event.get("content"), ended=True)
    return None


def _read_blocks(blocks: object, *, ended: bool = False, in_block: bool = False) -> Meaning:
    tools = [block.get("name") for block in objects(blocks) if block.get("type") == "tool_use"]
    return Meaning(content=content_of(blocks), ended=ended, tools=tools, in_block=in_block)
