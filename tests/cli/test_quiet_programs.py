"""--terminal and --watch-path."""

from tests.cli.support import sh


def test_continue_keeps_the_terminal(cli):
    cli("run", "--session", "a", "--terminal", *sh("test -t 2 && echo yes >&2"))
    assert cli("continue", "a") == (0, "yes\n", "")


def test_continue_keeps_the_watched_paths_and_their_directory(cli, monkeypatch):
    script = "test -e out || { mkdir out; exit; }; for n in $(seq 20); do sleep .1; : >out/$n; done"
    cli("run", "--session", "a", "--idle-timeout", "1s", "--watch-path", "out", *sh(script))
    monkeypatch.chdir("/")
    assert cli("continue", "a").status == 0


def test_a_terminal_for_another_protocol_is_refused(cli):
    assert "only for the plain" in cli.refusal(125, "run", "--terminal", "--protocol", "pi", "pi")


def test_a_program_that_wrote_nothing_gets_a_hint(cli):
    assert "try --terminal" in cli("run", "--idle-timeout", "0.2s", "sleep", "60").err
