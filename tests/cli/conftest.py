import signal

import pytest

from tests.cli.support import Cli
from tests.store.redis_server import RedisServer


@pytest.fixture(autouse=True)
def _a_home_of_its_own(tmp_path, monkeypatch, _none_of_the_developers_settings):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("STALLWATCH_STORE", str(tmp_path / "store.db"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def _no_ignored_signals():
    """Under `nohup` or `&`, children would inherit the ignoring. They do not inherit a handler."""
    numbers = signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.fixture
def cli(capfdbinary, _no_ignored_signals):
    cli = Cli(capfdbinary)
    yield cli
    for process in cli.processes:
        with process:
            process.kill()


@pytest.fixture
def redis_server(tmp_path, monkeypatch):
    with RedisServer(tmp_path, password="hunter2") as server:
        monkeypatch.setenv("STALLWATCH_STORE", server.url)
        yield server
