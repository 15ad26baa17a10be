"""A subprocess that an agent's tool started, to be stopped if the run is."""

import atexit
import contextlib
import copy
import math
import os
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from stallwatch._core.lifecycle import Liveness
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._system import process_table
from stallwatch._system.clock import Timer
from stallwatch._system.process_table import Identity
from stallwatch._system.threads import start_thread
from stallwatch._workers.base import Host, Stoppable
from stallwatch._workers.process.outputs import outputs_of, writers_of
from stallwatch._workers.process.tree import TracedTree, stop_tree, wait_empty, wait_until

_LAST_CLOSE = 0.1
_TOO_SOON_FOR_REUSE = 10.0
"""Seconds in which the system does not go round all its pids."""


class AdoptedProcess(Stoppable):
    """It is only ever looked at and signalled, never waited for: its status stays its owner's."""

    def __init__(self, process: object, host: Host) -> None:
        super().__init__()
        self._host = host
        self._deadline: Timer | None = None
        self._tracing = threading.Lock()
        self._stopping = threading.Lock()  # It is taken by the first stop, and never released.
        self._tree: TracedTree | None = None
        self._leads = False
        self.holds: dict[object, bool] = {}
        """For each adoption that lasts, whether it is firm: not just a wait that may be spared."""
        pid = self.pid = process_table.pid_of(process)
        entry = process_table.look_up(pid)
        # Asked after the look: if its owner had not reaped it by now, the pid was still its own.
        if entry is not None and process_table.was_reaped(process):
            entry = None
        self._root: Identity | None = None if entry is None else entry.identity
        self._leader = entry is not None and entry.group == pid
        self._outputs = outputs_of(process)

    def hold(self, is_firm: bool) -> Callable[[], object]:
        """Gives the function that ends this adoption."""
        self.holds[key := object()] = is_firm
        return lambda: self.holds.pop(key, None)

    @property
    def is_stopping(self) -> bool:
        return self._stopping.locked()

    def gone(self) -> bool:
        """Whether there is nothing left to stop. Cheap, and safe from any thread."""
        if any(output.has_writer() for output in self._outputs):
            return False
        if self._root is None:
            return True
        try:
            entry = process_table.look_up(self._root.pid)
        except OSError:
            return False
        if entry is not None and entry.identity != self._root:
            return True
        if entry is not None and not entry.ended:
            return False
        return not (self._leader and process_table.group_exists(self._root.pid))

    def is_same(self, other: "AdoptedProcess") -> bool:
        """For one with the same pid. A process that was reaped is not a new one."""
        return other._root in (self._root, None)

    def trace(self) -> TracedTree | None:
        """Find its descendants, once. They cannot be traced after it has ended. This blocks."""
        with self._tracing:
            # A shell's background child has lost its parent, but may still hold the pipe.
            writers = [] if self._tree else writers_of(self._outputs)
            if self._tree is None and (root := self._root or next(iter(writers), None)):
                self._leads = self._leader and _has_followers(root)
                self._tree = TracedTree(root, *writers, leader=self._leads)
                with contextlib.suppress(OSError):
                    self._tree.members()
            return self._tree

    def unfinished_tree(self) -> TracedTree | None:
        """Its tree, if it is still held or is being stopped."""
        if self.liveness is Liveness.EXITED or not (self.holds or self._stopping.locked()):
            return None
        return copy.copy(self.trace())  # A stop that is under way is using the original.

    def stop(self) -> None:
        self.stop_without_loop()
        if not self.stopped and self._deadline is None:
            self._deadline = self._host.services.real_clock.call_later(
                self._host.plan.limits.stop_budget - CONFIRM_TIME / 8,
                lambda: self._conclude(Liveness.UNVERIFIABLE),
            )

    def stop_without_loop(self) -> None:
        services = self._host.services
        if not self._stopping.acquire(blocking=False):
            return
        if self.gone() and self._tree is None:
            services.post(self._conclude, Liveness.EXITED)
            return
        try:
            start_thread("stop", self._stop, time.monotonic())
        except RuntimeError:  # With no thread to be had, this is all that is quick enough.
            if self._root is not None:
                process_table.send(self._root, "SIGKILL")
            services.post(self._conclude, Liveness.UNVERIFIABLE)

    def _stop(self, begun: float) -> None:
        tree, limits = self.trace(), self._host.plan.limits
        if tree is not None and not stop_tree(tree, limits, begun):
            self._host.services.post(self._conclude, Liveness.UNVERIFIABLE)
            wait_empty(tree, math.inf)
        elif time.monotonic() - begun >= limits.interrupt_grace:
            # The run no longer waits for its agent, which this may only just have freed.
            time.sleep(CONFIRM_TIME / 20)
        is_held = not wait_until(
            lambda: not any(o.has_writer() for o in self._outputs), _LAST_CLOSE
        )
        if is_held or (self._leader and not self._leads and not self.gone()):
            # What is left of its group may be a stranger's, or what holds its pipe was not found.
            self._host.services.post(self._conclude, Liveness.UNVERIFIABLE)
            wait_until(self.gone, math.inf)
        self._host.services.post(self._conclude, Liveness.EXITED)

    def _conclude(self, liveness: Liveness) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if liveness is not self.liveness:
            self.stopped, self.liveness = True, liveness
            self._host.changed()


