"""In the child, the half of a look that only it can do: errands, probes, and where the function is.

The gateway asks for a look before each warning or verdict on a silence. The child also looks by
itself, as an errand may fall due at any time, and a gateway whose loop is blocked asks nothing.
"""

import queue
from collections.abc import Callable
from contextlib import suppress
from math import inf

from stallwatch._core.activity import Clues
from stallwatch._system.log import log
from stallwatch._tracking.clues import with_awaited
from stallwatch._workers.isolated.forwarding import ForwardingJournal, has_limit


class Looks:
    def __init__(self, journal: ForwardingJournal, stack: Callable[[], str]) -> None:
        self._journal, self._stack = journal, stack
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """Each says whether the gateway is waiting for an answer."""
        self._due = inf

    def look_by(self, when: float) -> None:
        with self._journal.lock:
            if when < self._due:
                self._due = when
                self._wakes.put(False)

    def ask(self) -> None:
        self._wakes.put(True)

    def serve(self) -> None:
        journal = self._journal
        period = min(journal.limits.shortest_silence / 4, 3600)
        self.look_by(journal.now() + period)
        while True:
            is_asked = False
            with suppress(queue.Empty):
                is_asked = self._wakes.get(timeout=max(self._due - journal.now(), 0))
            if is_asked or journal.now() >= self._due:
                with journal.lock:
                    self._due = journal.now() + period
                    self.look_by(journal.run_errands(journal.now()))
                self._search()
            if is_asked:
                self._answer()

    def _search(self) -> None:
        journal = self._journal
        for probe in journal.probes:
            try:
                for found in probe.search() if probe.has_work() else ():
                    if found > -inf:
                        journal.overhear(None, found, probe.description)
            except Exception as error:
                facts = {"run_id": journal.run_id, "of": probe.description}
                log("warning", "search_unfinished", **facts, error=error)

    def _answer(self) -> None:
        journal = self._journal
        with journal.lock:
            journal.send_places(s for s in list(journal.tree.spans) if has_limit(s) or s.ran_away)
            clues = with_awaited(journal, Clues())
            awaited = (clues.awaited, clues.awaited_name, clues.waits_for_a_pool)
            journal.send("answer", self._stack(), *awaited)
