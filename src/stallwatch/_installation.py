"""Hooking each library when it is imported, from `instrument()` until its undo.

The lock is never held during an import. A thread that is importing a library takes the lock in
that library's hook, so one that held it and waited for the same import would wait for ever.
"""

import functools
import importlib
import re
import threading
from collections.abc import Callable

from stallwatch import _hooks
from stallwatch._patching import Patches
from stallwatch._system import greenlets
from stallwatch._system.log import log
from stallwatch._workers.isolated.function import PREPARATIONS

_lock = threading.RLock()
_current: "_Installation | None" = None
_awaited: set[str] = set()  # wrapt cannot take an import hook back, so each is registered once.
_refused: set[str] = set()


class _Installation:
    def __init__(self) -> None:
        self._claimed: set[str] = set()
        self._patches: dict[str, Patches] = {}

    def hook(self, library: str) -> None:
        with _lock:
            if library in self._claimed:
                return
            self._claimed.add(library)
        distribution, oldest = _hooks.OLDEST.get(library.partition(".")[0], ("", ""))
        version = _version_of(distribution) if distribution else None
        if version is not None and _release(version) < _release(oldest):
            _log_refusal(distribution, version=version, oldest=oldest)
            return
        self._install(library, Patches(), version)

    def hook_replacements(self) -> None:
        """gevent has put classes of its own in place of some that were hooked."""
        for library in filter(greenlets.has_patched, list(self._patches)):
            self._install(library, self._patches[library])

    def _install(self, library: str, patches: Patches, version: str | None = None) -> None:
        try:
            # If another thread is still importing the library, this waits for it.
            module = importlib.import_module(library)
            for name in _hooks.HOOKS[library].split():
                importlib.import_module(f"{_hooks.__name__}.{name}").install(module, patches)
        except Exception as error:
            patches.undo()
            _log_refusal(library, version=version, error=error)
            return
        with _lock:
            if _current is self:
                patches.active = True
                self._patches[library] = patches
            else:
                patches.undo()

    def undo(self) -> None:
        global _current
        with _lock:
            if _current is self:
                _current = None
                PREPARATIONS.discard(instrument)
            while self._patches:
                self._patches.popitem()[1].undo()


greenlets.AFTER_PATCHING.append(lambda: _current.hook_replacements() if _current else None)


def instrument() -> Callable[[], None]:
    """Report the work of HTTP clients, threads, processes and frameworks to the run that does it.

    Call it once, at start-up. It covers the whole process, whether a library is imported before
    or after, and imports none. Calling it again changes nothing. Gives a function that undoes it.
    """
    import wrapt  # Not at the top, so that a program which never calls this never loads it.

    global _current
    with _lock:
        installation = _current = _current or _Installation()
        PREPARATIONS.add(instrument)
        libraries = [library for library in _hooks.HOOKS if library not in _awaited]
        _awaited.update(libraries)
    for library in libraries:
        wrapt.register_post_import_hook(functools.partial(_imported, library), library)
    return installation.undo


def _imported(library: str, module: object) -> None:
    with _lock:
        _awaited.discard(library)
        installation = _current
    if installation is not None:
        installation.hook(library)


@functools.cache
def _version_of(distribution: str) -> str | None:
    """None if it was not installed as one, as in a frozen program. Its hooks are then tried."""
    from importlib import metadata  # Not at the top, since it is slow to load.

    try:
        return metadata.version(distribution)
    except Exception:  # Broken metadata must not fail the host's import, which this is inside.
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _log_refusal(library: str, **facts: object) -> None:
    if library not in _refused:
        _refused.add(library)
        log("warning", "not_instrumented", library=library, **facts)
