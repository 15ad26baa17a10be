"""What a protocol is: a parser from an agent's output to events. Nothing here does I/O.

Two rules hold for every parser. Any split of the same bytes gives the same events, apart from
where plain text is cut. No input raises.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeAlias

from stallwatch._formats.novelty import gist
from stallwatch._formats.protocols import events as said
from stallwatch._formats.protocols.events import Event

MAX_LINE = 64 * 1024 * 1024
MAX_SPANS = 1000
"""Open spans beyond this are only progress, so that ids that never close cannot fill memory."""

COMPACTION = "compaction"
"""The tool name under which a program's summing up of a long conversation is shown."""
METHOD_NOT_FOUND = {"code": -32601, "message": "Method not found"}
_LONGEST_RETRY_MS = 24 * 3600 * 1000

Message: TypeAlias = dict[str, Any]


class Parser(ABC):
    """One conversation with one agent."""

    handshake: ClassVar[bool] = False
    resumes: ClassVar[bool] = True
    resume_flag: ClassVar[str | None] = None
    """The option that names the session to resume, if that is not part of the conversation."""
    stderr_is_progress: ClassVar[bool] = False
    environment: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Variables that the program needs in order to say all that the parser listens for."""

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        self.prompt = prompt
        self.resume = resume
        self.cwd = cwd

    def arguments(self) -> list[str]:
        """What to add to the command's `argv`."""
        return [self.resume_flag, self.resume] if self.resume_flag and self.resume else []

    def begin(self) -> list[Event]:
        """The agent has started. With no handshake, the prompt is the whole of its input."""
        return [said.Send(self.prompt.encode(errors="replace"), last=True)]

    @abstractmethod
    def feed(self, data: bytes) -> list[Event]:
        """The agent wrote this to its standard output."""

    @abstractmethod
    def end(self, exit_code: int | None) -> list[Event]:
        """The agent has exited, and what it wrote has been fed."""

    def abort(self) -> list[Event]:
        """The cooperative abort, if there is one and there is work to abort."""
        return []


class JsonLines(Parser):
    """A protocol of one JSON object a line. Any other line is skipped."""

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self.settled = False
        self._line = bytearray()
        self._too_long = False
        self._spans: dict[str | None, None] = {}
        self._last_updates: dict[str, int] = {}
        self._last_said = "\n"
        self._new_paragraph = False

    @property
    def seems_done(self) -> bool:
        """Whether an exit, or a short silence, would now mean that the agent has completed."""
        return False

    @abstractmethod
    def read(self, message: Message) -> Iterable[Event]:
        """Translate one line, in which any field may be missing or of any type."""

    def feed(self, data: bytes) -> list[Event]:
        events: list[Event] = []
        *ends, rest = data.split(b"\n")
        for end in ends:
            if self._line or self._too_long or len(end) > MAX_LINE:
                events += self._extend(end)
                events += self._end_line()
            elif b"{" in end:
                events += self._parse(end.decode(errors="replace"))
        events += self._extend(rest)
        return events

    def end(self, exit_code: int | None) -> list[Event]:
        events = list(self._end_line())
        return [*events, self.settle()] if self.seems_done and not self.settled else events

    def _extend(self, data: bytes) -> list[Event]:
        if self._too_long or self.settled:
            return []
        if len(self._line) + len(data) <= MAX_LINE:
            self._line += data
            return []
        self._line, self._too_long = bytearray(), True
        return [said.Broken(f"it wrote a line longer than {MAX_LINE >> 20} MB")]

    def _end_line(self) -> Iterable[Event]:
        line = self._line.decode(errors="replace")
        self._line, self._too_long = bytearray(), False
        return self._parse(line)

    def _parse(self, line: str) -> Iterable[Event]:
        if self.settled:
            return ()
        try:
            message = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return ()
        if not isinstance(message, dict):
            return ()
        seemed_done = self.seems_done
        events = list(self.read(message))
        # Any event calls off the wait that `Finishing` began, so it is then begun again.
        if self.seems_done and not self.settled and (events or not seemed_done):
            events.append(said.Finishing())
        elif seemed_done and not self.seems_done and not events:
            events.append(said.Alive("continuing"))
        return events

    def is_news(self, subject: str, update: object) -> bool:
        """An update that is empty, or repeats the last on its subject, is only a heartbeat."""
        try:
            digest = hash(gist(repr(update)))
        except RecursionError:
            return False
        if not update or self._last_updates.get(subject) == digest:
            return False
        self._last_updates[subject] = digest
        if len(self._last_updates) > MAX_SPANS:
            del self._last_updates[next(iter(self._last_updates))]
        return True

    def say(self, text: str) -> Iterator[Event]:
        if not text:
            return
        if self._new_paragraph and self._last_said != "\n":
            text = "\n\n" + text
        self._new_paragraph, self._last_said = False, text[-1]
        # JSON can spell half of a surrogate pair, which nothing downstream could encode.
        yield said.Text(text if text.isascii() else text.encode(errors="replace").decode())

    def new_paragraph(self) -> None:
        """Keep the next text from running into what was said before."""
        self._new_paragraph = True

    def open(self, span: str | None, name: str = "", *, hidden: bool = False) -> Iterator[Event]:
        if span in self._spans:
            return
        if len(self._spans) < MAX_SPANS:
            self._spans[span] = None
            yield said.Opened(span, name, hidden)
        elif span is not None:
            yield said.Progress(f"running {name}")

    def tool_data(
        self, span: str, source: object, arguments: Iterable[str] = (), result: Iterable[str] = ()
    ) -> Iterator[Event]:
        """What is under these keys tells this step from others."""
        for keys, is_result in ((arguments, False), (result, True)):
            if parts := {key: value for key in keys if (value := field(source, key)) is not None}:
                yield said.ToolData(span, parts, is_result)

    def is_open(self, span: str | None) -> bool:
        return span in self._spans

    def close(self, span: str | None, *, failed: bool = False) -> Iterator[Event]:
        if span in self._spans:
            del self._spans[span]
            yield said.Closed(span, failed)
        elif not failed:
            yield said.Progress("finished a step")

    def close_all(self) -> Iterator[Event]:
        """End the spans whose own end will never be reported."""
        for span in list(self._spans):
            yield from self.close(span, failed=True)

    def settle(self, error: str | None = None) -> said.Settled:
        self.settled = True
        return said.Settled(error)


def send(message: Message) -> said.Send:
    return said.Send(json.dumps(message, separators=(",", ":")).encode() + b"\n")


def retrying(milliseconds: object) -> Iterator[Event]:
    yield said.Alive("retrying a failed model call")
    if isinstance(milliseconds, int | float) and 0 < milliseconds <= _LONGEST_RETRY_MS:
        yield said.RetryAfter(milliseconds / 1000)


def field(value: object, *path: str) -> object:
    """The value under these keys, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text(value: object, *path: str) -> str:
    """The string under these keys, or an empty one."""
    found = field(value, *path)
    return found if isinstance(found, str) else ""


def label(value: object, *path: str) -> str:
    """Like `text`, for an id or a name, which is kept and so must be short."""
    return text(value, *path)[:1000]


def items(value: object, *path: str) -> list[object]:
    """The list under these keys, or an empty one."""
    found = field(value, *path)
    return found if isinstance(found, list) else []
