import copy
import pickle
from datetime import timedelta
from pathlib import Path

import pytest

from stallwatch._cli.arguments import flag, parse
from stallwatch._cli.commands import COMMANDS
from stallwatch._config import Settings, origins
from stallwatch._config.settings import SettingValues
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Limits, Origin


def test_with_no_source_the_defaults_apply_and_nothing_counts_as_set():
    settings = Settings()
    assert settings.model_dump().items() >= Limits().model_dump().items()
    assert settings.max_concurrent is None
    assert (settings.max_queued, settings.max_abandoned) == (10_000, 256)
    assert "/reset" in settings.retry_hint
    assert settings.config_hint is True
    assert settings.model_fields_set == set()


def test_the_constructor_is_typed_for_every_field():
    assert set(SettingValues.__annotations__) == set(Settings.model_fields)


def test_sources_rank_as_arguments_environment_dotenv_file(load, monkeypatch):
    fields = ["idle_timeout", "total_timeout", "queue_timeout", "kill_wait"]
    for field in fields[:2]:
        monkeypatch.setenv(f"STALLWATCH_{field.upper()}", "2")
    settings = load(
        "agent:\n" + "".join(f"  {field}: 4\n" for field in fields),
        "".join(f"STALLWATCH_{field.upper()}=3\n" for field in fields[:3]),
        idle_timeout=timedelta(seconds=1),
    )
    assert [getattr(settings, field) for field in fields] == [1, 2, 3, 4]
    assert [origins(settings)[field] for field in fields] == [
        Origin("argument", "idle_timeout"),
        Origin("environment", "STALLWATCH_TOTAL_TIMEOUT"),
        Origin("dotenv", "STALLWATCH_QUEUE_TIMEOUT", ".env"),
        Origin("file", "agent.kill_wait", "config.yaml"),
    ]


def test_an_alias_in_a_stronger_source_beats_our_name_in_a_weaker_one(load):
    assert load("agent: {idle_timeout: 1}", "HERMES_AGENT_TIMEOUT=2").idle_timeout == 2


def test_off_in_a_stronger_source_beats_a_limit_in_a_weaker_one(load):
    assert load("agent: {idle_timeout: 1}", idle_timeout=None).idle_timeout is None
    assert load("agent: {idle_timeout: 1}", "HERMES_AGENT_TIMEOUT=0").idle_timeout is None


def test_a_bad_value_is_refused_even_while_it_is_overridden(refusal):
    assert "'soon'" in refusal("agent: {idle_timeout: soon}", idle_timeout=5)


def test_what_a_source_set_counts_as_set_even_if_it_equals_the_default(load):
    settings = load("agent: {gateway_timeout: 1800, max_queued: , total_timeout: 0}", kill_wait=5)
    assert settings.model_fields_set == {"idle_timeout", "total_timeout", "kill_wait"}


def test_defaults_derive_from_the_idle_limit_that_won(load):
    settings = load("agent: {idle_timeout: 1h}", idle_timeout=60)
    assert (settings.progress_timeout, settings.idle_warning) == (120, 30)


def test_the_constructor_reads_no_file_even_after_a_load(load, refusal):
    load("agent: {idle_timeout: 1}", "STALLWATCH_KILL_WAIT=1")
    refusal("agent: {idle_timeout: soon}")
    assert Settings().model_fields_set == set()


def test_a_default_has_the_place_where_an_operator_would_set_it(load):
    fields = Settings.model_fields
    assert origins(Settings()) == {field: Origin("default", field) for field in fields}
    assert origins(load()) == {
        field: Origin("default", f"agent.{field}", "config.yaml") for field in fields
    }


def test_an_origin_has_the_name_as_it_was_written(load):
    assert origins(load("Agent: {Max-Turns: 5}"))["max_iterations"].name == "Agent.Max-Turns"


def test_equal_values_make_equal_settings_wherever_they_were_read(load):
    assert {load("agent: {gateway_timeout: 1m}")} == {Settings(idle_timeout=60)}
    assert load("agent: {gateway_timeout: 2m}") != Settings(idle_timeout=60)


def test_copies_keep_values_and_origins(load):
    settings = load("agent: {gateway_timeout: 1m}")
    for clone in (copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))):
        assert (clone, origins(clone)) == (settings, origins(settings))


