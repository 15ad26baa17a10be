"""Telling content from keep-alives in a response's body.

Whatever is not known to be empty counts as content: a format that this module has never met must
not get a working agent stopped.
"""

import json
import re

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


class ReplyReader:
    """Is fed a reply's decompressed body, and says which chunks showed progress."""

    def __init__(self, status: int, content_type: str, *, known_only: bool = False) -> None:
        self._failed = status >= 400
        self._delivered = self._sniffed = self._skimming = False
        self._known_only = known_only
        self._size = 0
        self._events = _Events() if "text/event-stream" in content_type.lower() else None
        self.requested_tools: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        return self._delivered and not (self._failed or (self._events and self._events.doubts))

    def feed(self, data: bytes) -> bool:
        if (
            self._skimming
            and data[-2:] == b"\n\n"
            and _TEXT_DELTA.search(data)
            and data.find(b'"error"') < 0
        ):
            return True
        if self._failed or not data:
            return False
        found = self._read(data)
        self._skimming = found and self._events is not None and self._events.is_settled
        self._delivered |= found
        if self._known_only:
            megabytes, self._size = divmod(self._size + len(data), 1 << 20)
            return bool(megabytes or _TEXT_DELTA.search(data))
        return found

    def finish(self) -> bool:
        """The body is complete. Only an event stream needs content to have succeeded."""
        self._delivered |= self._events is None
        return False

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
