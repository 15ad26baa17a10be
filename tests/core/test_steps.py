"""The pure rules for a step that stalls."""

from math import inf

import pytest

from stallwatch import Reason
from stallwatch._core.activity import StepLimit, StepReading
from stallwatch._core.pauses import Pauses
from stallwatch._core.steps import Cut, after_steps, cut_behind, next_look, stalled, step_deadline

STEP = StepReading(since=100, limit=StepLimit(60), shortest=10)


@pytest.mark.parametrize(
    ("step", "at"),
    [(STEP, 160), (STEP._replace(is_paused=True), inf), (STEP._replace(limit=None), inf)],
)
def test_only_a_running_limit_has_a_deadline(step, at):
    assert step_deadline(step, Pauses()) == at


def test_a_pause_of_the_gateway_is_credited():
    pauses = Pauses()
    pauses.add(110, 130)
    assert step_deadline(STEP, pauses) == 180


def test_the_next_look_allows_for_the_shorter_phase():
    assert next_look(STEP, Pauses(), now=105) == 115


@pytest.mark.parametrize(("due", "at"), [(99, 99), (120, 160), (200, 200)])
def test_a_verdict_waits_only_for_a_limit_that_was_running(due, at):
    assert after_steps(due, (STEP,), Pauses()) == at


def test_a_cut_is_found_through_groups_contexts_and_cycles():
    cut, first, second = Cut(Reason.STALLED, 1, None), KeyError(), KeyError()
    first.__cause__, second.__cause__ = second, first
    second.__context__ = stalled(cut, "")
    assert cut_behind(ExceptionGroup("", [OSError(), first])) is cut
