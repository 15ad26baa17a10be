"""Stopping a tree of processes that is known only by pids and start times.

Everything here blocks, so it runs in a thread. None of it needs to be the tree's parent or takes
an exit status from one: any process that may signal the tree can stop it.
"""

import contextlib
import math
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from stallwatch._core.limits import CONFIRM_TIME, Limits
from stallwatch._system import process_table
from stallwatch._system.process_table import Identity, Process

# How the stop budget's time to confirm is shared out. The last quarter is left to the runner.
_SLACK = CONFIRM_TIME / 4
_CONFIRM = CONFIRM_TIME / 2


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    """Look often at first and less often later. There is always one look."""
    begun = time.monotonic()
    while not done():
        waited = time.monotonic() - begun
        if waited >= seconds:
            return False
        longest = 1.0 if seconds == math.inf else 0.1
        time.sleep(min(max(waited / 4, 0.001), longest, seconds - waited))
    return True


class Tree(ABC):
    @abstractmethod
    def terminate(self) -> None:
        """Send SIGTERM and SIGCONT to every process."""

    @abstractmethod
    def kill(self) -> None:
        """Send SIGKILL to every process, and to any that turns up later."""

    @abstractmethod
    def empty(self) -> bool:
        """Whether nothing is left that could be waited for."""

    def confirmed(self) -> bool:
        """Once `empty`: whether that shows that the whole tree has ended."""
        return True


def stop_tree(tree: Tree, limits: Limits, begun: float | None = None) -> bool:
    """Terminate the tree, then kill it. True if it is `empty` in time.

    Returns within `limits.stop_budget` of `begun`, the monotonic time at which the stop began.
    """
    if begun is None:
        begun = time.monotonic()
    if wait_empty(tree, 0):
        return True
    kill_by = begun + limits.interrupt_grace + limits.terminate_grace + _SLACK
    with contextlib.suppress(OSError):
        tree.terminate()
    if wait_empty(tree, min(limits.terminate_grace, kill_by - time.monotonic())):
        return True
    with contextlib.suppress(OSError):
        tree.kill()
    late = max(time.monotonic() - kill_by, 0.0)
    return wait_empty(tree, limits.kill_wait + _CONFIRM - late)


def wait_empty(tree: Tree, seconds: float) -> bool:
    def look() -> bool:
        try:
            return tree.empty()
        except OSError:  # Out of descriptors, say. That shows nothing, and may pass.
            return False

    return wait_until(look, seconds)


class TracedTree(Tree):
    """A process and what can be traced from it: children, and the groups and sessions they lead.

    A process once seen is remembered. One that left its session and lost its parent before any
    look is missed. The children of a `keeper` are members too, but it is not.

    `leader` vouches that a group with the root's pid is the root's, should the root have gone by
    the first look. Only someone who saw it go can know that the pid has not been used since.
    """

    def __init__(
        self,
        root: Identity,
        *others: Identity,
        leader: bool = False,
        keeper: Identity | None = None,
    ) -> None:
        self._keeper = keeper
        self._known = {root, *others}
        self._leaders = {root} if leader else set()
        self._killing = False

    def members(self) -> list[Process]:
        """The processes that are still running, oldest first. It sends no signal."""
        everyone = process_table.scan(self._known)
        owners = {entry.identity.pid: entry.identity for entry in everyone}
        spared = (owners.get(os.getpid()), self._keeper)
        entries = [entry for entry in everyone if entry.identity not in spared]
        # The id of a group is not given to a new process until the group is empty.
        leaders = {one for one in self._leaders if owners.get(one.pid, one) == one}
        related: dict[int, list[Process]] = {}
        for entry in entries:
            for pid in {entry.parent, entry.group, entry.session}:
                related.setdefault(pid, []).append(entry)

        found = {entry.identity: entry for entry in entries if entry.identity in self._known}
        if self._keeper is not None and owners.get(self._keeper.pid) == self._keeper:
            found |= {e.identity: e for e in entries if e.parent == self._keeper.pid}
        sources = [*found, *leaders]
        for source in sources:
            for entry in related.get(source.pid, ()):
                # Windows keeps the pid of a dead parent, so a child has to be the younger one.
                if entry.identity not in found and entry.identity.start >= source.start:
                    found[entry.identity] = entry
                    sources.append(entry.identity)
        led = {pid for entry in found.values() for pid in (entry.group, entry.session)}
        self._known = set(found)
        self._leaders = {
            source
            for source in sources
            if source.pid in led or (source in leaders and process_table.group_exists(source.pid))
        }
        running = [entry for entry in found.values() if not entry.ended]
        return sorted(running, key=lambda entry: (entry.identity.start, entry.identity.pid))

    def terminate(self) -> None:
        for entry in self.members():
            process_table.send(entry.identity, "SIGTERM", "SIGCONT")

    def kill(self) -> None:
        # A parent killed just after a fork would take the only link to its child with it.
        self._killing = True
        frozen: set[Identity] = set()
        for _ in range(5):
            fresh = {entry.identity for entry in self.members()} - frozen
            if not fresh:
                break
            for identity in fresh:
                process_table.send(identity, "SIGSTOP")
            frozen |= fresh
        self.empty()

    def empty(self) -> bool:
        running = self.members()
        if self._killing or not running:
            self._kill_groups()
        if self._killing:
            for entry in running:
                process_table.send(entry.identity, "SIGKILL")
        return not running

    def _kill_groups(self) -> None:
        """A chain that forks and exits can slip through any scan, but not out of its group."""
        if sys.platform != "win32":
            for leader in self._leaders:
                if leader.pid != os.getpgrp():
                    with contextlib.suppress(OSError):
                        os.killpg(leader.pid, signal.SIGKILL)


class KeptTree(Tree):
    """The tree under a keeper. It is traced instead if the keeper is frozen or has been killed."""

    def __init__(self, agent: Identity, keeper: Identity, *, leader: bool = False) -> None:
        self._keeper = keeper
        self._traced = TracedTree(agent, leader=leader, keeper=keeper)
        self._seen = self._lost = False

    def keeper_ended(self) -> bool | None:
        """None while the keeper runs, then whether it exited by itself."""
        entry = process_table.find(self._keeper)
        if entry is not None:
            self._seen, self._lost = True, entry.failed
            if not entry.ended:
                return None
        return self._seen and not self._lost

    def terminate(self) -> None:
        with contextlib.suppress(OSError):
            keeper = process_table.find(self._keeper)
            if keeper is None or keeper.ended or keeper.frozen:
                self._traced.terminate()
                return
        self.order("SIGVTALRM")

    def order(self, name: str) -> None:
        process_table.send(self._keeper, name)

    def kill(self) -> None:
        self.order("SIGUSR2")
        if not wait_until(self.confirmed, _SLACK / 2):
            self._traced.kill()

    def empty(self) -> bool:
        ended = self.keeper_ended()
        return ended is not None and (ended or self._traced.empty())

    def confirmed(self) -> bool:
        return self.keeper_ended() is True


def tree_of(agent: Identity, keeper: Identity | None) -> Tree:
    """The tree of a `Command`, from the identities that its worker gave."""
    return TracedTree(agent) if keeper is None else KeptTree(agent, keeper)
