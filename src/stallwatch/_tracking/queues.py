"""Work follows the item: a worker works for the run that put its item on the queue.

Not all who take from a queue are workers. The agent reads its producer's, a client reads its
replies, and a pool lends connections through one. None of those changes the run that it works for.
"""

import asyncio
import itertools
import threading
from collections import deque
from typing import NamedTuple
from weakref import WeakSet, ref

from stallwatch._system.holdings import channel_of, expects_reply, is_called_by_a_pool, size_of
from stallwatch._system.threads import is_thread
from stallwatch._tracking.awaited import work_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.ownership import Hold
from stallwatch._tracking.scope import INNERMOST, Scope
from stallwatch._tracking.strands import THIS_THREAD, Shared, Strand

_NOTES = "_stallwatch_notes"
"""The queue keeps them. A table of ours would keep alive any queue that an item refers to."""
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
    is_returned: bool = False


class _Notes:
    """Those of one queue, which has them only once a run has used it."""

    def __init__(self) -> None:
        self.maker: Strand | None = None
        self.takers: WeakSet[object] = WeakSet()
        self.has_returns = False
        self._lock = threading.RLock()
        # By the id of the item, which is kept so that no other can get that id.
        self._notes: dict[int, deque[tuple[object, _Note]]] = {}
        self._count = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the queue begins with none."""
        return _Notes, ()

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


def made(journal: Journal, queue: object) -> None:
    if notes := _notes_of(journal, channel_of(queue)):
        notes.maker = notes.maker or journal.tree.strands.here()


def gave(journal: Journal, shared: Shared | None, queue: object, item: object) -> None:
    if (notes := _notes_of(journal, queue := channel_of(queue))) is None:
        return
    # A worker that puts an item on its own queue, as for another try, is not giving back a loan.
    giver = journal.tree.strands.here() if journal.owner else None
    if shared and shared.giver and _inbox_of(shared) is queue and giver is shared.taker():
        note = _Note(journal, INNERMOST.get(), shared.giver)
    elif _caller() in notes.takers:
        note, notes.has_returns = _Note(is_returned=True), True
    else:
        note = _Note(journal, INNERMOST.get(), giver) if journal.owner else _Note()
    notes.add(item, note, size_of(queue))


def took(
    journal: Journal, shared: Shared | None, queue: object, item: object, taker: object
) -> Employer | None:
    """None if the taker goes on working for whom it was."""
    if (notes := _notes_of(journal, queue := channel_of(queue))) is None:
        return None
    note, taker, inbox = notes.pop(id(item)), taker or _caller(), _inbox_of(shared)
    if taker is None:
        return None
    is_foreign = note.journal is not journal
    # A pool may have been filled by a run. That shows only once a loan has come back.
    is_untried = is_foreign and journal.owner is not None and taker not in notes.takers
    lends = notes.has_returns and (is_foreign or inbox is queue)
    may_be_loan = (is_untried or lends) and not expects_reply(item)
    notes.takers.add(taker)
    if note.is_returned and inbox is not queue:
        return None
    # A pool's thread that takes an item, as for `to_thread(queue.get)`, does not work on it.
    may_work = not (is_thread(taker) and is_called_by_a_pool())
    if journal.owner is None and not may_work:
        return None
    if journal.owner is not None:
        strand = _strand_of(journal, taker)
        is_reader = not may_work or (
            notes.maker is strand and not (is_foreign and expects_reply(item))
        )
        if inbox is not queue and (is_reader or _stays(journal, strand, note, may_be_loan)):
            _read(journal, strand, queue, note)
            return None
        strand.serves, strand.shared = True, None
    if shared is not None and (before := shared.taker()) and before.ref() is taker:
        before.shared = None
    if note.journal is None or note.journal.owner is None:
        return Employer()
    strand = _strand_of(note.journal, taker)
    giver = None if may_be_loan else note.giver  # With none, what the worker says is not shown.
    strand.serves, strand.shared = True, Shared(ref(queue), item, giver, ref(strand))
    return Employer(note.journal, strand.shared, note.within)


def _stays(journal: Journal, strand: Strand, note: _Note, may_be_loan: bool) -> bool:
    """Whether it is part of a turn. What comes from outside any run is more likely a loan."""
    is_loan = may_be_loan or note.journal is None
    if strand.was_awaited or strand.serves or (strand.shared and strand.shared.inbox):
        return is_loan or strand.was_awaited
    if strand.is_job and note.journal in (None, journal):  # Its starter may be about to wait.
        return True
    with journal.lock:
        root = journal.tree.root
        work = root.cut.work if root.cut else work_of(journal, root)
        hold = work.hold_on(strand, strand.shared)
    return hold is Hold.OWN or (is_loan and hold > Hold.NONE)


def _read(journal: Journal, reader: Strand, queue: object, note: _Note) -> None:
    if note.journal is journal:
        reader.reads = ref(queue)
    if note.giver is not None and note.journal is journal:
        note.giver.feeds, note.giver.fed_at = reader, journal.now()
    elif note.giver is not None and note.journal and (owner := note.journal.owner):
        note.giver.feeds_others = note.giver.ref() not in owner.runners()  # An agent is not shared.


def _inbox_of(shared: Shared | None) -> object:
    return shared.inbox() if shared and shared.inbox else None


def _strand_of(journal: Journal, taker: object) -> Strand:
    job = THIS_THREAD.job if is_thread(taker) else None
    return job or journal.tree.strands.of(taker)


def _notes_of(journal: Journal, queue: object) -> _Notes | None:
    notes: _Notes | None = getattr(queue, _NOTES, None)
    return vars(queue).setdefault(_NOTES, _Notes()) if notes is None and journal.owner else notes


def _caller() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()
