"""The ways in which a body is cut into events, and which of them a reply uses."""

import re

from stallwatch._formats.model.framing.aws import AwsEventStream
from stallwatch._formats.model.framing.base import Framing
from stallwatch._formats.model.framing.json_objects import JsonObjects
from stallwatch._formats.model.framing.lines import Lines
from stallwatch._formats.model.framing.sse import ServerSentEvents

# Servers get content types wrong, so the body's first bytes have a say as well. The first row that
# fits wins: a part of the content type, how the body starts, and the framing.
_FRAMINGS: tuple[tuple[str, re.Pattern[bytes], type[Framing]], ...] = (
    ("amazon.eventstream", re.compile(rb""), AwsEventStream),
    ("text/event-stream", re.compile(rb"(?:[A-Za-z][\w-]{0,30})?[:\r\n]"), ServerSentEvents),
    ("ndjson", re.compile(rb"\{"), Lines),
    ("jsonl", re.compile(rb"\{"), Lines),
    ("", re.compile(rb"data:|event:|:\s"), ServerSentEvents),
)
_MAY_YET_BE_A_FIELD = re.compile(rb"[A-Za-z][\w-]{0,30}")


def choose_framing(content_type: str, start: bytes) -> type[Framing] | None:
    """The framing of a body that begins with `start`, or None if it is too soon to say."""
    for part, pattern, framing in _FRAMINGS:
        if part in content_type and pattern.match(start):
            return framing
    if "text/event-stream" in content_type and _MAY_YET_BE_A_FIELD.fullmatch(start):
        return None
    if any(field.startswith(start) for field in (b"data:", b"event:", b":")):
        return None
    return JsonObjects
