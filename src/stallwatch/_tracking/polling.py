"""A loop that polls a process is waiting for it, although no hook sees a wait.

A client polls a server that it keeps, too. So this counts only a function that has itself started
the process, and is asleep between its polls.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from itertools import filterfalse
from types import FrameType

from stallwatch._system.holdings import fails_safe, in_hand, is_waiting_code
from stallwatch._tracking.owner import Owner
from stallwatch._tracking.ownership import Work
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.strands import Strands

_STARTS = frozenset({"Popen", "create_subprocess_exec", "create_subprocess_shell", "open_process"})
_POLLS = frozenset({"poll", "returncode"})


def stops_of_polled(owner: Owner, strands: Strands, work: Work) -> Iterator[Callback]:
    """For the processes that this work is polling, as it is about to be cut."""
    if not strands.processes:
        return
    polled = {id(each) for strand in work.own() for each in _in_hand_of_poller(strand.frames())}
    for reference in strands.processes.keyrefs():
        if id(process := reference()) in polled and process is not None:
            _, within = strands.processes[process]
            yield Callback(partial(_wait_for_an_instant, owner, process, within), is_quick=True)


@fails_safe
def _in_hand_of_poller(frames: Sequence[FrameType]) -> list[object]:
    *_, poller = None, *filterfalse(_does_the_waiting, frames)
    if poller is None or _STARTS.isdisjoint(names := poller.f_code.co_names):
        return []
    inner = [frame.f_code.co_name for frame in frames[frames.index(poller) + 1 :]]
    if inner or poller.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        is_asleep = any("sleep" in name or name == "poll" for name in inner)
    else:  # `time.sleep` has no frame.
        is_asleep = "sleep" in names
    return in_hand([poller]) if is_asleep and not _POLLS.isdisjoint(names) else []


def _does_the_waiting(frame: FrameType) -> bool:
    return is_waiting_code(frame) or frame.f_globals.get("__name__") == "subprocess"


def _wait_for_an_instant(owner: Owner, process: object, within: Scope | None) -> None:
    """As with any wait, that stops the process if it was started inside what has been cut."""
    undo = owner.adopt(process, Scope(Kind.PROCESS), within)
    undo()
