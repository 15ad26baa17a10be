"""What only the Redis store has: a server that can fail, a password, and a shared key space."""

import asyncio
import tempfile
import traceback

import pytest

from stallwatch._store import StoreError
from tests.store.redis_server import RedisServer
from tests.store.support import Owner, overview, row, ticket

PASSWORD = "hunter2/@#?% x"


@pytest.fixture
def kind():
    return "redis"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path, password=PASSWORD) as server:
        yield server


def all_that_shows(error):
    assert error.__cause__ is error.__context__ is None
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    return str(error) + repr([f.locals for f in shown.stack if f.filename != __file__])


async def test_a_restart_that_keeps_the_data_goes_unnoticed(server, connect):
    store = connect(server.url)
    ann = Owner(store, "ann")
    await store.records.write([row()])
    await ann.exchange(ticket("a"))
    server.stop(keep_data=True)
    with pytest.raises(StoreError, match=rf"redis://\*\*\*@127.0.0.1:{server.port}/0") as caught:
        await ann.exchange()
    assert "hunter2" not in all_that_shows(caught.value) + repr(store)
    server.start()
    assert not await ann.lost_its_tickets()
    assert await store.leases.line("chat") == ["a"]
    assert await store.records.active() == [row()]


@pytest.mark.parametrize("from_snapshot", [False, True])
async def test_a_restart_that_loses_data_ends_leases_and_holds_back_grants(
    server, connect, from_snapshot
):
    ann = Owner(connect(server.url), "ann")
    await ann.exchange()
    if from_snapshot:
        server.save()
    await ann.exchange(ticket("a"))
    server.stop()
    server.start()
    assert await ann.lost_its_tickets()
    assert await ann.exchange(ticket("a")) == [("a", "waiting")]


async def test_a_frozen_server_is_an_error_and_the_call_can_be_repeated(
    server, connect, monkeypatch
):
    store = connect(server.url)
    ann = Owner(store, "ann")
    await ann.exchange()
    server.pause()
    with monkeypatch.context() as patch:
        patch.setattr("stallwatch._store.redis.script.TIMEOUT", 0.1)
        for call in (ann.exchange(ticket("a")), store.records.active()):
            with pytest.raises(StoreError, match="no answer"):
                await call
    server.resume()
    assert await ann.exchange(ticket("a")) == [("a", "granted")]


async def test_a_cancelled_calls_answer_goes_to_no_other_call(server, connect):
    records = connect(server.url).records
    await records.write([row("1", "one"), row("2", "two")])
    server.pause()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(records.latest("one"), 0.05)
    server.resume()
    assert await records.latest("two") == row("2", "two")


async def test_a_call_that_arrives_after_its_repeat_changes_nothing(store):
    ann = Owner(store, "ann")
    await ann.exchange()
    await ann.exchange(ticket("a"), leave=["a"], lose_reply=True)
    store.leases._calls = iter([1])
    with pytest.raises(StoreError):
        await ann.exchange(ticket("a"))
    assert await store.leases.line("chat") == []


async def test_a_wrong_password_is_not_shown(server, connect):
    with pytest.raises(StoreError, match="password") as caught:
        await connect(server.url.replace("hunter2", "hunter3")).leases.held()
    assert "hunter3" not in all_that_shows(caught.value)


async def test_a_password_that_the_server_quotes_back_is_not_shown(tmp_path, connect):
    with RedisServer(tmp_path, "--rename-command", "AUTH", "") as server:
        store = connect(server.url.replace("//", "//:" + "hunter2" * 30 + "@"))
        with pytest.raises(StoreError, match="unknown command") as caught:
            await store.leases.held()
    assert "hunter2" not in all_that_shows(caught.value)


async def test_a_user_confined_to_the_prefix_and_denied_scans_can_do_everything(server, connect):
    with server.client() as client:
        rules = "on >word ~mine:* +@all -@dangerous -scan"
        client.execute_command("ACL SETUSER", "gateway", *rules.split())
    store = connect(f"redis://gateway:word@127.0.0.1:{server.port}/3", "mine")
    await Owner(store, "ann").exchange(ticket("a"), ticket("b", if_busy="replace"))
    await store.records.write([row(), row("loose", None)])
    assert await store.records.finish(row(), "lost", None, "exited")
    assert await store.leases.cancel("chat") == ["a", "b"]
    assert len(await store.leases.held()) == await store.records.prune(-1) == 1
    await store.leases.drop("ann")
    assert await overview(store.records) == [row("loose", None)]


async def test_two_prefixes_share_nothing(backend, store, connect):
    other = connect(backend.location, backend.prefix + ":line")
    await store.records.write([row()])
    for each in (store, other):
        assert await Owner(each, "ann").exchange(ticket("a", "leases")) == [("a", "granted")]
    assert await overview(other.records) == []


async def test_a_unix_socket_works(tmp_path, connect):
    with (
        tempfile.TemporaryDirectory() as short,
        RedisServer(tmp_path, "--unixsocket", f"{short}/s", password="word"),
    ):
        store = connect(f"unix://{short}/s?password=word&db=1")
        assert await Owner(store, "ann").exchange(ticket("a")) == [("a", "granted")]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (["HSET", "stallwatch_format", 2], "a newer stallwatch wrote it"),
        (["HSET", "theirs", 1], "belongs to another program"),
        (["SET", "theirs"], "belongs to another program"),
    ],
)
async def test_keys_that_this_release_does_not_know_are_left_untouched(
    backend, store, command, complaint
):
    with backend.server.client() as client:
        for half in ("records", "leases"):
            client.execute_command(command[0], f"{backend.prefix}:{half}", *command[1:])
        before = {key: client.dump(key) for key in backend.own_keys()}
        for call in (store.records.write([row()]), Owner(store, "ann").exchange(ticket("a"))):
            with pytest.raises(StoreError, match=complaint):
                await call
        assert {key: client.dump(key) for key in backend.own_keys()} == before


async def test_a_full_server_refuses_a_write_whole(server, connect):
    records = connect(server.url).records
    await records.write([row()])
    with server.client() as client:
        client.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        await records.write([row(revision=2), row("another")])
    assert await records.active() == [row()]


async def test_an_exchange_costs_the_same_however_much_is_held(server, connect):
    ann = Owner(connect(server.url), "ann")

    async def commands_for_one_exchange(name):
        await ann.exchange()
        with server.client() as client:
            client.config_resetstat()
            await ann.exchange(ticket(name))
            return sum(stat["calls"] for stat in client.info("commandstats").values())

    await ann.exchange(ticket("first"))
    few = await commands_for_one_exchange("a")
    await ann.exchange(*(ticket(f"t{n}", "chat" if n % 2 else f"chat{n}") for n in range(500)))
    assert await commands_for_one_exchange("b") == few
