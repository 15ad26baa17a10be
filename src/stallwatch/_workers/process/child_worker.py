"""What the workers that have a `Child` share: telling whether anything of it is left."""

import functools
from abc import abstractmethod

from stallwatch._core.lifecycle import Liveness
from stallwatch._system.process_table import Identity
from stallwatch._workers.base import Worker
from stallwatch._workers.process.child import Child
from stallwatch._workers.process.launch import Launched
from stallwatch._workers.process.pipes import Pipes


class ChildWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.agent: Identity | None = None
        self.keeper: Identity | None = None
        """With `agent`, what `tree.tree_of` needs. Both are set as soon as the agent runs."""
        self.pipes = Pipes()
        self._child: Child | None = None
        self._process: Launched | None = None
        self._awaiting_pipes = False

    def close(self) -> None:
        """Let go of the pipes and the child.

        They refer back to the worker, whose buffers should not wait for the collector.
        """
        self.pipes.close()
        if self._child is not None:
            self._child.released.set()
        self._child = None

    @abstractmethod
    def conclude(self, liveness: Liveness) -> None:
        """The wait for the tree is over. It is called again if the tree ends late."""

    def overdue(self) -> None:
        if self.liveness is Liveness.LIVE:
            self.conclude(Liveness.UNVERIFIABLE)

    def ended(self, confirmed: bool) -> None:
        self.pipes.flush(functools.partial(self._judge_end, confirmed))

    def pipe_closed(self) -> None:
        if self._awaiting_pipes:
            self._judge_end(True)

    def _judge_end(self, confirmed: bool) -> None:
        # With no keeper, a pipe that is still held gives away a descendant that was not traced.
        self._awaiting_pipes = self.keeper is None and any(
            pipe.open for pipe in self.pipes.readers.values()
        )
        if self._awaiting_pipes:
            self.overdue()
        else:
            self.close()
            self.conclude(Liveness.EXITED if confirmed else Liveness.UNVERIFIABLE)
