"""Threads of the agent's own, such as one from `asyncio.to_thread`, that are still in a span.

Cancelling the agent's task does not end such a thread, so the run is live until it has left.
"""

from collections.abc import Iterable, Mapping
from types import FrameType

from stallwatch._core.lifecycle import Liveness
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._tracking.spans import Span
from stallwatch._workers.base import Host, Stoppable, Worker

# Their frames go on from one job to the next, and so say nothing of this one.
_POOLS = ("threading", "concurrent.futures.", "anyio.")

_InSpans = tuple[list[Span], list[FrameType]]
"""A thread's open spans, and its frames from the one that holds the outermost."""


class AgentThread(Stoppable):
    abandonable = True

    def __init__(self, host: Host, spans: list[Span], frames: list[FrameType]) -> None:
        super().__init__()
        self._host = host
        self._thread_id, self._frame = spans[0].thread_id, frames[0]
        self._open = set(spans)
        for span in spans:
            span.on_exit = self._closed

    def stop(self) -> None:
        """The interrupt is all that can be done."""
        self._look(0.01)

    def _look(self, delay: float) -> None:
        # A framework may skip the hook that closes the span, when the interrupt passes through it.
        if self.liveness is Liveness.EXITED:
            return
        if self._frame in thread_frames(self._thread_id):
            self._host.services.real_clock.call_later(delay, lambda: self._look(min(delay * 2, 1)))
        else:
            self._left()

    def _closed(self, span: Span) -> None:
        self._open.discard(span)
        if not self._open:
            self._left()

    def _left(self) -> None:
        self.liveness, self.stopped = Liveness.EXITED, True
        self._host.services.post(self._host.changed)


def whereabouts(
    worker: Worker, spans: Iterable[Span], in_jobs: Mapping[int, str]
) -> tuple[str, list[_InSpans]]:
    """The stacks of all that works for a run, and the threads among them that are no job's."""
    held = [span for span in spans if span.frame is not None and span.thread_id not in in_jobs]
    if not held and not in_jobs:
        return worker.stack(), []
    threads = _threads_in(held)
    others = [f"  In another thread:\n{format_frames(frames)}" for _, frames in threads]
    return "\n".join([worker.stack(), *dict.fromkeys(in_jobs.values()), *others]), threads


def _threads_in(spans: Iterable[Span]) -> list[_InSpans]:
    """Each thread that is still in the call from which it entered a span."""
    threads: dict[int, list[Span]] = {}
    for span in spans:
        threads.setdefault(span.thread_id, []).append(span)
    found = []
    for thread_id, entered in threads.items():
        running = thread_frames(thread_id)
        depths = {span: at for span in entered if (at := _depth(span.frame, running)) is not None}
        if depths:
            found.append((list(depths), running[min(depths.values()) :]))
    return found


def _depth(frame: FrameType | None, running: list[FrameType]) -> int | None:
    """Where in a thread's stack the call that entered a span is, if it is still there."""
    while frame is not None and frame not in running:  # A hook has returned; its caller not.
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith(_POOLS):
        return None
    return running.index(frame)
