"""Keeping a fault in one of our hooks away from the call that it hooks."""

from collections.abc import Iterator
from contextlib import contextmanager

from stallwatch._system.log import log

_logged: set[tuple[str, type]] = set()


def log_hook_fault(hook: str, error: Exception) -> None:
    """Log each kind of fault once, since a hook that fails is likely to fail on every call."""
    if (hook, type(error)) not in _logged:
        _logged.add((hook, type(error)))
        log("warning", "hook_failed", hook=hook, error=error)


@contextmanager
def contain_faults(hook: str) -> Iterator[None]:
    """Around a hook's own work, never around the hooked call. `Interrupted` passes through."""
    try:
        yield
    except Exception as error:
        log_hook_fault(hook, error)
