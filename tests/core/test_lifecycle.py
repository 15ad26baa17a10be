import pytest

from stallwatch import Reason, State
from stallwatch._core.lifecycle import Step, transition

EVENTS = [*Step, *Reason]
FINAL = [State.COMPLETED, State.FAILED, State.TIMED_OUT, State.CANCELLED, State.REJECTED]


def ways_out(state):
    """The events that apply in a state, by where they lead."""
    ways = {}
    for event in EVENTS:
        if (result := transition(state, event)) is not None:
            ways.setdefault(result.value, set()).add(event.value)
    return ways


@pytest.mark.parametrize("state", FINAL)
def test_nothing_changes_a_final_state(state):
    assert ways_out(state) == {}


def test_a_queued_run_can_be_launched_turned_away_or_cancelled_but_not_judged():
    assert ways_out(State.QUEUED) == {
        "starting": {"launch"},
        "timed_out": {"queue"},
        "rejected": {"busy", "overloaded", "evicted", "closed"},
        "cancelled": {"requested", "superseded", "parent", "shutdown"},
    }


def test_a_running_run_can_end_in_any_way_but_rejection():
    assert ways_out(State.RUNNING) == {
        "completed": {"complete"},
        "failed": {"error", "exited"},
        "timed_out": {"idle", "progress", "total", "wait", "stalled", "repetition"},
        "cancelled": {"requested", "superseded", "parent", "shutdown", "evicted"},
    }


def test_a_starting_run_can_also_become_ready_or_miss_its_startup_limit():
    ways = ways_out(State.RUNNING)
    ways["running"] = {"ready"}
    ways["timed_out"].add("startup")
    assert ways_out(State.STARTING) == ways
