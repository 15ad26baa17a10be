"""NDJSON: an event on each line. Server-sent events build on these lines."""

from stallwatch._formats.model.framing.base import LONGEST_EVENT, Framing, is_cut_short
from stallwatch._formats.model.judge import Judge

_LONGEST_STATUS = 200


class Lines(Framing):
    opening = b"{"
    endings: tuple[bytes, ...] = (b"\n",)

    def __init__(self, judge: Judge) -> None:
        super().__init__(judge)
        self._line = bytearray()
        self._after_cr = False

    @property
    def is_between_events(self) -> bool:
        return not (self._line or self._after_cr)

    def feed(self, data: bytes) -> bool:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        rest = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        progress = False
        for line in lines:
            if self._line or len(line) > LONGEST_EVENT:
                progress |= self._extend_line(line)
                line = bytes(self._line)
                self._line.clear()
            progress |= self._take_line(line)
        return self._extend_line(rest) or progress

    def finish(self) -> bool:
        return not is_cut_short(self._line) and self._take_line(bytes(self._line))

    def _take_line(self, line: bytes) -> bool:
        return bool(line) and self.judge.event(line)

    def _extend_line(self, data: bytes) -> bool:
        room = LONGEST_EVENT - len(self._line)
        self._line += data[:room]
        return self._line.startswith(self.opening) and self.judge.fragment(data[room:])


class Text(Lines):
    """Lines of plain text. One that is too long for a status is prose, and progress as it grows."""

    _length = 0

    def feed(self, data: bytes) -> bool:
        is_prose = False
        for piece in data.splitlines(keepends=True):
            is_prose |= bool(piece[max(_LONGEST_STATUS - self._length, 0) :].strip())
            self._length = 0 if piece.endswith((b"\n", b"\r")) else self._length + len(piece)
        return super().feed(data) or is_prose