class Adoptions(dict[int, AdoptedProcess]):
    """Those of one run, by pid. It drops those that have gone, as a run can adopt thousands."""

    _prune_at = 16

    def add(self, new: AdoptedProcess) -> AdoptedProcess:
        """Gives the earlier record of the process if there is one, so that it is stopped once."""
        if (known := self.get(new.pid)) is not None and known.is_same(new):
            return known
        if len(self) >= self._prune_at:
            for each in self.prune_released():
                if each.gone():
                    del self[each.pid]
            self._prune_at = 2 * len(self) + 16
        self[new.pid] = new
        _UNFINISHED[new] = os.getpid()
        return new

    def let_go(self) -> None:
        """The run has completed or is gone, so these are no longer ours to stop."""
        for each in list(self.values()):
            if not each.is_stopping:
                _UNFINISHED.pop(each, None)

    def firmly_held(self) -> list[AdoptedProcess]:
        return [each for each in self.values() if any(each.holds.copy().values())]

    def prune_released(self) -> list[AdoptedProcess]:
        """Drop those that the run no longer holds. Gives the others."""
        for pid in [pid for pid, each in self.items() if not each.holds]:
            del self[pid]
        return list(self.values())


_UNFINISHED: WeakKeyDictionary[AdoptedProcess, int] = WeakKeyDictionary()
"""Those whose run has not completed, each with the pid of its gateway, which a fork must spare."""


@atexit.register
def _stop_at_exit() -> None:
    """The threads that would have stopped these end with the interpreter."""
    held = filter(None, (each() for each in _UNFINISHED.keyrefs()))
    ours = [each for each in held if _UNFINISHED.get(each) == os.getpid()]
    trees = [tree for each in ours if (tree := each.unfinished_tree())]
    try:
        for tree in trees:
            with contextlib.suppress(OSError):
                tree.terminate()
        wait_until(lambda: all(wait_empty(tree, 0) for tree in trees), CONFIRM_TIME / 2)
    finally:  # A second Ctrl-C skips the wait, but not this.
        for tree in trees:
            with contextlib.suppress(OSError):
                tree.kill()


def _has_followers(root: Identity) -> bool:
    """Whether the group with this pid is still the one that `root` led, perhaps hours ago."""
    try:
        members = [
            entry.identity for entry in process_table.scan([root]) if entry.group == root.pid
        ]
    except OSError:
        return False
    return any(
        0 <= process_table.seconds_between(root, member) <= _TOO_SOON_FOR_REUSE
        for member in members
    )
