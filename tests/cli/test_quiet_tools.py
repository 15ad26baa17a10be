from tests.cli.support import agent


def test_a_protocols_tool_gets_its_time_and_continue_keeps_it(cli):
    flags = ["--quiet-tools", "bash=2.5,task=unlimited", "--idle-timeout", "2.4"]
    first = cli("run", "--session", "s", "--prompt", "p", *flags, *agent("pi", "hang"))
    assert "2.5 s with no activity (--quiet-tools)" in first.err
    assert "continue --quiet-tools bash=5s,task=unlimited s" in first.err
    assert "--quiet-tools bash=5s,task=unlimited" in cli("continue", "s").err


def test_config_shows_it_as_the_flag_takes_it(cli, monkeypatch):
    monkeypatch.setenv("STALLWATCH_QUIET_TOOLS", "build=5400,task=never")
    assert " build=1h30min,task=unlimited\n" in cli("config").out