def test_a_value_replaced_in_a_copy_no_longer_points_at_the_file(load):
    changed = load("agent: {gateway_timeout: 1m}").model_copy(update={"idle_timeout": 5.0})
    assert origins(changed)["idle_timeout"] == Origin("argument", "idle_timeout")


@pytest.mark.parametrize("word", ["none", "Never", "inf", "infinite", "infinity", "∞"])
def test_the_words_for_off_work_for_counts_and_durations_in_every_source(load, word):
    settings = load(
        f"agent: {{max_turns: {word}, gateway_timeout: {word}}}",
        f"STALLWATCH_MAX_QUEUED={word}\nAGENT_CHECK_INTERVAL_MINUTES={word}",
        notify_interval=word,
    )
    assert len(settings.model_fields_set) == 5
    assert set(settings.model_dump(exclude_unset=True).values()) == {None}


def test_zero_as_an_argument_turns_the_store_off():
    assert Settings(store=0).store is None


class WithCollections(Settings):
    tools: dict[str, float] | str = ""
    exempt: tuple[str, ...] = ()


def test_a_field_may_take_a_mapping_or_a_list_of_scalars():
    Path("config.yaml").write_text("agent:\n  tools: {Web-Search: 060}\n  exempt: [poll]")
    settings = WithCollections.load("config.yaml")
    assert settings.tools == {"Web-Search": 60}
    assert settings.exempt == ("poll",)


@pytest.mark.parametrize("stronger", [{"b": 2}, "b=2"])
def test_a_stronger_source_replaces_a_mapping_whole(stronger):
    Path("config.yaml").write_text("agent:\n  tools: {a: 1}")
    assert WithCollections.load("config.yaml", tools=stronger).tools == stronger


def test_settings_cannot_be_changed():
    with pytest.raises(ValueError, match="frozen"):
        Settings().max_queued = 1


def test_a_new_field_is_read_from_every_source_with_no_further_code(monkeypatch):
    class More(Settings):
        one: int = 0
        two: int = 0

    monkeypatch.setenv("STALLWATCH_ONE", "1")
    Path("config.yaml").write_text("agent: {two: 2}")
    settings = More.load("config.yaml")
    assert (settings.one, settings.two) == (1, 2)


@pytest.mark.parametrize(
    ("field", "written", "value"),
    [
        ("max_concurrent", "8", 8),
        ("max_queued", "0", None),
        ("max_abandoned", "off", None),
        ("config_hint", "No", False),
        ("config_hint", "TRUE", True),
        ("retry_hint", "Try /New", "Try /New"),
        ("retry_hint", "off", ""),
        *(("store", word, None) for word in ("no", "0", "off", "None", "false")),
        ("store", "./no", "./no"),
    ],
)
def test_the_supervisors_own_fields_read_from_text(load, field, written, value):
    assert getattr(load(f"agent: {{{field}: {written}}}"), field) == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"idle_timeout": True}, r"Settings argument idle_timeout is True: expected .*30m"),
        ({"max_queued": 1.5}, r"max_queued is 1.5: expected a whole number"),
        ({"config_hint": "maybe"}, r"config_hint is 'maybe': expected true"),
        ({"retry_hint": 5}, r"retry_hint is 5: expected text"),
        ({"idle_timout": 5}, r"no field 'idle_timout'; did you mean idle_timeout\?"),
        ({"_env_file": ".env"}, r"no field '_env_file'; it has .*retry_hint"),
    ],
)
def test_a_bad_argument_is_a_config_error(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Settings(**arguments)


@pytest.mark.parametrize("field", ["idle_timeout", "max_iterations"])
@pytest.mark.parametrize("word", ["none", "∞"])
def test_the_words_for_off_work_as_flags(field, word):
    assert getattr(parse(COMMANDS, ["continue", "s", flag(field), word]), field) is None


@pytest.mark.parametrize("word", ["true", "Yes", "on", "1"])
def test_a_word_for_on_is_not_taken_for_the_name_of_a_store(refusal, word):
    assert "expected the path of a SQLite file" in refusal(f"agent: {{store: {word}}}")


def test_an_infinite_count_is_off():
    assert Settings(max_iterations=float("inf")).max_iterations is None
