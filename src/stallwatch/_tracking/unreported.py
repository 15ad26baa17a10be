"""Work that nobody reports: a process that writes, an upload, an import, a row of quick tools.

It moves the deadlines as progress does. But it is not a model's first token, and it does not say
that the agent is ready.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from stallwatch._formats.new_content import NewContent
from stallwatch._system.process_table import is_running, was_reaped
from stallwatch._system.written_files import WrittenFiles
from stallwatch._tracking.awaited import is_waiting_for
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import INNERMOST, Scope
from stallwatch._tracking.sources import Probe
from stallwatch._tracking.strands import Strand

OUTPUT = "writing output"


@dataclass(slots=True, eq=False, repr=False)
class _Program:
    """A process is the turn's work from its start to the next model call, and while it is awaited.

    So a server that was left in the background cannot keep a hung agent alive with its log.
    """

    api_calls: int
    within: Scope | None
    holds: tuple[Scope, ...] = ()
    refused_until: float = -inf
    files: WrittenFiles = field(default_factory=WrittenFiles)
    contents: dict[str, NewContent] = field(default_factory=dict)


class _Programs:
    """Those of one run. They share what is recent, so a command that is run again says no more."""

    def __init__(self) -> None:
        self.each: WeakKeyDictionary[Any, _Program] = WeakKeyDictionary()
        self._content, self._lock = NewContent(), threading.Lock()
        self._last_writer: Callable[[], object] = lambda: None

    def is_new(self, process: object, output: bytes) -> bool:
        with self._lock:
            last, self._last_writer = self._last_writer(), ref(process)
            if last is not process and (last is None or was_reaped(last)):
                output = b"\n" + output  # Its last line may have had no end, and this is another.
            return self._content.skim(output)

    def any_is_running(self) -> bool:
        return any(map(is_running, list(self.each)))


_programs: WeakKeyDictionary[Journal, _Programs] = WeakKeyDictionary()


def started(journal: Journal, process: object) -> None:
    _program(journal, process).api_calls = journal.api_calls


def held(journal: Journal, process: object, scope: Scope) -> None:
    with journal.lock:
        program = _program(journal, process)
        program.holds = (*(each for each in program.holds if each.is_open), scope)


def wrote(journal: Journal, process: object, output: bytes) -> None:
    program = _program(journal, process)
    if _is_present_work(journal, program, journal.tree.strands.here()):
        if _programs[journal].is_new(process, output):
            journal.overhear(program.within, journal.now(), OUTPUT)
        else:
            journal.report(OUTPUT, None, is_progress=False)


def _program(journal: Journal, process: object) -> _Program:
    with journal.lock:
        if (programs := _programs.get(journal)) is None:
            programs = _programs[journal] = _Programs()
            search = partial(_search_files, journal)
            journal.add_probes((Probe(search, OUTPUT, programs.any_is_running),))
        known = programs.each
        return known.get(process) or known.setdefault(process, _Program(-1, INNERMOST.get()))


def _is_present_work(journal: Journal, program: _Program, reader: Strand | None = None) -> bool:
    if program.api_calls != journal.api_calls and journal.now() >= program.refused_until:
        holders = [(each.strand, each.parent) for each in program.holds if each.is_open]
        for waiter, within in ((reader, INNERMOST.get()), *holders):
            if waiter is not None and is_waiting_for(journal, waiter):
                program.api_calls, program.within = journal.api_calls, within
                return True
        # Asking is too costly to do for each line.
        program.refused_until = journal.now() + min(journal.limits.shortest_silence / 100, 1)
    return program.api_calls == journal.api_calls


def _search_files(journal: Journal) -> Iterator[float]:
    for process, program in list(_programs[journal].each.items()):
        if is_running(process) and _is_present_work(journal, program):
            if program.files.is_more_held_back(process):
                journal.overhear(program.within, journal.now(), OUTPUT)
            for name, tail, age in program.files.grown(process):
                if program.contents.setdefault(name, NewContent()).skim(tail):
                    journal.overhear(program.within, journal.now() - age, OUTPUT)
                yield -inf


def watch_upload(journal: Journal, scope: Scope, idle_for: Callable[[], float | None]) -> None:
    def look(now: float) -> float:
        with suppress(Exception):
            if (seconds := idle_for()) is not None:
                journal.overhear(scope, now - seconds)
        return inf

    journal.add_errand(scope, look)


def watch_tools(journal: Journal) -> None:
    """A tool that has no span is seen to begin by a new call of a function with its name."""
    period = journal.limits.idle_timeout / 4
    first_look = journal.now() + period
    seen: list[list[FrameType]] = []

    def look(now: float) -> float | None:
        tools, strands = journal.unseen_tools, journal.tree.strands
        if not tools or journal.owner is None or now < first_look:
            return first_look if tools else None
        alive = {*map(strands.of, journal.owner.runners()), *strands.alive()}
        calls = [f for strand in alive for f in strand.frames() if f.f_code.co_name in tools]
        if seen and any(call not in seen[0] for call in calls):
            journal.overhear(None, now)
        seen[:] = [calls]
        return now + period

    journal.add_errand(journal.tree.root, look, by=first_look)
