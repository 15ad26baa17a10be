"""One reply's body, from its first byte to what it came to.

The body goes through a framing, which cuts it into events, and then to the judge, who asks the
providers what each event means. However the body is split into chunks, the same bytes are progress.
"""

from codecs import BOM_UTF8
from collections.abc import Callable

from stallwatch._formats.model.framing import choose_framing
from stallwatch._formats.model.framing.base import Framing
from stallwatch._formats.model.framing.json_objects import JsonObjects
from stallwatch._formats.model.judge import Judge, needs_parsing
from stallwatch._formats.model.providers.base import Event

_MEGABYTE = 1 << 20


class ReplyReader:
    """Is fed a reply's decompressed body, and says which chunks showed progress.

    `known_only` is for a request that is not a model request. Then progress is only what a model
    streams in a known format, and each megabyte of the body. A `listener` is given every event.
    """

    def __init__(
        self,
        status: int,
        content_type: str,
        *,
        known_only: bool = False,
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        self._refused = status >= 400
        self._content_type = content_type.lower()
        self._known_only = known_only
        self._judge = Judge(known_only=known_only, listener=listener)
        self._reading = not self._refused
        self._finished = False
        self._size = 0
        self._start = b""  # The first bytes, until they show the framing.
        self._past_bom = False
        self._framing: Framing | None = None
        self._find_content: Callable[[bytes, int], object] | None = None

    @property
    def succeeded(self) -> bool:
        """Whether the reply delivered an answer, and did not fail."""
        if self._refused or self._judge.failed:
            return False
        return self._judge.answered or (self._finished and self._needs_no_content())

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
        progress = self._reading and self._read_chunk(data)
        return progress or (self._known_only and self._size % _MEGABYTE < len(data))

    def finish(self) -> bool:
        """Take the end of the body, and say whether that showed progress."""
        reading, self._reading = self._reading, False
        self._finished, self._find_content = True, None
        if not reading:
            return False
        return self._framing.finish() if self._framing else self._judge.fragment(self._start)

    def _skim(self, data: bytes) -> bool:
        """The hot path: whether these are whole events that end in content, and need no parsing.

        It is open only between events, and only while content would change nothing in the judge.
        Content undoes all that earlier events can do there, except to fail or to name a tool.
        """
        find_content, framing = self._find_content, self._framing
        if find_content is None or framing is None or not data.endswith(framing.endings):
            return False
        last_line = data.rfind(b"\n", 0, -4) + 1  # No ending is longer than four bytes.
        return (
            data.startswith(framing.opening, last_line)
            and find_content(data, last_line) is not None
            and not needs_parsing(data)
        )

    def _read_chunk(self, data: bytes) -> bool:
        if self._framing is None:
            data = self._choose_framing(data)
        framing = self._framing
        if framing is None:
            return False
        if framing.endings:
            # A client that has fallen behind gets many events at once, cut anywhere. The whole
            # ones in the middle can still take the hot path.
            ending = framing.endings[0]
            first, last = data.find(ending) + len(ending), data.rfind(ending) + len(ending)
            if first < last:
                progress = self._read(framing, data[:first])
                progress |= self._skim(data[first:last]) or self._read(framing, data[first:last])
                return self._read(framing, data[last:]) or progress
        return self._read(framing, data)

    def _read(self, framing: Framing, data: bytes) -> bool:
        if not data:
            return False
        progress = framing.feed(data)
        judge = self._judge
        shortcut = judge.shortcut if framing.endings and framing.is_between_events else None
        self._find_content = shortcut.search if shortcut else None
        self._reading = not judge.has_given_up
        return progress

    def _choose_framing(self, data: bytes) -> bytes:
        """Give the bytes to read, once there are enough of them to choose a framing by."""
        start = self._start + data
        if not self._past_bom and not BOM_UTF8.startswith(start):
            start, self._past_bom = start.removeprefix(BOM_UTF8), True
        self._start = start = start.lstrip()
        if not (start and self._past_bom and (chosen := choose_framing(self._content_type, start))):
            return b""
        self._start = b""
        if self._known_only and chosen is JsonObjects:
            self._reading = False  # It is no stream, and most requests in a run get such a body.
        else:
            self._framing = chosen(self._judge)
        return start

    def _needs_no_content(self) -> bool:
        """Whether this is a complete body of some other API, which may be empty, `{}` or `[]`."""
        if self._known_only:
            return True
        if self._judge.met_known_format or "text/event-stream" in self._content_type:
            return False
        if isinstance(self._framing, JsonObjects):
            return self._framing.is_between_events
        return not self._size
