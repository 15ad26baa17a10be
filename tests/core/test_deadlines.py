from math import inf

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from stallwatch import Limits
from stallwatch._core.activity import Quiet, Reading, StepLimit, StepReading, Wait
from stallwatch._core.deadlines import NoticesSent, assess, next_deadline
from stallwatch._core.pauses import Pauses

LIMITS = {"idle_timeout": 100, "notify_interval": 0}
SILENT = Reading(started=0, alive_at=0, progress_at=0)
NOTHING_SENT = NoticesSent()


def look(now, reading=SILENT, sent=NOTHING_SENT, **limits):
    return assess(Limits(**LIMITS | limits), reading, Pauses(), sent, now)


@pytest.mark.parametrize(
    ("facts", "limits", "deadline"),
    [
        ({"alive_at": 30}, {}, (130, "idle", 100, "idle_timeout")),
        ({"alive_at": 150, "progress_at": 10}, {}, (210, "progress", 200, "progress_timeout")),
        ({"ready": False}, {"startup_timeout": 100}, (100, "startup", 100, "startup_timeout")),
        ({}, {"startup_timeout": 5}, (100, "idle", 100, "idle_timeout")),
        ({"waited": 7}, {"total_timeout": 50}, (57, "total", 50, "total_timeout")),
        ({"has_children": True}, {"total_timeout": 500}, (500, "total", 500, "total_timeout")),
        ({"alive_at": 90, "quiet": (Quiet(90, 400),)}, {}, (490, "idle", 400, "idle_timeout")),
        ({"quiet": (Quiet(0, 5),)}, {}, (100, "idle", 100, "idle_timeout")),
        ({"waits": (Wait(5, 900, ""),)}, {"total_timeout": 50}, (905, "wait", 900, None)),
        ({"waits": (Wait(5, None, ""),)}, {}, (7205, "wait", 7200, "idle_timeout")),
    ],
)
def test_a_deadline_names_its_reason_its_limit_and_its_setting(facts, limits, deadline):
    found = next_deadline(Limits(**LIMITS | limits), SILENT._replace(**facts), Pauses())
    assert found[:4] == deadline


@pytest.mark.parametrize("facts", [{}, {"waits": (Wait(5, None, ""),)}])
def test_with_the_idle_limit_off_nothing_is_ever_due(facts):
    assert look(1e9, SILENT._replace(**facts), idle_timeout=0).again_at == inf


def test_the_verdict_comes_at_the_deadline_and_not_before():
    assert not look(99.999).verdicts
    assert look(100).verdicts[0].reason == "idle"


def test_a_pause_of_the_gateway_is_added_to_a_silence():
    (pauses := Pauses()).add(10, 40)
    assert next_deadline(Limits(**LIMITS), SILENT, pauses).at == 130


STEP = StepReading(since=10, limit=StepLimit(60), shortest=5, scope="the step")


def with_step(**changes):
    return SILENT._replace(steps=(STEP._replace(**changes),), run_id="the run")


def test_a_steps_verdict_names_its_run_and_its_scope():
    (verdict,) = look(70, with_step()).verdicts
    assert (verdict.reason, verdict.run_id, verdict.scope) == ("stalled", "the run", "the step")


@pytest.mark.parametrize("changes", [{"is_paused": True}, {"limit": None}, {"since": 11}])
def test_only_a_step_whose_limit_has_run_out_is_cut(changes):
    assert not look(70, with_step(**changes)).verdicts


def test_a_pause_of_the_gateway_is_credited_to_a_step():
    (pauses := Pauses()).add(20, 40)
    assert not assess(Limits(**LIMITS), with_step(), pauses, None, 89).verdicts


def test_the_next_look_allows_for_a_steps_shorter_phase():
    assert look(20, with_step()).again_at == 25


@pytest.mark.parametrize(("since", "at"), [(10, 100), (90, 150), (101, 100)])
def test_a_verdict_waits_only_for_a_step_limit_that_was_running(since, at):
    assert next_deadline(Limits(**LIMITS), with_step(since=since), Pauses()).at == at


def test_each_silence_gets_one_warning():
    assert look(0).again_at == 50
    first = look(50)
    assert first.warn
    assert not look(99, sent=first.sent).warn
    assert look(110, SILENT._replace(alive_at=60), first.sent).warn


def test_notices_that_were_missed_are_skipped():
    late = look(35, notify_interval=10)
    assert late.notice
    assert late.again_at == 40
    assert not look(39, sent=late.sent, notify_interval=10).notice


@seed(2026)
@given(st.floats(0, 300), st.floats(0, 300), st.floats(0, 1))
def test_sleeping_until_the_next_look_misses_no_verdict(alive_at, now, share):
    reading = SILENT._replace(alive_at=min(alive_at, now))
    first = look(now, reading, total_timeout=250)
    before_waking = now + (first.again_at - now) * share * 0.999
    if not first.verdicts and before_waking < first.again_at:
        assert not look(before_waking, reading, total_timeout=250).verdicts
