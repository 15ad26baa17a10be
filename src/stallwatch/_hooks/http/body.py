"""Feeds a response's body to its reader: decompressed, and in few pieces where that will do."""

from collections.abc import Callable, Iterable

from stallwatch._formats.model import ReplyReader
from stallwatch._patching import log_hook_fault

Decoder = Callable[[bytes], bytes | Iterable[bytes]]


class BodyFeed:
    """Its methods never raise."""

    def __init__(self, reader: ReplyReader, decode: Decoder | None) -> None:
        self._reader, self._decode = reader, decode
        self.is_undecodable = False
        self.aside = bytearray()
        """Pieces that need not be read yet."""

    def read(self, data: bytes) -> bool:
        """Whether this piece is progress."""
        self.catch_up()
        try:
            return self._decoded(self._decode, data) if self._decode else self._reader.feed(data)
        except Exception as error:
            log_hook_fault("http", error)
            return True  # As for any format that we cannot read.

    def catch_up(self) -> None:
        if self.aside:
            aside, self.aside = bytes(self.aside), bytearray()
            self.read(aside)

    def _decoded(self, decode: Decoder, data: bytes) -> bool:
        found = False
        try:
            decoded = decode(data)
            for piece in (decoded,) if isinstance(decoded, bytes) else decoded:
                found |= self._reader.feed(piece)
        except Exception:  # It is for the client's own decoder to report.
            self.is_undecodable = True
        return found
