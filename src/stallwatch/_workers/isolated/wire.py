"""The messages between the gateway and the child: tuples of plain values, each after its length.

The child's standard input has a `Setup`, the pieces of the job, and then orders. Its standard
output has its reports and then its result. Its standard error has faulthandler's stacks.
"""

import marshal
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

Message = tuple[Any, ...]

_HEADER = 4


class Setup(NamedTuple):
    name: str
    run_id: str
    argv: list[str]
    outputs: tuple[int, ...]
    """The descriptors that are to be its standard output and error, if it could be given any."""
    period: float
    """The shortest time between two reports of progress, or between two signs of life."""
    limits: bytes
    """The run's `ScopeLimits` and the supervisor's `SlowModels`, pickled."""
    terminate_grace: float
    argument_count: int


class SpanFacts(NamedTuple):
    """The fields of a `Scope` that its limits depend on."""

    kind: str
    name: str
    model: str | None
    parent: int
    caller: int
    shared: int
    """Stands for its `Shared`. 0 if it has none."""
    quiet_for: float | None
    idle_timeout: float | None
    is_hidden: bool
    is_block: bool
    has_on_cut: bool
    is_cut: bool


def encode(*message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(_HEADER) + body


def write_all(pipe: IO[bytes], data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[pipe.write(rest) :]


class Decoder:
    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER])):
            body = unread[_HEADER:end]
            del unread[:end]
            yield marshal.loads(body)


def read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    """From an unbuffered pipe, until it is closed."""
    decoder = Decoder()
    while data := pipe.read(1 << 16):
        yield from decoder.feed(data)
