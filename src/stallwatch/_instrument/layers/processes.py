"""`subprocess.Popen`, and the `Process` of asyncio, which uvloop uses too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.tracker import NO_TRACKER, current, current_scope, log_of

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_Release = Callable[[], object]

# For each process that a run started before its interrupt, the interrupt of its block or run.
_started_before: WeakKeyDictionary[object, Interrupt] = WeakKeyDictionary()
# A `with` block may be left in another context than it was entered in.
_in_block: WeakKeyDictionary[object, _Release] = WeakKeyDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__ == "subprocess":
        process_type, wait = module.Popen, _wait
        patches.wrap(process_type, "__enter__", _enter_block)
        patches.wrap(process_type, "__exit__", _leave_block)
    else:
        process_type, wait = module.Process, _wait_async
    patches.wrap(process_type, "__init__", _start)
    for name in ("wait", "communicate"):
        patches.wrap(process_type, name, wait)
    for name in ("send_signal", "terminate", "kill"):
        patches.wrap(process_type, name, _end)


def _run_log() -> ActivityLog | None:
    """None outside a run, and in a plain thread, which may be looking after a shared process."""
    tracker = current()
    return None if tracker is NO_TRACKER or ROLE.get() is Role.THREAD else log_of(tracker)


def _start(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if (tracker := current()) is NO_TRACKER or current_scope(log := log_of(tracker)).error:
        return wrapped(*args, **kwargs)
    wrapped(*args, **kwargs)
    with contain_faults("processes"):
        _started_before[process] = current_scope(log)
    return None


def _hold(process: Any) -> _Release | None:
    """Have the current run adopt the process, if it started it and this is not clean-up."""
    if (log := _run_log()) is not None and (sink := log.sink) is not None:
        with contain_faults("processes"):
            scope = _started_before.get(process)
            if process.returncode is None and scope is not None and scope.is_within(log.interrupt):
                return sink.hold_process(process, scope)
    return None


@contextmanager
def _held(process: object) -> Iterator[None]:
    release = _hold(process)
    try:
        yield
    finally:
        if release is not None:
            release()


def _wait(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if current() is NO_TRACKER:
        return wrapped(*args, **kwargs)
    with _held(process):
        return wrapped(*args, **kwargs)


async def _wait_async(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    with _held(process):
        return await wrapped(*args, **kwargs)


def _enter_block(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    entered = wrapped(*args, **kwargs)
    if current() is not NO_TRACKER:
        with contain_faults("processes"):
            if process not in _in_block and (release := _hold(process)) is not None:
                _in_block[process] = release
    return entered


def _leave_block(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    try:
        return _end(wrapped, process, args, kwargs)  # It closes the pipes.
    finally:
        if _in_block:
            with contain_faults("processes"):
                if (release := _in_block.pop(process, None)) is not None:
                    release()


def _end(wrapped: Any, process: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """An interrupted agent may end the process before the stop has found its descendants."""
    if (log := _run_log()) is not None and current_scope(log).error and (sink := log.sink):
        with contain_faults("processes"):
            sink.trace_process(process.pid)
    return wrapped(*args, **kwargs)
