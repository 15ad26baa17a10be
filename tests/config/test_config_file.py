import pytest

from stallwatch._config import origins


@pytest.mark.parametrize(
    ("key", "field"),
    [
        ("gateway_timeout", "idle_timeout"),
        ("gateway_timeout_warning", "idle_warning"),
        ("gateway_notify_interval", "notify_interval"),
        ("max_turns", "max_iterations"),
    ],
)
def test_keys_that_gateways_already_use_work(load, key, field):
    settings = load(f"agent:\n  {key}: 42")
    assert getattr(settings, field) == 42
    assert origins(settings)[field].name == f"agent.{key}"


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    "config",
    [
        "agent:\n  gateway_timeout: 0600",
        "agent:\n  gateway_timeout: '600'  # ten minutes",
        "agent:\n  gateway_timeout: !!int 600",
        "agent:\n  gateway_timeout: >\n    10 min\n",
        "AGENT:\n  Gateway-Timeout: 10M",
        "agent:\n\xa0\xa0gateway_timeout:\xa0600",
        '{"agent": {"gateway_timeout": 600}}',
        "agent:\n  idle_timeout: 600\n  gateway_timeout: 5",
        "agent:\n  idle_timeout:\n  gateway_timeout: 600",
        "key: !vault x\nf: !!python/name:os.getcwd\nagent:\n  a: !env [b]\n  idle_timeout: 600",
        "? [a, b]\n: c\nagent:\n  ? {a: b}\n  : c\n  idle_timeout: 600",
        "a: &t 5\nb: &t 600\nagent: {idle_timeout: *t}",
        "base: &base {idle_timeout: 600}\nagent: *base",
        "base: &base {idle_timeout: 5}\nagent: {idle_timeout: 600, <<: *base}",
        "a: &a {idle_timeout: 600}\nb: &b {idle_timeout: 5}\nagent: {<<: [*a, *b]}",
        "a: &a {agent: {idle_timeout: 600}}\nb: &b {<<: *a}\n<<: *b",
        "%YAML 1.1\n---\nmodel: x\n---\nagent: {idle_timeout: 600}\n---\n",
        "agent: {idle_timeout: 600}\nagent: {model: x}",
        "agent: {idle_timeout: 600, sub: {idle_timeout: 5}}\nother: {agent: {idle_timeout: 5}}",
    ],
)
def test_every_way_to_write_a_setting_gives_its_value_and_logs_nothing(load, logs, config):
    assert load(config).idle_timeout == 600
    assert logs == []


@pytest.mark.parametrize(
    "config",
    [
        *("", "# nothing\n", "---\n", "model: x", "agent:", "agent: ~", "agent: {}"),
        *(f"agent:\n  idle_timeout: {empty}" for empty in ("", "''", "~", "null", "NULL")),
    ],
)
def test_an_empty_file_section_or_value_sets_nothing(load, logs, config):
    assert load(config).model_fields_set == set()
    assert logs == []


@pytest.mark.parametrize("between", ["", "agent:\n", "---\nagent:\n"])
def test_of_two_values_for_a_key_the_later_counts_with_a_warning(load, logs, between):
    assert load(f"agent:\n  max_turns: 1\n{between}  max_turns: 2").max_iterations == 2
    [log] = logs
    assert (log["event"], log["ignored_line"]) == ("stallwatch.config.duplicate", 2)


@pytest.mark.parametrize("value", ["true", "nan", "1:30", "1,800", "${KEY}"])
def test_a_bad_value_is_named_with_its_place_and_the_accepted_forms(refusal, value):
    message = refusal(f"key: SECRET\nagent:\n  gateway_timeout: {value}\n  token: SECRET")
    assert message.startswith(f"config.yaml, line 3: agent.gateway_timeout is '{value}': expected")
    assert "1h30m" in message


def test_a_thousands_separator_between_braces_is_not_read_as_one_second(refusal):
    assert "'1,800'" in refusal("agent: {gateway_timeout: 1,800}")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("- SECRET", "line 1: the file is a list: expected a mapping"),
        ("a: b\nagent: SECRET", "line 2: agent is a single value: expected a mapping"),
        ("agent: [SECRET]", "agent is a list: expected a mapping"),
        ("agent:\n  idle_timeout: [SECRET]", "idle_timeout is a list: expected a number"),
        ("agent:\n  retry_hint:\n    key: SECRET", "retry_hint is a mapping: expected text"),
        ("agent:\n  idle_timeout: !minutes 30", "is a value with a custom tag"),
        ("agent:\n  idle_timeout: '5\n  key: SECRET'", "is text of several lines"),
    ],
)
def test_the_wrong_shape_is_refused_without_showing_what_it_holds(refusal, config, message):
    assert message in refusal(config)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("b: SECRET: SECRET", "mapping values are not allowed"),
        ("b: 'SECRET", "unexpected end of stream"),
        ("b: [SECRET", "expected ',' or ']'"),
        ("b: *SECRET", "no anchor"),
        ("b: !SECRET!x y", "undefined tag handle"),
        ("b: SECRET\x07", "control character"),
        ("\tb: SECRET", "tab"),
        ("```", "Markdown code fence"),
    ],
)
def test_broken_yaml_is_refused_with_the_line_and_none_of_its_text(refusal, broken, cause):
    message = refusal(f"a: 'SECRET'\n{broken}\n")
    assert message.startswith("config.yaml, line 2: not valid YAML")
    assert cause in message


