"""A database's files: making them for their owner's eyes only, and the room that they have."""

import contextlib
import errno
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterator

_SIDE_FILES = ("-wal", "-shm")

# Closing any descriptor of a file drops all this process's POSIX locks on it. So no thread may
# hand a new file to SQLite until the thread that made it has closed it.
_creating = threading.Lock()


def ensure(path: str) -> os.stat_result:
    """Make an empty file if there is none. BlockingIOError if another process is at it."""
    with _creating:
        if not os.path.exists(path):
            _create(path)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    return status


def _create(path: str) -> None:
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder) from None
    with _locked(folder):
        if os.path.exists(path):
            return
        # Those of a deleted database may still be in use, and would corrupt the new one.
        for suffix in _SIDE_FILES:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path + suffix)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    if sys.platform == "win32":  # where a file that is in use cannot be deleted
        yield
        return
    import fcntl

    with contextlib.ExitStack() as undo:
        descriptor = os.open(folder, os.O_RDONLY)
        undo.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Closing would not unlock it while a child that was forked meanwhile has a copy.
        undo.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def real_paths(path: str, *suffixes: str) -> set[str]:
    """Those of the databases with these suffixes, and of all that SQLite may put beside them."""
    real = os.path.realpath(path)
    return {real + suffix + side for suffix in suffixes for side in ("", "-journal", *_SIDE_FILES)}


def log_size(path: str) -> int:
    """The size of the write-ahead log's file, which a log that starts again writes over."""
    with contextlib.suppress(FileNotFoundError):
        return os.path.getsize(path + "-wal")
    return 0


def has_room(path: str, size: int) -> bool:
    """False only if the disk is known to have less than `size` bytes free."""
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(os.path.dirname(path))
        return usage.free >= size or not usage.total
    return True


def make_private(path: str) -> None:
    """SQLite gives the side files that it makes later the mode of the database."""
    for suffix in ("", *_SIDE_FILES):
        # Only a file's owner may change its mode, and some file systems have no modes.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            mode = stat.S_IMODE(os.stat(path + suffix).st_mode)
            if mode & 0o077:
                os.chmod(path + suffix, mode & 0o700)
