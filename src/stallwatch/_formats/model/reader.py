"""One reply's body, from its first byte to what it came to.

The body goes through a framing, which cuts it into events, and then to the judge, who asks the
providers what each event means. However the body is split into chunks, the same bytes are progress.
"""

from collections.abc import Callable

from stallwatch._formats.model.framing import AnyFraming
from stallwatch._formats.model.framing.json_objects import JsonObjects
from stallwatch._formats.model.judge import Judge, needs_parsing
from stallwatch._formats.model.providers.base import Event

_MEGABYTE = 1 << 20


class ReplyReader:
    """Is fed a reply's decompressed body, and says which chunks showed progress.

    `known_only` is for a request that is not known to be a model call. Bytes that cannot be cut
    into messages are then no progress, except for each megabyte of them. `is_open_ended` says that
    the reply has no Content-Length, so that plain text may be a stream of lines. A `listener` is
    given every event that is a JSON object.
    """

    def __init__(
        self,
        status: int,
        content_type: str,
        *,
        known_only: bool = False,
        is_open_ended: bool = False,
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        self._status, self._refused = status, status >= 400
        self._content_type = content_type.lower()
        self._judge = Judge(is_call=not known_only, listener=listener)
        self._body = AnyFraming(self._judge, self._content_type, is_open_ended=is_open_ended)
        self._finished = False
        self._size = 0
        self._find_content: Callable[[bytes, int], object] | None = None

    @property
    def has_content(self) -> bool:
        """Whether more has come than pings, announcements, counts and blanks."""
        return self._judge.has_content

    @property
    def failed(self) -> bool:
        """Whether the status is an error, or the stream sent one and has not recovered."""
        return self._refused or self._judge.failed

    @property
    def should_be_passed_on(self) -> bool:
        """Whether the wait for content is over: it has come, or the reply has failed or ended."""
        judge = self._judge
        has_ended = judge.has_stop_reason or judge.said_done or self._finished
        return judge.has_content or self.failed or has_ended

    @property
    def in_block(self) -> bool:
        """Whether a block of reasoning or a tool call has begun and not ended."""
        return self._judge.in_block and not (self.failed or self._finished)

    @property
    def is_models(self) -> bool:
        """Whether the reply is in a model's format. One that is sent whole needs content too."""
        is_whole = isinstance(self._body.chosen, JsonObjects)
        return self._judge.met_known_format and (self.has_content or not is_whole)

    @property
    def succeeded(self) -> bool:
        """Whether the reply delivered an answer, and did not fail."""
        if self.failed:
            return False
        is_answered = self._judge.has_content or self._judge.has_stop_reason
        return is_answered or (self._finished and self._needs_no_content())

    @property
    def is_answer(self) -> bool:
        """Whether a model has answered. A redirect, a proxy's page or an empty reply is none."""
        is_page = "html" in self._content_type and not self._judge.met_known_format
        return self.has_content and self._status == 200 and not (self.failed or is_page)

    @property
    def requested_tools(self) -> tuple[str, ...]:
        """The names of the tools that the reply asked the agent to run, each once."""
        return () if self._judge.failed else tuple(self._judge.tools)

    def feed(self, data: bytes) -> bool:
        """Take the next chunk, and say whether it showed progress."""
        self._size += len(data)
        if self._skim(data):
            return True
        if self._refused or not data:
            return False
        progress = not self._finished and self._read_chunk(data)
        return progress or (not self._judge.is_call and self._size % _MEGABYTE < len(data))

    def finish(self) -> bool:
        """Take the end of the body, and say whether that showed progress."""
        was_reading = not (self._finished or self._refused)
        self._finished, self._find_content = True, None
        return was_reading and self._body.finish()

    def _skim(self, data: bytes) -> bool:
        """The hot path: whether these are whole events that end in content, and need no parsing.

        It is open only between events, and only while content would change nothing in the judge.
        Content undoes all that earlier events can do there, except to fail or to name a tool.
        """
        find_content, framing = self._find_content, self._body.chosen
        if find_content is None or framing is None or not data.endswith(framing.endings):
            return False
        last_line = data.rfind(b"\n", 0, -4) + 1  # No ending is longer than four bytes.
        if not (
            data.startswith(framing.opening, last_line)
            and find_content(data, last_line) is not None
            and not needs_parsing(data)
        ):
            return False
        if self._judge.listener is not None:
            for line in data.splitlines():
                if line.startswith(framing.opening):
                    self._judge.tell_listener(line)
        return True

    def _read_chunk(self, data: bytes) -> bool:
        self._judge.events_in_chunk = 0
        framing = self._body.chosen
        if framing is not None and framing.endings:
            # A client that has fallen behind gets many events at once, cut anywhere. The whole
            # ones in the middle can still take the hot path.
            ending = framing.endings[0]
            first, last = data.find(ending) + len(ending), data.rfind(ending) + len(ending)
            if first < last:
                progress = self._read(data[:first])
                progress |= self._skim(data[first:last]) or self._read(data[first:last])
                return self._read(data[last:]) or progress
        return self._read(data)

    def _read(self, data: bytes) -> bool:
        if not data:
            return False
        progress = self._body.feed(data)
        shortcut, framing = self._judge.shortcut, self._body.chosen
        is_open = shortcut and framing and framing.endings and framing.is_between_events
        self._find_content = shortcut.search if shortcut and is_open else None
        return progress

    def _needs_no_content(self) -> bool:
        """Whether this is a complete body of some other API, which may be empty, `{}` or `[]`."""
        if not self._judge.is_call:
            return True
        if self._judge.met_known_format or "text/event-stream" in self._content_type:
            return False
        if isinstance(self._body.chosen, JsonObjects):
            return self._body.chosen.is_between_events
        return not self._size
