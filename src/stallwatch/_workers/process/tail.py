"""The end of a stream of any length, in bounded memory."""

_CONTINUATIONS = range(0x80, 0xC0)


class Tail:
    """The last `limit` bytes of some UTF-8."""

    __slots__ = ("_data", "_limit")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        self._data += data[-self._limit - 1 :]
        cut = len(self._data) - self._limit
        if cut > 0:
            latest = min(cut + 3, len(self._data))
            while cut < latest and self._data[cut] in _CONTINUATIONS:
                cut += 1
            del self._data[:cut]

    def text(self) -> str:
        return self._data.decode(errors="replace")
