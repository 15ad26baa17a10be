"""What every framing does: cut a body that comes in any chunks into events for the judge."""

from abc import ABC, abstractmethod

from stallwatch._formats.model.judge import Judge

# No more of an event is kept. What goes beyond that, an image say, is content as it arrives.
LONGEST_EVENT = 1 << 20


class Framing(ABC):
    # In a framing made of lines: how the line with an event's JSON begins, and how events end.
    opening = b""
    endings: tuple[bytes, ...] = ()

    def __init__(self, judge: Judge) -> None:
        self.judge = judge

    @property
    def is_between_events(self) -> bool:
        return True

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Take the next chunk, and say whether it showed progress."""

    def finish(self) -> bool:
        """Take the end of the body, and say whether that showed progress."""
        return False


def is_cut_short(data: bytes | bytearray) -> bool:
    """Whether the last event of a body is a JSON object that never ended."""
    return data.startswith(b"{") and not data.rstrip().endswith(b"}")
