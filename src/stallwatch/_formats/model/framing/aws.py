"""AWS's event stream, in which Bedrock and SageMaker send their replies.

A frame is a prelude (its length, its headers' length and their checksum), the headers, the
payload, and a checksum of it all. That last one is left for the client to check.
"""

import binascii
import re
import struct
from contextlib import suppress

from stallwatch._formats.model.framing.base import LONGEST_EVENT, Framing
from stallwatch._formats.model.judge import Judge, needs_parsing

_PRELUDE = struct.Struct(">III")
_CHECKSUM_SIZE = 4
_OVERHEAD = _PRELUDE.size + _CHECKSUM_SIZE
# A header is its name's length, its name, 7 for a string, and the string after a 16-bit length.
_EVENT_TYPE = re.compile(rb"\x0b:event-type\x07\x00(.)", re.DOTALL)
_FAILURE = re.compile(rb"\x0d:message-type\x07\x00(?:\x09exception|\x05error)")
_PART = b"PayloadPart"
_MODELS_OWN_EVENT = re.compile(rb'"bytes": ?"([^"]*)"')


class AwsEventStream(Framing):
    def __init__(self, judge: Judge, parts: Framing) -> None:
        """SageMaker's frames carry a body that is cut anywhere. It is put together in `parts`."""
        super().__init__(judge)
        self._parts = parts
        self._buffer = bytearray()
        self._bytes_to_pass = 0  # What is still to come of a frame that is too long to keep.
        self._unreadable = False

    def feed(self, data: bytes) -> bool:
        buffer = self._buffer
        buffer += data
        del buffer[: self._skim()]
        progress = False
        while buffer:
            if self._unreadable or self._bytes_to_pass:
                size = len(buffer) if self._unreadable else min(self._bytes_to_pass, len(buffer))
                self._bytes_to_pass = max(self._bytes_to_pass - size, 0)
                progress |= self.judge.fragment(buffer[:size])
            elif len(buffer) < _PRELUDE.size:
                break
            else:
                size, headers_size, checksum = _PRELUDE.unpack_from(buffer)
                payload_start = _PRELUDE.size + headers_size
                if binascii.crc32(buffer[:8]) != checksum or size < payload_start + _CHECKSUM_SIZE:
                    self._unreadable = True
                    continue
                if size > LONGEST_EVENT:
                    self._bytes_to_pass = size
                    continue
                if size > len(buffer):
                    break
                progress |= self._take_frame(bytes(buffer[: size - _CHECKSUM_SIZE]), payload_start)
            del buffer[:size]
        return progress

    def finish(self) -> bool:
        return self._parts.finish()

    def _skim(self) -> int:
        """The hot path: how many bytes of whole frames can be skipped, as content follows them.

        Content undoes all that earlier events can do to the judge, except to fail or name a tool.
        """
        buffer, shortcut = self._buffer, self.judge.shortcut
        if shortcut is None or self.judge.listener or self._unreadable or self._bytes_to_pass:
            return 0
        last = end = 0
        while end + _PRELUDE.size <= len(buffer):
            size, headers_size, checksum = _PRELUDE.unpack_from(buffer, end)
            is_whole = headers_size + _OVERHEAD <= size <= min(len(buffer) - end, LONGEST_EVENT)
            if not is_whole or binascii.crc32(buffer[end : end + 8]) != checksum:
                break
            last, end = end, end + size
        if not last or not shortcut.search(buffer, last, end) or needs_parsing(buffer):
            return 0
        return 0 if any(word in buffer for word in (b"exception", b'"bytes"', _PART)) else last

    def _take_frame(self, frame: bytes, payload_start: int) -> bool:
        headers, payload = frame[_PRELUDE.size : payload_start], frame[payload_start:]
        if _FAILURE.search(headers):
            return self.judge.event(payload, b"error")
        found = _EVENT_TYPE.search(headers)
        name = headers[found.end() : found.end() + ord(found[1])] if found else b""
        if name == _PART:
            return bool(payload) and self._parts.feed(payload)
        if name == b"chunk" and (encoded := _MODELS_OWN_EVENT.search(payload)):
            with suppress(binascii.Error):
                payload = binascii.a2b_base64(encoded[1])
        return self.judge.event(payload, name)
