"""The chunked framing of an HTTP/1 body."""

_LONGEST_LINE = 1 << 16  # http.client refuses a longer one.


class Chunks:
    """Takes the framing off a chunked body that arrives in pieces of any size."""

    def __init__(self) -> None:
        self.ended = False
        self._line = b""  # The start of a line that gives a chunk's size.
        self._left = 0  # What remains of this chunk, with the line break after it.

    def unframe(self, data: bytes) -> bytes:
        data = self._line + data
        pieces, at, end = [data[: max(self._left - 2, 0)]], self._left, len(data)
        while at < end and not self.ended and (start := data.find(b"\n", at) + 1):
            try:
                size = int(data[at:start].partition(b";")[0], 16)
            except ValueError:  # It is for http.client to report.
                size = 0
            self.ended = size <= 0
            at = start + size
            pieces.append(data[start:at])
            at += 2
        self._line, self._left = data[at : at + _LONGEST_LINE], max(at - end, 0)
        return b"".join(pieces)
