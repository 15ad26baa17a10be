import os
from pathlib import Path

import pytest

from stallwatch._config import Settings, files
from stallwatch._core.errors import ConfigError

CONFIG = "agent:\n  # café\n  gateway_timeout: 600\n  retry_hint: Réessayez…\n"
DOTENV = "HERMES_MAX_ITERATIONS=90\n# café\nSTALLWATCH_KILL_WAIT=1\n"

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


@pytest.mark.parametrize(
    "save",
    [
        *(
            pytest.param(lambda text, e=encoding, m=mark: (m + text).encode(e), id=encoding + name)
            for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
            for name, mark in (("", ""), (" with a BOM", "\ufeff"))
        ),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="CR"),
        pytest.param(lambda text: text + "\x1a", id="Ctrl-Z"),
        pytest.param(lambda text: "# one\n\ufeff" + text, id="concatenated"),
        pytest.param(lambda text: "# café…\n".encode("cp1252") + text.encode(), id="cp1252"),
        pytest.param(lambda text: "# について\n".encode("cp932") + text.encode(), id="cp932"),
        pytest.param(lambda text: "# 、設定\n".encode("cp932") + text.encode(), id="mixed"),
    ],
)
def test_files_read_the_same_however_they_were_saved(load, logs, save):
    assert load(save(CONFIG), save(DOTENV)) == Settings(
        idle_timeout=600, retry_hint="Réessayez…", max_iterations=90, kill_wait=1
    )
    assert logs == []


@pytest.mark.parametrize(
    ("config", "dotenv", "key"),
    [(CONFIG, "", "agent.retry_hint"), ("", "STALLWATCH_RETRY_HINT=É", "STALLWATCH_RETRY_HINT")],
)
def test_a_hint_in_a_code_page_gives_a_warning_and_the_default(load, logs, config, dotenv, key):
    settings = load(config.encode("cp1252"), dotenv.encode("cp1252"))
    assert settings.retry_hint == Settings().retry_hint
    assert [(log["event"], log["key"]) for log in logs] == [("stallwatch.config.not_utf8", key)]


@pytest.mark.parametrize(
    ("config", "dotenv", "place"),
    [
        ("agent:\n  store: é/SECRET.db", "", "config.yaml, line 2: agent.store"),
        ("agent:\n  idle_timeout: 30\xa0min", "", "config.yaml, line 2: agent.idle_timeout"),
        ("", "KEY=SECRETé\nSTALLWATCH_STORE_PREFIX=é", ".env, line 2: STALLWATCH_STORE_PREFIX"),
    ],
)
def test_any_other_value_in_a_code_page_is_refused(refusal, config, dotenv, place):
    message = refusal(config.encode("cp1252"), dotenv.encode("cp1252"))
    assert message == f"{place} is not UTF-8: save the file as UTF-8"


def test_a_code_page_in_the_gateways_own_values_is_harmless(load, logs):
    config = "é: é\nagent:\n  name: Zoé\n  idle_timeout: 5  # é".encode("cp1252")
    assert load(config, "NAME=Zoé".encode("cp1252")).idle_timeout == 5
    assert logs == []


def test_a_key_indented_with_a_code_pages_hard_spaces_is_not_lost_in_silence(load, logs):
    load("agent:\n\xa0\xa0idle_timeout: 5".encode("cp1252"))
    assert [log["event"] for log in logs] == ["stallwatch.config.misplaced_key"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.yaml", "missing.yaml does not exist"),
        (".", "is a directory"),
        ("a\0b", "not a valid path"),
        ("", "expected a file name"),
        (None, "expected a file name"),
    ],
)
def test_a_path_that_is_not_a_file_is_refused(path, message):
    with pytest.raises(ConfigError, match=message):
        Settings.load(path)


def test_a_path_may_start_at_the_home_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Path("config.yaml").write_text("agent: {idle_timeout: 5}")
    assert Settings.load("~/config.yaml").idle_timeout == 5


def test_an_unreadable_file_is_refused_with_the_reason(refusal, monkeypatch):
    def deny(*_):  # File modes do not stop root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(files, "open", deny, raising=False)
    assert refusal() == "config.yaml cannot be read: Permission denied"


@needs_pipes
def test_a_pipe_as_the_config_file_is_refused_without_blocking(refusal):
    os.mkfifo("config.yaml")
    assert "config.yaml is a pipe" in refusal(None)


@needs_pipes
def test_a_pipe_as_dotenv_is_skipped_with_a_warning(load, logs):
    os.mkfifo(".env")
    assert load(CONFIG).idle_timeout == 600
    assert [log["event"] for log in logs] == ["stallwatch.config.not_a_file"]


def test_a_virtual_environment_named_dotenv_is_skipped_in_silence(load, logs):
    Path(".env").mkdir()
    assert load(CONFIG).idle_timeout == 600
    assert logs == []


def test_a_file_may_have_one_megabyte_and_no_more(load, refusal):
    full = (CONFIG.encode() + b"# SECRET").ljust(1_000_000, b"x")
    assert load(full).idle_timeout == 600
    assert refusal(full + b"x") == "config.yaml, line 5: the file goes past the limit of 1 MB"
