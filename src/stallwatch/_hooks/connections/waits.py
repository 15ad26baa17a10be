"""One wait on a connection, as the run that is waiting hears it. It knows no library.

A connection may outlast a run, and serve many. So nothing is kept open for it: each wait is a span
of its own, and a stop ends that wait and no more.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary

from stallwatch._core.errors import Stalled
from stallwatch._formats.new_content import NewContent
from stallwatch._hooks.frameworks import NO_CONTENT, STREAMING
from stallwatch._patching import log_hook_fault
from stallwatch._tracking.tracker import Tracker, is_shared

_MOST_HOSTS = 64
_REFUSED = "stallwatch cut this connection's wait, because its run was interrupted"

# What each run has lately heard from each host. An answer is no newer on a new connection.
_heard: WeakKeyDictionary[Tracker, dict[str, NewContent]] = WeakKeyDictionary()
_lock = threading.RLock()


class Wait:
    """It has begun once it is made. Use `blocking` or `awaiting`, which end it."""

    def __init__(
        self,
        tracker: Tracker,
        host: str,
        free: Callable[[], object] | None = None,
        request: object = None,
    ) -> None:
        self._tracker, self._host = tracker, host
        self.span = tracker.begin(
            "request", host, cut=free, threadsafe=True, request=request, passive=True
        )

    def hear(self, message: str | bytes) -> None:
        """A whole message has come. It counts only if the agent is waiting. Never raises."""
        try:
            if not self.span.is_awaited:
                return
            if self._is_new(message):
                self.span.touch(STREAMING)
            else:
                self.span.keepalive(NO_CONTENT)
        except Exception as error:
            log_hook_fault("connections", error)

    def _is_new(self, message: str | bytes) -> bool:
        with _lock:
            hosts = _heard.setdefault(self._tracker, {})
            content = hosts.pop(self._host) if self._host in hosts else NewContent()
            hosts[self._host] = content
            if len(hosts) > _MOST_HOSTS:
                del hosts[next(iter(hosts))]
            return content.message(message)


def is_handling_an_error() -> bool:
    """Whether the caller is in an `except` block, or in a `finally` block that an error led to."""
    return sys.exception() is not None


@contextmanager
def blocking(
    tracker: Tracker,
    host: str,
    free: Callable[[], object],
    *,
    is_clean_up: Callable[[], bool] = is_handling_an_error,
    request: object = None,
) -> Iterator[Wait]:
    """Around a call that blocks its thread. `free` makes the call end, and never blocks.

    A stop may come between two waits. The next one then fails at once, unless it `is_clean_up`.
    Whenever this raises of a cut, it has called `free`.
    """
    wait = Wait(tracker, host, free, request)
    span = wait.span
    try:
        if span.is_late and not is_clean_up():
            free()
            tracker.checkpoint()
            raise ConnectionAbortedError(_REFUSED)
        span.check()
        yield wait
    finally:
        span.end(sys.exception())  # No cut reaches it from here on.
        try:
            span.check()
        except BaseException:
            free()
            raise


@contextmanager
def awaiting(
    tracker: Tracker, host: str, on_failure: Callable[[], object] = lambda: None
) -> Iterator[Wait]:
    """Around an `await`, which the cancellation of its task ends.

    A worker's task is never cancelled, so there the wait alone fails, after `on_failure`.
    """
    wait = Wait(tracker, host)
    try:
        with wait.span.reading() if is_shared(tracker) else nullcontext():
            yield wait
    except (ConnectionAbortedError, Stalled):
        on_failure()
        raise
    finally:
        wait.span.end()
