"""Anthropic's Messages API, which is the same on Vertex AI and inside Bedrock's chunks."""

import re

from stallwatch._formats.model.providers.base import Event, Meaning, dig, has_value, objects

_DELTA = re.compile(rb'_delta", ?"(?:text|thinking|partial_json)": ?"[^"]')


def read(kind: str, event: Event) -> Meaning | None:
    match kind:
        case "content_block_delta":
            return Meaning(content=has_value(event.get("delta")), shortcut=_DELTA)
        case "content_block_start":
            return _read_blocks([event.get("content_block")])
        case "message_delta":
            return Meaning(
                ended=bool(dig(event, "delta", "stop_reason")),
                counts={"tokens": dig(event, "usage", "output_tokens")},
            )
        case "message_start" | "content_block_stop" | "message_stop":
            # The token count in "message_start" is there even if an error is all that follows.
            return Meaning()
        case "message" if "stop_reason" in event:
            return _read_blocks(event.get("content"), ended=True)
    return None


def _read_blocks(blocks: object, *, ended: bool = False) -> Meaning:
    tools = [block.get("name") for block in objects(blocks) if block.get("type") == "tool_use"]
    return Meaning(content=has_value(blocks), ended=ended, tools=tools)
