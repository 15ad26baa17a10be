"""What the model's replies say about the silence that follows them."""

import asyncio
import threading
from contextvars import ContextVar
from math import inf

from stallwatch._core.activity import Clues

REMOTE_CALLER: ContextVar[int | None] = ContextVar("stallwatch.remote_caller", default=None)
"""The task or thread of another process whose report is being made here."""


class ModelReplies:
    """Part of an activity log, whose lock guards it."""

    __slots__ = ("_retry_at", "refused_at", "requested_at", "retried", "status", "tools")

    def __init__(self) -> None:
        self.tools: tuple[str, ...] = ()
        """Those that the last reply asked for, until the agent is seen to have moved on."""
        self.status: int | None = None
        """That of the last reply, if it was a rate limit."""
        self.retried = False
        self.requested_at = self.refused_at = -inf
        # By task or thread, since one caller's request does not end another's wait.
        self._retry_at: dict[int, float] = {}

    @property
    def retry_at(self) -> float:
        """When the longest wait that a server asked for is over."""
        return max(self._retry_at.values(), default=-inf)

    def asked(self) -> bool:
        """The caller is sending a request. True if that ends a wait that it was allowed."""
        self.retried = True
        return self._retry_at.pop(caller(), None) is not None

    def answered(self, now: float, rate_limit: int | None, retry_after: float | None) -> None:
        self.status, self.refused_at, self.retried = rate_limit, now, False
        if retry_after:
            # Callers that never came back are forgotten, so this does not grow with the run.
            self._retry_at = {who: at for who, at in self._retry_at.items() if at > now}
            self._retry_at[caller()] = now + retry_after

    def moved_on(self, to_tool: str | None) -> tuple[str, ...]:
        """A model call or a tool has begun. Gives the requested tools that this puts an end to.

        The span of one requested tool says nothing about the others.
        """
        ended = tuple(name for name in self.tools if name == to_tool) or self.tools
        self.tools = tuple(name for name in self.tools if name not in ended)
        return ended

    def clues(self, progress_at: float, has_spans: bool) -> Clues:
        """Progress since a rate limit shows that the agent has got past it."""
        status = self.status if self.refused_at >= progress_at else None
        return Clues(() if has_spans else self.tools, status, self.retried)


def caller() -> int:
    if (remote := REMOTE_CALLER.get()) is not None:
        return remote
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return threading.get_ident() if task is None else id(task)
