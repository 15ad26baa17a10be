from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch._core.durations import (
    format_duration,
    format_seconds,
    parse_duration,
    seconds_argument,
)

FOR_EVER = ["unlimited", "never", "inf", ".inf", " Infinite ", "infinity", "∞"]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        (0.25, 0.25),
        (timedelta(minutes=2), 120),
        ("0600", 600),
        (" +1.5e3 ", 1500),
        (".5", 0.5),
        ("250ms", 0.25),
        ("90s", 90),
        ("30m", 1800),
        ("30 MIN", 1800),
        ("30\xa0min", 1800),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
        ("1 day 2 h 3 min 4 s", 93784),
    ],
)
def test_a_duration_reads_as_float_seconds(written, seconds):
    parsed = parse_duration(written)
    assert parsed == seconds
    assert type(parsed) is float


@pytest.mark.parametrize(
    "written",
    [0, -1, -0.5, None, False, timedelta(0), "0", "0s", "-5m", "off", "False", "UNLIMITED"],
)
def test_zero_negatives_and_the_off_words_mean_off(written):
    assert parse_duration(written) is None


@pytest.mark.parametrize(
    "written",
    [
        *("", "true", "nan", "-inf", "1:30", "1,800", "1_800", "1 800", "0x10", "1e308", "٣٠"),
        *("m", "5 parsecs", "1h30", "1m30m", "30m1h", "1h-30m", "--5"),
        *(True, float("nan"), float("inf"), b"30", [30]),
        pytest.param(10**400, id="too large for a float"),
    ],
)
def test_anything_else_is_refused_with_the_accepted_forms(written):
    with pytest.raises(ValueError, match=r"number of seconds.*1h30m.*unlimited"):
        parse_duration(written)


@pytest.mark.parametrize("word", [*FOR_EVER, "none", "No"])
def test_the_words_for_no_limit_mean_off(word):
    assert parse_duration(word) is None


@pytest.mark.parametrize("word", FOR_EVER)
def test_where_zero_is_no_time_the_words_for_ever_are_infinite(word):
    assert seconds_argument("drain", word) == float("inf")


@pytest.mark.parametrize("word", ["none", "off", "0"])
def test_where_zero_is_no_time_the_other_words_are_nothing(word):
    assert seconds_argument("drain", word) is None


def test_a_unit_applies_to_bare_numbers_only():
    assert parse_duration("1.5", unit=3600) == parse_duration(1.5, unit=3600) == 5400
    assert parse_duration("90s", unit=3600) == 90


def test_a_refusal_names_the_unit_of_a_bare_number():
    with pytest.raises(ValueError, match="a number of minutes"):
        parse_duration("soon", unit=60)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.5, "0.5 s"),
        (45, "45 s"),
        (59.7, "1 min"),
        (90, "1 min 30 s"),
        (1800, "30 min"),
        (5405, "1 h 30 min"),
        (172800, "48 h"),
    ],
)
def test_a_duration_is_written_in_human_units(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0 s"), (0.254, "0.25 s"), (9.99, "10 s"), (1800.2, "1800 s")]
)
def test_seconds_are_written_with_only_the_digits_that_matter(seconds, text):
    assert format_seconds(seconds) == text


@given(st.integers(1, 3599) | st.integers(60, 10**6).map(lambda minutes: minutes * 60))
def test_a_limit_copied_from_a_message_reads_back_the_same(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
