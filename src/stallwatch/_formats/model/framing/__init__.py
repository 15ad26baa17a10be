"""The ways in which a body is cut into events, and which of them a reply uses."""

import re
from codecs import BOM_UTF8

from stallwatch._formats.model.framing.aws import AwsEventStream
from stallwatch._formats.model.framing.base import Framing
from stallwatch._formats.model.framing.json_objects import JsonObjects
from stallwatch._formats.model.framing.lines import Lines, Text
from stallwatch._formats.model.framing.sse import ServerSentEvents
from stallwatch._formats.model.judge import Judge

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


class AnyFraming(Framing):
    """Waits until a body's first bytes show its framing, and then hands it on to that."""

    def __init__(self, judge: Judge, content_type: str, *, is_open_ended: bool = False) -> None:
        super().__init__(judge)
        self._content_type = content_type
        self._may_be_lines = is_open_ended and "text/plain" in content_type and not judge.is_call
        self._start = b""
        self._past_bom = False
        self.chosen: Framing | None = None

    def feed(self, data: bytes) -> bool:
        if self.chosen is not None:
            return self.chosen.feed(data)
        start = self._start + data
        if not self._past_bom and not BOM_UTF8.startswith(start):
            start, self._past_bom = start.removeprefix(BOM_UTF8), True
        self._start = start = start.lstrip()
        if not (start and self._past_bom and (kind := _choose(self._content_type, start))):
            return False
        self._start = b""
        self.chosen = self._make(kind, start)
        return self.chosen.feed(start)

    def finish(self) -> bool:
        return self.chosen.finish() if self.chosen else self.judge.fragment(self._start)

    def _make(self, kind: type[Framing], start: bytes) -> Framing:
        judge = self.judge
        if kind is AwsEventStream:
            return AwsEventStream(judge, parts=AnyFraming(judge, ""))
        if kind is JsonObjects and not judge.is_call:
            judge.may_be_no_stream = True
            if self._may_be_lines:
                return Lines(judge) if start.startswith(b"{") else Text(judge)
        return kind(judge)


def _choose(content_type: str, start: bytes) -> type[Framing] | None:
    """The framing of a body that begins with `start`, or None if it is too soon to say."""
    for part, pattern, framing in _FRAMINGS:
        if part in content_type and pattern.match(start):
            return framing
    if "text/event-stream" in content_type and _MAY_YET_BE_A_FIELD.fullmatch(start):
        return None
    if any(field.startswith(start) for field in (b"data:", b"event:", b":")):
        return None
    return JsonObjects
