from math import inf

import pytest

from stallwatch import Limits
from stallwatch._core.suggestion import Gaps, count_stopped, histogram, suggest


def runs(*silences):
    return [Gaps(seconds, seconds) for seconds in silences]


def changes(runs, **present):
    return suggest(runs, Limits(**present)).changes


def test_it_takes_twenty_runs():
    assert suggest(runs(10) * 19, Limits()) is None
    assert changes(runs(10) * 20) == {"idle_timeout": 30}


@pytest.mark.parametrize(("count", "percentile"), [(20, 20), (99, 99), (100, 99), (1000, 990)])
def test_the_idle_limit_is_three_times_the_99th_percentile(count, percentile):
    assert changes(runs(*range(count, 0, -1))) == {"idle_timeout": 3 * percentile}


@pytest.mark.parametrize(("without_progress", "limit"), [(19, 30), (100, 150)])
def test_the_time_without_progress_counts_where_it_asks_for_more(without_progress, limit):
    assert changes([Gaps(10, without_progress)] * 20) == {"idle_timeout": limit}


@pytest.mark.parametrize(("silence", "limit"), [(0, 1), (1e-5, 1), (10.1, 31), (10 + 1e-9, 30)])
def test_a_limit_is_rounded_up_to_a_second_and_is_never_off(silence, limit):
    assert suggest(runs(silence) * 20, Limits()).limits.idle_timeout == limit


@pytest.mark.parametrize(("present", "limit"), [(100, 300), (299, 300), (900, 900), ("off", None)])
def test_a_progress_limit_that_was_set_changes_only_if_it_lacks_the_margin(present, limit):
    suggestion = suggest([Gaps(10, 100)] * 20, Limits(progress_timeout=present))
    assert suggestion.limits.progress_timeout == limit


@pytest.mark.parametrize(("present", "warning"), [(29, 29), (30, 15), ("off", None)])
def test_a_warning_that_was_set_changes_only_if_it_would_never_come(present, warning):
    assert suggest(runs(10) * 20, Limits(idle_warning=present)).limits.idle_warning == warning


@pytest.mark.parametrize(
    ("limits", "stopped"),
    [
        (Limits(idle_timeout=10), 2),
        (Limits(idle_timeout=10, progress_timeout="off"), 1),
        (Limits(idle_timeout="off", progress_timeout=15), 2),
        (Limits(idle_timeout="off"), 0),
    ],
)
def test_a_run_is_stopped_once_it_reaches_either_limit(limits, stopped):
    assert count_stopped([Gaps(9, 19), Gaps(10, 10), Gaps(1, 20)], limits) == stopped


def test_the_histogram_spans_the_silences_that_there_are():
    assert histogram(runs(2, 4.9, 10)) == [(2, 5, 2), (5, 10, 0), (10, 30, 1)]
    assert histogram(runs(0)) == [(0, 1, 1)]
    assert histogram(runs(1e6)) == [(7200, inf, 1)]


@pytest.mark.parametrize(
    ("present", "progress"),
    [
        ({"first_token_timeout": 180}, 360),
        ({"tool_idle_timeout": 100, "progress_timeout": 150}, 200),
        ({"call_idle_timeout": 30}, None),
        ({"first_token_timeout": 180, "progress_timeout": 0}, None),
    ],
)
def test_the_progress_limit_leaves_room_for_a_retry_after_a_cut(present, progress):
    assert changes(runs(10) * 20, **present).get("progress_timeout") == progress
