import pytest

from stallwatch._core.pauses import Pauses, PausesOfOthers


@pytest.mark.parametrize(
    ("gaps", "since", "credit"),
    [
        ([], 0, 0),
        ([(1, 2)], 5, 0),
        ([(1, 1001)], 0, 1000),
        ([(1, 9)], 6, 3),
        ([(1, 5), (6, 10)], 0, 8),
        ([(1, 10), (11, 511), (512, 600)], 0, 509),
        ([(0, 10), (11, 20)], 0, 10),
        ([(1, 500), (501, 503)], 500.5, 2),
    ],
)
def test_gaps_count_whole_until_a_silence_has_had_one_limit(gaps, since, credit):
    pauses = Pauses()
    for gap in gaps:
        pauses.add(*gap)
    assert pauses.credit(since, limit=10) == credit


@pytest.mark.parametrize(("limit", "period", "turns"), [(3, 0.3, 5), (60, 0.5, 10), (1, 0.5, 1)])
def test_a_silence_lasts_for_a_few_turns_of_a_very_slow_loop_and_no_more(limit, period, turns):
    pauses = Pauses()
    pauses.period = period
    is_over = []
    for turn in range(1, 13):
        pauses.seen_at = now = turn * 100
        pauses.beat(now)
        is_over.append(limit + pauses.credit(0, limit) <= now)
    assert is_over == [turn >= turns for turn in range(1, 13)]


def test_only_recent_gaps_are_kept():
    pauses = Pauses()
    for second in range(50_000):
        pauses.add(second, second + 0.5)
    assert pauses.credit(49_990, limit=100) == 5
    assert pauses.credit(0, limit=10**6) <= 10_000


@pytest.mark.parametrize(("since", "credit"), [(0, 14), (12, 12), (17, 10), (25, 10), (45, 5)])
def test_a_run_is_credited_with_every_pause_but_those_that_it_caused(since, credit):
    shared = Pauses()
    shared.add(10, 20)
    pauses = PausesOfOthers(shared, [], ongoing=(40, 50))
    pauses.exclude(14, 17)
    assert pauses.exclude(17, 20) == 14
    assert pauses.credit(since, 100) == credit
