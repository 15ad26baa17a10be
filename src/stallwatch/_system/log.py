"""The library's log: dotted event names, facts as fields, and nothing from a healthy run."""

import atexit
import logging
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, TextIO

from stallwatch._core.redaction import redacted, redacted_traceback, secrets_in
from stallwatch._core.text import indented, one_line
from stallwatch._system.greenlets import AFTER_PATCHING
from stallwatch._system.log_writer import LogWriter

_NAME = "stallwatch"


def is_logged(level: str) -> bool:
    """False only if the logger is known to drop that level."""
    try:
        import structlog

        number = getattr(logging, level.upper())
        if not structlog.is_configured():
            return logging.getLogger(_NAME).isEnabledFor(number)
        config = structlog.get_config()
        bound = _bound_logger(config["wrapper_class"], config["logger_factory"])
        return bool(bound.is_enabled_for(number))
    except Exception:  # Not every kind of logger can tell.
        return True


@lru_cache(maxsize=1)
def _bound_logger(*config: object) -> Any:
    """Binding is slow, so it is done anew only when structlog's `config` has changed."""
    return logger().bind()


def log(level: str, event: str, wait: bool = True, /, **fields: object) -> None:
    """Write one event. A log that is broken or blocked, such as a pipe, never stops supervision.

    Text is redacted. An exception given as `error` becomes the fields `error_type` and `exception`.
    Unless `wait` is false, a sink that keeps up has the line when this returns.
    """
    if not is_logged(level):
        return
    with suppress(Exception):
        error = fields.pop("error", None)
        fields = {key: _safe(key, value) for key, value in fields.items()}
        if isinstance(error, BaseException):
            # Text rather than `exc_info`, from which some renderers print local variables.
            fields["error_type"] = type(error).__name__
            fields["exception"] = indented(redacted_traceback(error, secrets_in(os.environ)))
        line = partial(copy_context().run, partial(_write, level, event, fields))
        line() if _writer is None else _writer.write(line, wait=wait)


def _safe(key: str, value: object) -> object:
    if not isinstance(value, str):
        return [_safe(key, item) for item in value] if isinstance(value, (list, tuple)) else value
    if key == "stack":
        return redacted(value)
    return one_line(value, 2000) if key == "diagnosis" else one_line(value)


def wait_for_the_log() -> None:
    """Let a sink that keeps up take the lines that were logged without waiting."""
    if _writer is not None:
        _writer.catch_up()


@contextmanager
def written_at_once() -> Iterator[None]:
    """For a program whose own sink never blocks, and wants each line in the thread that logs it."""
    global _writer
    before, _writer = _writer, None
    try:
        yield
    finally:
        _writer = before


@cache
def logger() -> Any:
    import structlog  # Not at the top, so that a tool which only reports activity never loads it.

    return structlog.get_logger(_NAME)


def _write(level: str, event: str, fields: dict[str, object]) -> None:
    with suppress(BaseException):  # Whatever the sink raises, the writer's thread must go on.
        getattr(_destination(), level)(f"stallwatch.{event}", **fields)


def _destination() -> Any:
    """structlog if the host has configured it. Otherwise `logging`, since structlog would print to
    standard output, where the host may be speaking a protocol.
    """
    import structlog

    if not structlog.is_configured():
        standard = logging.getLogger(_NAME)
        is_bare = not standard.hasHandlers()
        is_to_pipe = is_bare and _is_pipe(sys.stderr)
        return _as_text(_Pipe(sys.stderr) if is_to_pipe else standard, is_bare)
    factory = structlog.get_config()["logger_factory"]
    is_printed = type(factory) is structlog.PrintLoggerFactory and not any(vars(factory).values())
    if is_printed and _is_pipe(sys.stdout):
        return structlog.wrap_logger(_Pipe(sys.stdout))
    return logger()


@lru_cache(maxsize=1)
def _as_text(sink: object, is_bare: bool) -> Any:
    """Where there is no handler, `logging` writes to standard error, with no time or level."""
    import structlog

    stamps = [structlog.stdlib.add_log_level, structlog.processors.TimeStamper("iso")]
    text = [structlog.contextvars.merge_contextvars, structlog.dev.ConsoleRenderer(colors=False)]
    processors: Any = [*stamps, *text] if is_bare else text
    return structlog.wrap_logger(sink, processors).bind()


def _is_pipe(stream: TextIO) -> bool:
    """Whether it is one of the process's own streams, and a pipe or a socket."""
    with suppress(Exception):
        mode = os.fstat(stream.fileno()).st_mode
        is_own = stream in (sys.__stdout__, sys.__stderr__)
        return is_own and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
    return False


@dataclass(frozen=True)
class _Pipe:
    """Prints without the stream's lock: Python cannot exit while a thread blocks with it."""

    _stream: TextIO

    def msg(self, message: str) -> None:
        self._stream.flush()
        rest = f"{message}\n".encode(self._stream.encoding, "backslashreplace")
        while rest:
            rest = rest[os.write(self._stream.fileno(), rest) :]

    info = warning = error = msg


def _start_afresh() -> None:
    global _writer
    _writer = LogWriter(lambda count: _write("warning", "log_dropped", {"lines": count}))


_writer: LogWriter | None
_start_afresh()
AFTER_PATCHING.append(_start_afresh)  # An older lock cannot tell one greenlet from another.
atexit.register(lambda: _writer.flush() if _writer else None)
if hasattr(os, "register_at_fork"):  # The writer's thread is not in the child.
    os.register_at_fork(after_in_child=_start_afresh)
