import sys
import threading
import traceback

import pytest

from stallwatch import ConfigError
from stallwatch._store import open_store, redact
from tests.store.redis_server import require_redis
from tests.store.support import row


async def test_a_path_is_fixed_when_opened_and_made_when_used(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    threads = set(threading.enumerate())
    stores = connect("state/new/file:a?mode=ro#.db"), connect("~/runs.db")
    assert list(tmp_path.iterdir()) == []
    assert set(threading.enumerate()) <= threads
    monkeypatch.chdir(tmp_path.parent)
    for store in stores:
        await store.records.write([row()])
    assert (tmp_path / "state/new/file:a?mode=ro#.db").is_file()
    assert (tmp_path / "home/runs.db").is_file()


@pytest.mark.parametrize(
    "location", ["postgres://u:hunter2@db/x", "redis:/:hunter2@db", "", ":memory:", "a\0b"]
)
def test_what_is_neither_a_path_nor_a_redis_url_is_refused(location):
    with pytest.raises(ConfigError, match="path of a SQLite file, or a redis://") as caught:
        open_store(location, "test")
    assert "hunter2" not in str(caught.value)


def test_a_missing_redis_package_is_answered_with_the_name_of_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    with pytest.raises(ConfigError, match="`redis` extra"):
        open_store("redis://127.0.0.1", "test")


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1",
        "redis://:12/hunter2@127.0.0.1",
        "redis://:12?hunter2@127.0.0.1",
        "redis://:12#hunter2@127.0.0.1",
        "redis://:[hunter2]@127.0.0.1:port",
        "redis://user:hunter2",
        "redis://127.0.0.1?password=a&hunter2=b",
        "redis://:hunter2@127.0.0.1/first",
        "unix://:hunter2/x@/redis.sock",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    require_redis()
    with pytest.raises(ConfigError, match="not a valid Redis URL") as caught:
        open_store(url, "test")
    assert caught.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("~/me@work/runs.db", "~/me@work/runs.db"),
        ("redis://cache:6379/2", "redis://cache:6379/2"),
        ("rediss://user:p@ss/w#rd@[::1]:6380/2", "rediss://***@[::1]:6380/2"),
        (" REDIS://secret@cache", "REDIS://***@cache"),
        ("redis://cache?password=se@cret", "redis://***"),
        ("unix:///run/redis@1.sock?db=3", "unix:///run/redis@1.sock?db=3"),
        ("unix:///run/redis.sock?db=3&password=se@cret", "unix:///run/redis.sock?***"),
    ],
)
def test_redact_hides_whatever_could_be_a_password(location, shown):
    assert redact(location) == shown
