from datetime import timedelta

import pytest

from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Limits, LimitValues, Origin, Plan, chosen


def plan(settings, *, handshake=False, **overrides):
    return Plan(settings, {}, chosen(Limits(**overrides)), handshake=handshake)


def test_the_defaults_are_the_documented_ones():
    assert Limits().model_dump() == {
        "idle_timeout": 1800,
        "progress_timeout": 3600,
        "idle_warning": 900,
        "notify_interval": 600,
        "startup_timeout": None,
        "total_timeout": None,
        "queue_timeout": None,
        "first_token_timeout": None,
        "call_idle_timeout": None,
        "tool_idle_timeout": None,
        "hedge_after": 300,
        "interrupt_grace": 5,
        "terminate_grace": 5,
        "kill_wait": 5,
        "poll_interval": None,
        "max_iterations": None,
        "quiet_tools": None,
        "quiet_models": None,
        "repeat_limit": None,
        "repeat_exempt": (),
        "observe_only": False,
    }


def test_the_constructor_is_typed_for_every_field():
    assert set(LimitValues.__annotations__) == set(Limits.model_fields)


def test_with_idle_off_all_that_derives_from_it_is_off():
    limits = Limits(idle_timeout=0)
    assert (limits.progress_timeout, limits.idle_warning) == (None, None)


def test_a_limit_that_was_turned_off_is_not_derived():
    limits = Limits(idle_timeout="10m", progress_timeout="off")
    assert (limits.progress_timeout, limits.idle_warning) == (None, 300)


def test_derived_values_do_not_count_as_chosen():
    assert chosen(Limits(idle_timeout=60, kill_wait=5)) == {"idle_timeout": 60, "kill_wait": 5}


def test_the_stop_budget_is_the_three_waits_and_two_seconds():
    limits = Limits(interrupt_grace=0, terminate_grace=timedelta(seconds=3), kill_wait="1s")
    assert (limits.interrupt_grace, limits.stop_budget) == (0, 6)


def test_limits_cannot_be_changed():
    with pytest.raises(ValueError, match="frozen"):
        Limits().idle_timeout = 1


@pytest.mark.parametrize(
    ("written", "count"),
    [(90, 90), (90.0, 90), (" 090 ", 90), ("90.0", 90), (0, None), ("-1", None), ("Off", None)],
)
def test_a_count_is_a_positive_whole_number_or_off(written, count):
    assert Limits(max_iterations=written).max_iterations == count


@pytest.mark.parametrize("written", [True, 1.5, "1.5", "90s", "1,000", "", float("nan")])
def test_any_other_count_is_refused(written):
    with pytest.raises(ConfigError, match=r"max_iterations.*whole number"):
        Limits(max_iterations=written)


def test_a_bad_value_is_named_with_its_field_and_the_accepted_forms():
    with pytest.raises(ConfigError, match=r"idle_timeout is '1:30': expected .*1h30m"):
        Limits(idle_timeout="1:30")


@pytest.mark.parametrize("value", ["x\n" * 10_000, 10**5000], ids=["text", "number"])
def test_a_huge_bad_value_gives_one_short_line(value):
    with pytest.raises(ConfigError, match=r"\ALimits argument idle_timeout .{,250}\Z"):
        Limits(idle_timeout=value)


def test_an_unknown_field_is_refused():
    with pytest.raises(ConfigError, match=r"no field 'idle'.*idle_timeout"):
        Limits(idle=5)


def test_a_run_inherits_what_it_leaves_out_and_derives_after_merging():
    limits = plan(Limits(idle_timeout=100, idle_warning=7), idle_timeout=20).limits
    assert (limits.idle_timeout, limits.idle_warning, limits.progress_timeout) == (20, 7, 40)


def test_a_run_can_turn_off_an_inherited_limit():
    assert plan(Limits(total_timeout=100), total_timeout=None).limits.total_timeout is None


def test_a_handshake_brings_a_startup_limit_unless_one_was_chosen():
    assert plan(Limits(), handshake=True).limits.startup_timeout == 60
    assert plan(Limits(startup_timeout=0), handshake=True).limits.startup_timeout is None


def test_an_override_replaces_the_origin_of_its_field_only():
    origins = {field: Origin("environment", "X") for field in ("idle_timeout", "kill_wait")}
    assert Plan(Limits(), origins, {"idle_timeout": 5}, handshake=False).origins == {
        "idle_timeout": Origin("argument", "idle_timeout"),
        "kill_wait": Origin("environment", "X"),
    }
