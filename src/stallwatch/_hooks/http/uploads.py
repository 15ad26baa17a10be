"""Whether an upload is still being taken, as the kernel sees it.

A library's writes would not tell: one of them can hold the whole body, and megabytes wait in the
socket's buffer after the last has returned. Only Linux shows this.
"""

import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

# Of `struct tcp_info`: the milliseconds since data was last sent, and since the last ACK came.
_AGES = struct.Struct("44x I 8x I")
_SHORTEST_UPLOAD = 1.0


def upload_watch(socket_of: Callable[[], Any]) -> Callable[[], float | None]:
    """For a request that begins now. One that is sent at once is no progress, nor is its retry."""
    began = time.monotonic()

    def idle_for() -> float | None:
        if sys.platform != "linux" or (sock := socket_of()) is None:
            return None
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _AGES.size)
        seconds: float = max(_AGES.unpack(info)) / 1000
        return seconds if time.monotonic() - seconds > began + _SHORTEST_UPLOAD else None

    return idle_for
