"""What a hook needs besides a tracker: patching a library, and keeping its own faults from it.

What stands in for a function is a plain function. A proxy would cost more on each call, and its
methods could not be copied, pickled or weakly referred to.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from stallwatch._system.log import log
from stallwatch._system.threads import post as post
from stallwatch._system.threads import serves_a_pool as serves_a_pool
from stallwatch._system.threads import start_thread as start_thread
from stallwatch._tracking.strands import THIS_THREAD, Strand
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER, Tracker, current, is_unsure

# Called as `wrapper(wrapped, instance, args, kwargs)`, with `wrapped` bound to the instance. That
# of a coroutine function gives an awaitable, and is called only when the coroutine starts.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_logged: set[tuple[str, type]] = set()


def in_run() -> Tracker | None:
    """The current tracker, or None outside a run."""
    return None if (tracker := current()) is NO_TRACKER else tracker


def working_for_run() -> Tracker | None:
    """Like `in_run`, but None in a plain thread too, which may be serving other runs."""
    return None if is_unsure(current()) else in_run()


def outside_any_run(function: Callable[..., Any]) -> Callable[..., Any]:
    return NO_TRACKER.bind(function)


def as_no_runs_job(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a job of work that a stop has released, although its context is still the run's."""
    outer, THIS_THREAD.job = THIS_THREAD.job, Strand(is_job=True)
    try:
        return function(*args, **kwargs)
    finally:
        THIS_THREAD.job = outer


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


@contextmanager
def needs_extra(extra: str, library: str) -> Iterator[None]:
    """Around the imports of a library: if they fail, say what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs {library}: install the extra stallwatch[{extra}] ({error})",
            name=error.name,
        ) from error


class Patches:
    """`active` is true from when the whole hook is in place until it is undone."""

    def __init__(self) -> None:
        self.active = False
        self._stand_ins: list[object] = []
        self._undo_steps: list[Callable[[], object]] = []

    def wrap(
        self, owner: object, name: str, wrapper: Wrapper, *, only_in_run: bool = False
    ) -> None:
        """Have `wrapper` stand in for a function of a class or module. Raises if there is none.

        `only_in_run` spares a call with no tracker the cost of the wrapper.
        """
        is_inherited = name not in vars(owner)
        holder, attribute, original = _beneath_wrapt(owner, name)
        if original in self._stand_ins:  # Two classes share one of wrapt's wrappers.
            return
        is_method = isinstance(owner, type)
        ours: object
        if isinstance(original, classmethod):
            ours = classmethod(self._stand_in(original.__func__, wrapper, True, only_in_run))
        elif is_method and (isinstance(original, staticmethod) or not hasattr(original, "__get__")):
            ours = staticmethod(self._stand_in(getattr(owner, name), wrapper, False, only_in_run))
        else:
            ours = self._stand_in(original, wrapper, is_method, only_in_run)

        def restore() -> None:
            holder, attribute, found = _beneath_wrapt(owner, name)
            # If someone's function has wrapped ours, ours stays and passes calls through.
            if found is ours and is_inherited and holder is owner:
                delattr(owner, name)
            elif found is ours:
                setattr(holder, attribute, original)

        setattr(holder, attribute, ours)
        self._stand_ins.append(ours)
        self.on_undo(restore)

    def _stand_in(self, function: Any, wrapper: Wrapper, is_method: bool, only_in_run: bool) -> Any:
        unhooked = NO_TRACKER if only_in_run else None

        def call(*args: Any, **kwargs: Any) -> Any:
            if CURRENT.get() is unhooked or not self.active:
                return function(*args, **kwargs)
            if is_method and args:
                return wrapper(MethodType(function, args[0]), args[0], args[1:], kwargs)
            return wrapper(function, None, args, kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await (function if CURRENT.get() is unhooked else call)(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(function)
        return functools.wraps(function)(call_async if is_async else call)

    def on_undo(self, step: Callable[[], object]) -> None:
        """Register the way to take back a change that is not a wrapper."""
        self._undo_steps.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo_steps:
            with contain_faults("undo"):
                self._undo_steps.pop()()


def _beneath_wrapt(owner: object, name: str) -> tuple[object, str, Any]:
    """The object and the attribute that hold a function under any of wrapt's wrappers, and it.

    Ours goes there, since OpenTelemetry undoes its own wrapper by removing the outermost one.
    """
    import wrapt  # Not at the top, so that a program which patches nothing never loads it.

    found = inspect.getattr_static(owner, name)
    if name in vars(owner):
        while isinstance(found, wrapt.FunctionWrapper):
            owner, name, found = found, "__wrapped__", found.__wrapped__
    return owner, name, found
