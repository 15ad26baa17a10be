"""What a parser makes of an agent's output, whatever the protocol."""

from dataclasses import dataclass


class Event:
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Send(Event):
    """Write this to the agent's standard input, and close it afterwards if `last`."""

    data: bytes
    last: bool = False


@dataclass(frozen=True, slots=True)
class Ready(Event):
    """The handshake is over."""


@dataclass(frozen=True, slots=True)
class Session(Event):
    """The agent has named the session that `resume` would take."""

    id: str


@dataclass(frozen=True, slots=True)
class Text(Event):
    """Part of the agent's answer. It is progress too, unless it only animates a terminal."""

    text: str
    is_progress: bool = True


@dataclass(frozen=True, slots=True)
class Progress(Event):
    description: str


@dataclass(frozen=True, slots=True)
class Alive(Event):
    """A sign of life that is not progress."""

    description: str


@dataclass(frozen=True, slots=True)
class RetryAfter(Event):
    """A model call has failed, and the agent will be silent for this long before it tries again."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Opened(Event):
    """A span began: the tool with this id or, if `id` is None, a call of the model."""

    id: str | None
    name: str = ""
    hidden: bool = False
    """Whether the program shows nothing of this work, so that silence says little about it."""


@dataclass(frozen=True, slots=True)
class Closed(Event):
    id: str | None
    failed: bool = False


@dataclass(frozen=True, slots=True)
class ToolData(Event):
    """Some of the arguments, or of the result, of a tool that is open.

    A later value replaces one of the same name.
    """

    id: str
    parts: dict[str, object]
    is_result: bool = False


@dataclass(frozen=True, slots=True)
class Finishing(Event):
    """The agent seems done. Unless it goes on promptly, it has completed."""


@dataclass(frozen=True, slots=True)
class Settled(Event):
    """The agent will do no more. It failed if there is an `error`."""

    error: str | None = None


@dataclass(frozen=True, slots=True)
class Broken(Event):
    """The output cannot be followed any more, though the agent may still be working."""

    error: str
