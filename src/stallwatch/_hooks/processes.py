"""`subprocess.Popen`, and the `Process` of asyncio, which uvloop uses too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import Tracker

_Release = Callable[[], object]

# For each process that a run started, that run, and the way to adopt it where it was started.
_started: WeakKeyDictionary[object, tuple[Tracker, Callable[[object], _Release]]] = (
    WeakKeyDictionary()
)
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
        patches.wrap(process_type, name, wait, only_in_run=True)
    for name in ("send_signal", "terminate", "kill"):
        patches.wrap(process_type, name, _end)


def _start(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    # One that is started after a cut is clean-up.
    tracker = in_run()
    is_work = tracker is not None and not _is_cut(tracker)
    wrapped(*args, **kwargs)
    if tracker is not None and is_work:
        with contain_faults("processes"):
            _started[process] = (tracker, tracker.bind(tracker.adopt))


def _is_cut(tracker: Tracker) -> bool:
    try:
        tracker.checkpoint()
    except (Interrupted, Stalled):
        return True
    return False


def _hold(process: Any) -> _Release | None:
    """Have the current run adopt the process, if it started it."""
    if (tracker := working_for_run()) is not None:
        with contain_faults("processes"):
            starter, adopt = _started.get(process, (None, None))
            if adopt is not None and starter is tracker and process.returncode is None:
                return adopt(process)
    return None


@contextmanager
def _held(process: object) -> Iterator[None]:
    release = _hold(process)
    try:
        yield
    finally:
        if release is not None:
            release()


def _wait(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    with _held(process):
        return wrapped(*args, **kwargs)


async def _wait_async(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    with _held(process):
        return await wrapped(*args, **kwargs)


def _enter_block(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    entered = wrapped(*args, **kwargs)
    if in_run():
        with contain_faults("processes"):
            if process not in _in_block and (release := _hold(process)) is not None:
                _in_block[process] = release
    return entered


def _leave_block(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    try:
        return _end(wrapped, process, args, kwargs)  # It closes the pipes.
    finally:
        if _in_block:
            with contain_faults("processes"):
                if (release := _in_block.pop(process, None)) is not None:
                    release()


def _end(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    """An interrupted agent may end the process before the stop has found its descendants."""
    if (tracker := working_for_run()) is not None:
        with contain_faults("processes"):
            tracker.before_kill(process)
    return wrapped(*args, **kwargs)
