"""Work follows the item: a worker works for the run that put its item on the queue.

Not all who take from a queue are workers. The agent reads its producer's, a client reads its
replies, and a pool lends connections through one. None of those changes the run that it works for.
"""

import asyncio
import itertools
import threading
from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from stallwatch._system.waits import channel_of, size_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.ownership import THIS_THREAD, Shared, Strand
from stallwatch._tracking.scope import INNERMOST, Scope

_SPARE = 64
"""So many notes more than a queue has items are kept, for items that are being handed over."""


class Employer(NamedTuple):
    """The run for which a worker is to work, and the scope in which."""

    journal: Journal | None = None
    shared: Shared | None = None
    within: Scope | None = None


class _Note(NamedTuple):
    """Where an item has come from. One from outside any run has no journal."""

    journal: Journal | None = None
    within: Scope | None = None
    giver: Strand | None = None
    author: Strand | None = None
    is_returned: bool = False


class _Notes:
    """Those of one queue, which has them only once a run has used it."""

    def __init__(self, maker: Strand | None = None) -> None:
        self.maker = maker
        self.takers: WeakSet[object] = WeakSet()
        self._lock = threading.RLock()
        # By the id of the item, which is kept so that no other can get that id.
        self._notes: dict[int, deque[tuple[object, _Note]]] = {}
        self._count = 0

    def add(self, item: object, note: _Note, size: int) -> None:
        """`size` is that of the queue. An item that was refused or removed is forgotten in time."""
        with self._lock:
            self._notes.setdefault(id(item), deque()).append((item, note))
            self._count += 1
            for key in list(itertools.islice(self._notes, max(self._count - size - _SPARE, 0))):
                self.pop(key)

    def pop(self, key: int) -> _Note:
        with self._lock:
            if not (notes := self._notes.get(key)):
                return _Note()
            _, note = notes.popleft()
            self._count -= 1
            if not notes:
                del self._notes[key]
            return note


_notes: WeakKeyDictionary[Any, _Notes] = WeakKeyDictionary()


def made(journal: Journal, queue: object) -> None:
    if journal.owner is not None:
        _notes.setdefault(channel_of(queue), _Notes(journal.tree.strands.here()))


def gave(journal: Journal, shared: Shared | None, queue: object, item: object) -> None:
    if (notes := _notes_of(journal, queue := channel_of(queue))) is None:
        return
    note = _Note(is_returned=_caller() in notes.takers)
    if journal.owner is not None and not note.is_returned:
        giver = journal.tree.strands.here()
        author = shared.giver if shared and shared.inbox else giver
        note = _Note(journal, INNERMOST.get(), giver, author)
    notes.add(item, note, size_of(queue))


def took(
    journal: Journal, shared: Shared | None, queue: object, item: object, taker: object
) -> Employer | None:
    """None if the taker goes on working for whom it was."""
    if (notes := _notes_of(journal, queue := channel_of(queue))) is None:
        return None
    note, taker = notes.pop(id(item)), taker or _caller()
    if taker is None:
        return None
    notes.takers.add(taker)
    if note.is_returned:
        return None
    if journal.owner is not None:
        strand = THIS_THREAD.job or journal.tree.strands.of(taker)
        inbox = shared.inbox() if shared and shared.inbox else None
        is_other_queue = inbox is not None and inbox is not queue and note.journal is None
        if notes.maker is strand or is_other_queue or (not inbox and _is_awaited(journal, strand)):
            if note.journal is journal and note.giver is not None:
                note.giver.feeds, note.giver.fed_at = strand, journal.now()
            return None
        strand.serves = True
    if note.journal is None or note.journal.owner is None:
        return Employer()
    note.journal.tree.strands.of(taker).serves = True
    return Employer(note.journal, Shared(ref(queue), item, note.author), note.within)


def _is_awaited(journal: Journal, strand: Strand) -> bool:
    if not (strand.was_awaited or strand.is_job or strand.serves):
        with journal.lock:
            root = journal.tree.root
            work = root.cut.work if root.cut else journal.work_of(root)
            strand.was_awaited = work.includes(strand)
    return strand.was_awaited or strand.is_job


def _notes_of(journal: Journal, queue: object) -> _Notes | None:
    notes = _notes.get(queue)
    return _notes.setdefault(queue, _Notes()) if notes is None and journal.owner else notes


def _caller() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()
