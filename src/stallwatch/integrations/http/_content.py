"""Telling content from keep-alives in a response's body.

Whatever is not known to be empty counts as content: a format that this module has never met must
not get a working agent stopped.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

_NO_CONTENT = frozenset(
    {
        *("", "ping", "pong", "heartbeat", "keepalive", "keep-alive", "keep_alive"),
        *("message_start", "response.created", "response.queued", "response.in_progress"),
    }
)
_FAILURES = frozenset({"error", "response.failed"})
_FIELDS = (b":", b"data:", b"event:", b"id:", b"retry:")
_LABELS = frozenset({"role", "type", "index", "id"})
_CHOICE_FIELDS = ("delta", "text", "content", "message", "finish_reason", "finishReason")
# Most events are a text delta of OpenAI's or Anthropic's, and need no parsing.
_TEXT_DELTA = re.compile(rb'"delta": ?(?:\{(?:"content"|"type": ?"text_delta", ?"text"): ?)?"[^"]')
_LONGEST_EVENT = 1 << 20
# A stream that has failed may still send an ending or two. One that sends more is working.
_EVENTS_TO_RECOVER = 3


class ContentReader:
    """Is fed a response's raw chunks, and says which of them brought content."""

    def __init__(self, response: Any) -> None:
        self._failed: bool = response.status_code >= 400
        self._delivered = False
        self._events: _Events | None = None
        self._sniffed = self._skimming = False
        encodings = []
        for name, value in response.headers.raw:
            name = name.lower()
            if name == b"content-type" and b"text/event-stream" in value.lower():
                self._events = _Events()
            elif name == b"content-encoding":
                encodings.append((name, value))
        self._decoder = None
        if encodings:
            # A second decoder of the library's own, so whatever it can read, we can.
            twin = type(response)(200, headers=encodings, content=iter(()))
            if hasattr(twin, "_get_content_decoder"):
                self._decoder = twin._get_content_decoder()
            else:
                self._events, self._sniffed = None, True  # a format that we cannot read

    @property
    def succeeded(self) -> bool:
        return self._delivered and not (self._failed or (self._events and self._events.doubts))

    def feed(self, chunk: bytes) -> bool:
        # The hot path: whole events, text among them, and no failure.
        if (
            self._skimming
            and chunk[-2:] == b"\n\n"
            and _TEXT_DELTA.search(chunk)
            and chunk.find(b'"error"') < 0
        ):
            return True
        if self._failed or not chunk:
            return False
        if self._decoder is None:
            found = self._read(chunk)
            self._skimming = found and self._events is not None and self._events.is_settled
        else:
            found = False
            try:
                decoded: bytes | Iterable[bytes] = self._decoder.decode(chunk)
                for piece in (decoded,) if isinstance(decoded, bytes) else decoded:
                    found |= self._read(piece)
            except Exception:  # for the client's own decoder to report
                self._failed = True
        self._delivered |= found
        return found

    def finish(self) -> None:
        """The body is complete. Only an event stream needs content to have succeeded."""
        self._delivered |= self._events is None

    def _read(self, data: bytes) -> bool:
        if self._events is None:
            if self._sniffed or not data.startswith((b"data:", b"event:", b": ")):
                self._sniffed |= bool(data)
                return bool(data) and not data.isspace()  # some APIs pad JSON while they work
            self._events = _Events()  # an event stream under another content type
        return self._events.feed(data)


class _Events:
    """Reassembles server-sent events from chunks that may end anywhere.

    Servers also send bare text or JSON under this content type, and leave out blank lines.
    """

    def __init__(self) -> None:
        self.doubts = 0  # the events with content that must yet follow the last error
        self._rest = b""
        self._after_cr = False
        self._name = b""
        self._data = b""

    @property
    def is_settled(self) -> bool:
        """Whether the next chunk can be judged by itself."""
        return not (self._rest or self._data or self._name or self._after_cr or self.doubts)

    def feed(self, chunk: bytes) -> bool:
        if not chunk:
            return False
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = (self._rest + chunk).splitlines()
        self._rest = b"" if not lines or chunk.endswith((b"\n", b"\r")) else lines.pop()

        found = False
        for line in lines:
            if line.startswith(b"data:"):
                if self._data and not _continues(self._data, line[5:]):
                    found |= self._dispatch()
                self._data += line[5:]
            elif not line:
                found |= self._dispatch()
                self._name = b""
            elif line.startswith(b"event:"):
                if self._name:
                    found |= self._dispatch()
                self._name = line[6:]
            elif not line.startswith(_FIELDS):
                found |= self._judge(b"", line)
        start = self._rest[:6]
        if start and not any(field.startswith(start[: len(field)]) for field in _FIELDS):
            self._rest = start  # bare text, whose line may never end
            return found or bool(chunk.strip())
        if len(self._rest) + len(self._data) > _LONGEST_EVENT:
            # An image, say. Keep just enough for the remainder to count as content too.
            self._rest, self._data = start, b"..."
            return True
        return found

    def _dispatch(self) -> bool:
        data, self._data = self._data, b""
        return self._judge(self._name, data)

    def _judge(self, name: bytes, data: bytes) -> bool:
        if not self._has_content(name, data):
            return False
        self.doubts = max(self.doubts - 1, 0)
        return not self.doubts

    def _has_content(self, name: bytes, data: bytes) -> bool:
        if _TEXT_DELTA.search(data):
            return True
        text = data.decode(errors="replace").strip()
        if text == "[DONE]":
            return False
        try:
            event = json.loads(text)
        except (ValueError, RecursionError):
            event = text
        kinds = {name.decode(errors="replace").strip().lower() or "message"}
        if isinstance(event, str):
            kinds.add(event.lower())
        elif isinstance(event, dict):
            kinds.add("error" if event.get("error") else str(event.get("type", "message")))
        if not kinds.isdisjoint(_FAILURES):
            self.doubts = _EVENTS_TO_RECOVER
            return False
        return kinds.isdisjoint(_NO_CONTENT) and _says_something(event)


def _continues(data: bytes, line: bytes) -> bool:
    """Whether `line` can be the next line of a JSON object that began with `data`."""
    return data.lstrip()[:1] == b"{" and not (data[-1:] == b"}" and line.lstrip()[:1] == b"{")


def _says_something(event: object) -> bool:
    if not isinstance(event, dict):
        return event is not None
    choices = event.get("choices", event.get("candidates"))
    if isinstance(choices, list):
        return any(
            not isinstance(choice, dict) or _has_value([choice.get(key) for key in _CHOICE_FIELDS])
            for choice in choices
        )
    for key in ("delta", "content_block"):
        if key in event:
            return _has_value(event[key])
    return bool(event)


def _has_value(value: object) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(item for key, item in value.items() if key not in _LABELS)
        elif isinstance(value, list):
            pending.extend(value)
        elif value and not isinstance(value, bool):  # a number may count tokens that are hidden
            return True
    return False
