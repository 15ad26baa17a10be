"""Stretches of an agent's work: an API call, a tool, a wait for a person, a child run."""

import sys
import threading
from collections.abc import Callable
from enum import StrEnum
from inspect import CO_GENERATOR
from types import FrameType, TracebackType
from typing import Protocol

from stallwatch._core.durations import format_duration
from stallwatch._core.text import as_text

_LONGEST_NAME = 1000


class Kind(StrEnum):
    API_CALL = "API call"
    TOOL = "tool"
    WAIT = "wait for"
    CHILD = "child run"


class SpanContext(Protocol):
    """All that a span is to the agent: a context manager, for `with` and `async with`."""

    def __enter__(self) -> None: ...

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

    async def __aenter__(self) -> None: ...

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...


class _Log(Protocol):
    def enter(self, span: "Span", frame: FrameType | None) -> None: ...
    def exit(self, span: "Span", failed: bool) -> None: ...


class Span:
    """A span as its activity log sees it. The log's lock guards its fields."""

    __slots__ = (
        "_log",
        "began",
        "frame",
        "is_hidden",
        "kind",
        "name",
        "on_exit",
        "raises_interrupted",
        "seconds",
        "since",
        "thread_id",
    )

    def __init__(self, log: _Log, kind: Kind, name: str, seconds: float | None) -> None:
        self._log = log
        self.kind = kind
        self.name = as_text(name)[:_LONGEST_NAME]
        self.seconds = seconds
        """A tool's `quiet_for`, or a wait's limit."""
        self.is_hidden = False
        """Whether it stands for work that a program shows nothing of."""
        self.raises_interrupted = True
        """Otherwise, entering it after an interrupt does nothing."""
        self.since = 0.0
        self.began: float | None = None
        """If it goes on from an earlier span: when that began, which its limit counts from."""
        self.thread_id = 0
        self.frame: FrameType | None = None
        """The frame that holds the span open, if it is in a thread that the agent started."""
        self.on_exit: Callable[[Span], object] | None = None

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" if self.name else self.kind.removesuffix(" for")

    @property
    def holds_deadlines_back(self) -> bool:
        """Whether the poll loop could oversleep if it did not hear that this span has ended."""
        return self.seconds is not None or self.kind in (Kind.WAIT, Kind.CHILD)

    def __enter__(self) -> None:
        self.thread_id = threading.get_ident()
        self._log.enter(self, sys._getframe(1))

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A consumer that closes a stream early has not made the call fail.
        self.close(failed=error_type is not None and error_type is not GeneratorExit)

    def close(self, *, failed: bool) -> None:
        self._log.exit(self, failed)

    async def __aenter__(self) -> None:
        self._log.enter(self, None)

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(error_type, error, traceback)


def holding_frame(frame: FrameType | None) -> FrameType | None:
    """From the frame that entered a span to the one that stays running while it is open."""
    while frame is not None and (
        frame.f_code.co_flags & CO_GENERATOR or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame


def trail_entry(label: str, status: str, seconds: float) -> str:
    return f"{label}: {status} {format_duration(seconds)}"
