"""`subprocess.Popen`, and the `Process` of asyncio, which uvloop and anyio use too.

A run holds a process that it started for as long as it waits for it or reads from it. What it
reads is heard, however it reads.
"""

import asyncio
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from stallwatch._patching import Patches, contain_faults, in_run, working_for_run

_Release = Callable[[], object]

# A `with` block may be left in another context than it was entered in.
_in_block: WeakKeyDictionary[object, _Release] = WeakKeyDictionary()
_pipes: WeakValueDictionary[int, "_Pipe"] = WeakValueDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__ == "subprocess":
        process_type, wait = module.Popen, _wait
        patches.wrap(process_type, "__enter__", _enter_block, only_in_run=True)
        patches.wrap(process_type, "__exit__", _leave_block)
        patches.wrap(os, "read", _read, only_in_run=True)
    else:
        process_type, wait = module.Process, _wait_async
    patches.wrap(process_type, "__init__", _start, only_in_run=True)
    for name in ("wait", "communicate"):
        patches.wrap(process_type, name, wait, only_in_run=True)
    for name in ("send_signal", "terminate", "kill"):
        patches.wrap(process_type, name, _end, only_in_run=True)


def _start(wrapped: Any, process: Any, args: Any, kwargs: Any) -> None:
    # This is asked first, as a cut may come while the process starts.
    is_clean_up = (tracker := in_run()) is None or tracker.is_cleaning_up
    wrapped(*args, **kwargs)
    # asyncio's process is made of a `Popen`, whose pipes its loop reads.
    if (tracker := in_run()) is None or _is_called_by("asyncio.", "Transport._start"):
        return
    with contain_faults("processes"):
        if not is_clean_up:
            tracker.started(process, _program_of(process))
        for name in ("stdout", "stderr"):
            if isinstance(stream := getattr(process, name), asyncio.StreamReader):
                vars(stream)["_wait_for_data"] = partial(_wait_for_data, ref(process), ref(stream))
                vars(stream)["feed_data"] = partial(_feed_data, ref(process), ref(stream))
                _hear(process, vars(stream)["_buffer"])
            elif isinstance(stream, io.IOBase):
                setattr(process, name, _rebuilt(stream, _Pipe(stream, process)))


def _program_of(process: Any) -> str:
    """Its name alone, since its arguments may hold a key."""
    transport = getattr(process, "_transport", None)
    popen = transport.get_extra_info("subprocess") if transport else process
    if (command := getattr(popen, "args", None)) is None:  # uvloop keeps none.
        import psutil

        with suppress(psutil.Error):
            return str(psutil.Process(process.pid).name())
        return ""
    if not isinstance(command, str | bytes | os.PathLike):
        return os.path.basename(os.fsdecode(next(iter(command), "")))
    line = os.fsdecode(command).strip()
    first, *_ = *line.split()[:1], ""
    is_list = any(mark in line for mark in (";", "&&", "||", "\n"))  # Any of them may be running.
    return os.path.basename(first) if shutil.which(first) and not is_list else "sh"


async def _wait_for_data(process: Any, stream_ref: Any, caller: str) -> None:
    """Every way to read one of asyncio's streams waits here."""
    stream = stream_ref()
    before = len(stream._buffer)
    with _held(process()):
        await type(stream)._wait_for_data(stream, caller)
    _hear(process(), stream._buffer[before:])


def _feed_data(process: Any, stream_ref: Any, data: bytes) -> None:
    """What nobody is waiting for is heard by the run that started the process."""
    stream = stream_ref()
    if stream._waiter is None:
        _hear(process(), data)
    type(stream).feed_data(stream, data)


def _read(read: Any, _: object, args: Any, kwargs: Any) -> Any:
    """`communicate`, and whoever drains a pipe with `select`, go around its file."""
    output = read(*args, **kwargs)
    if (pipe := _pipes.get(args[0])) is not None and not pipe.closed:
        _hear(pipe.process(), output)
    return output


def _hear(process: object, output: Any) -> None:
    if process is not None and (tracker := in_run()) is not None:
        with contain_faults("processes"):
            tracker.read_from(process, bytes(output))


class _Pipe(io.RawIOBase):
    """The reading end of a process's pipe. The files that Python makes cannot be hooked."""

    def __init__(self, stream: Any, process: object) -> None:
        buffered = getattr(stream, "buffer", stream)
        self._file, self.process = getattr(buffered, "raw", buffered), ref(process)
        self.name, self.mode = self._file.name, self._file.mode
        _pipes[self.fileno()] = self

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def readinto(self, buffer: Any) -> Any:
        with _held(self.process()):
            size = self._file.readinto(buffer)
        _hear(self.process(), buffer[: size or 0])
        return size

    def close(self) -> None:
        super().close()
        self._file.close()


def _rebuilt(stream: Any, pipe: _Pipe) -> Any:
    """A file like `stream`, which nobody has read from yet, that reads through `pipe`."""
    if isinstance(stream, io.TextIOWrapper):
        encoding, errors = stream.encoding, stream.errors
        return io.TextIOWrapper(_rebuilt(stream.detach(), pipe), encoding, errors)
    if isinstance(stream, io.BufferedReader):
        stream.detach()
        return io.BufferedReader(pipe)
    return pipe


def _hold(process: Any) -> _Release | None:
    if process is not None and (tracker := in_run()) is not None:
        with contain_faults("processes"):
            return tracker.hold(process)
    return None


@contextmanager
def _held(process: object) -> Iterator[None]:
    tracker, release = in_run(), _hold(process)
    try:
        yield
    except asyncio.CancelledError:
        # A stop learns only afterwards how far its cancellation went, as into a task group.
        release = None if tracker and tracker.interrupted else release
        raise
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
    """An `ExitStack`, or a generator that one drives, keeps a process for later."""
    entered = wrapped(*args, **kwargs)
    is_kept = _is_called_by("contextlib", "")
    if not is_kept and process not in _in_block and (release := _hold(process)) is not None:
        _in_block[process] = release
    return entered


def _is_called_by(module: str, function: str) -> bool:
    """Whether that is one of the two nearest callers of the function which is being hooked."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(2):
        frame = frame and frame.f_back
        is_of_module = frame and str(frame.f_globals.get("__name__")).startswith(module)
        if frame and is_of_module and frame.f_code.co_qualname.endswith(function):
            return True
    return False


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