@pytest.mark.usefixtures("either_parser")
def test_an_escape_that_is_no_character_is_refused(refusal):
    assert "not valid YAML" in refusal(r'a: "SECRET\UFFFFFFFF"')


def test_a_quote_left_open_is_traced_to_where_it_starts(refusal):
    assert "starts on line 1" in refusal("a: 'SECRET\nb: c\nd: e\n")


def test_runaway_aliases_are_refused_with_the_line(refusal):
    levels = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(30)]
    assert "line 7: aliases expand" in refusal("\n".join(["a0: &a0 SECRET", *levels]))


def test_an_alias_inside_its_own_anchor_is_refused(refusal):
    assert "line 2: an alias refers to" in refusal("agent: &a\n  <<: *a")


def test_deep_nesting_loads_and_runaway_nesting_is_refused(load, refusal):
    assert load(f"a: {'[' * 100}{']' * 100}\nagent: {{max_turns: 3}}").max_iterations == 3
    assert "line 1: nested more than" in refusal("a: " + "[" * 201)
    assert "line 1: " in refusal("a: " + "[" * 100_000)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("gateway_timout", "gateway_timeout"),
        ("gatewayTimeout", "gateway_timeout"),
        ("gateway_timeout_seconds", "gateway_timeout"),
        ("gateway_timeout_warnng", "gateway_timeout_warning"),
        ("max_truns", "max_turns"),
        ("max_turns:90", "max_turns"),
    ],
)
def test_a_misspelt_key_sets_nothing_and_logs_the_right_spelling(load, logs, key, meant):
    assert load(f"agent:\n  {key}: SECRET").model_fields_set == set()
    assert logs == [
        {
            "event": "stallwatch.config.unknown_key",
            "log_level": "warning",
            "key": f"agent.{key}",
            "did_you_mean": f"agent.{meant}",
            "source": "config.yaml",
            "line": 2,
        }
    ]


def test_a_misspelt_section_logs_the_right_spelling(load, logs):
    load("agnet: {gateway_timeout: 5}")
    assert [(log["key"], log["did_you_mean"]) for log in logs] == [("agnet", "agent")]


@pytest.mark.parametrize(
    "config",
    [
        "agent.idle_timeout: 5",
        "agent:\nidle_timeout: 5",
        "gateway_timeout: 5",
        "idle_timeout: 5",
        "port: 80\nobserve_only: true",
        "stallwatch:\n  idle_timeout: 5",
        "agent:\n  model: m\nstallwatch:\n  idle_timeout: 5",
        "agent:\n  stallwatch:\n    idle_timeout: 5",
        "gateway:\n  agent:\n    idle_timeout: 5",
    ],
)
def test_our_key_outside_the_section_sets_nothing_and_logs_where_it_belongs(load, logs, config):
    assert load(config).model_fields_set == set()
    assert [log["event"] for log in logs] == ["stallwatch.config.misplaced_key"]


def test_a_tools_time_that_has_lost_its_indent_is_named(load, logs):
    load("agent:\n  quiet_tools:\n  build: 1h\n  max_turns: 5\n  tool_timeout: 1m")
    assert [(log["key"], log["belongs"]) for log in logs] == [
        ("agent.build", "indented under agent.quiet_tools:")
    ]


@pytest.mark.parametrize(
    "config",
    [
        "store: postgres\nmax_turns: 5\nserver:\n  idle_timeout: 5",
        "idle_timeout: 5\nagent:\n  max_turns: 5",
        "agent:\n  quiet_tools:\n  model: large",
    ],
)
def test_a_key_like_ours_in_a_place_of_the_gateways_is_not_mentioned(load, logs, config):
    load(config)
    assert logs == []


@pytest.mark.parametrize("name", ["*", "*_search"])
def test_a_pattern_that_yaml_takes_for_an_alias_is_told_to_use_quotes(refusal, name):
    assert "in quotes" in refusal(f"agent:\n  quiet_tools:\n    {name}: 1h")


def test_a_gateways_own_keys_are_ignored_in_silence(load, logs):
    own = """
        api_max_retries clarify_timeout coding_context disabled_toolsets environment_hint
        gateway_auto_continue_freshness local_stream_stale_timeout max_verify_nudges
        reasoning_effort restart_drain_timeout system_prompt
        tool_timeout_seconds tool_timeout request_timeout
        max_tokens max_retries retry_limit config_path
    """
    config = "poll_interval: 1\nagent:\n" + "".join(f"  {key}: 1\n" for key in own.split())
    assert load(config).model_fields_set == set()
    assert logs == []
