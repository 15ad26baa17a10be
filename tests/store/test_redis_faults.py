"""A Redis server that hands over to its replica, or that evicts keys."""

import asyncio
import contextlib

import pytest
from structlog.testing import capture_logs

from stallwatch._store.base import PAGE
from tests.store.redis_server import RedisServer
from tests.store.support import TTL, Owner, overview, row, ticket
from tests.support import until

LEASE_KEYS = ["leases", "owners", "dormant", "owner:*", "tickets:*", "news:*", "line:*", "ticket:*"]
RECORD_KEYS = ["records", "run:*", "runs:*", "active", "overview", "ended"]


@pytest.fixture
def kind():
    return "redis"


def evict(backend, pattern):
    with backend.server.client() as client:
        assert client.delete(*client.keys(f"{backend.prefix}:{pattern}"))


@contextlib.asynccontextmanager
async def address_of(servers):
    """A URL whose new connections go to whichever server is first in the list."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", servers[0].port)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as front:
        yield f"redis://127.0.0.1:{front.sockets[0].getsockname()[1]}/0"


async def test_a_clean_failover_costs_no_call_and_no_ticket(tmp_path, connect):
    with (
        RedisServer(tmp_path / "1", "--repl-diskless-sync-delay", "0") as old,
        RedisServer(tmp_path / "2", "--replicaof", "127.0.0.1", str(old.port)) as new,
        old.client() as client,
    ):
        async with address_of(servers := [old, new]) as url:
            store = connect(url)
            ann = Owner(store, "ann")
            await ann.exchange(ticket("a"))
            await store.records.write([row()])
            await until(lambda: client.info().get("slave0", {}).get("state") == "online")
            client.execute_command("FAILOVER")
            await until(lambda: client.info()["master_failover_state"] == "no-failover")
            assert client.info()["role"] == "slave"
            servers.reverse()
            assert not await ann.lost_its_tickets()
            await store.records.write([row(revision=2)])
            assert await store.leases.line("chat") == ["a"]
            await store.records.close()
            await store.leases.close()


@pytest.mark.parametrize(
    ("policy", "rules", "warnings"),
    [
        ("allkeys-lru", "-@dangerous +info", 1),
        ("allkeys-lru", "-@dangerous", 0),
        ("volatile-lru", "", 0),
    ],
)
async def test_a_policy_that_can_evict_our_keys_is_warned_of_once_if_it_may_be_read(
    tmp_path, connect, policy, rules, warnings
):
    with RedisServer(tmp_path, "--maxmemory-policy", policy) as server, capture_logs() as lines:
        with server.client() as client:
            client.execute_command("ACL SETUSER", *f"u on >word ~test:* +@all {rules}".split())
        store = connect(server.url.replace("//", "//u:word@"))
        await asyncio.gather(store.records.write([row()]), store.leases.held())
        assert await store.records.active() == [row()]
    said = [(line["event"], line["policy"]) for line in lines]
    assert said == [("stallwatch.store_may_evict", policy)] * warnings


class Gateway(Owner):
    """Wants the session, and like a supervisor queues again if it loses its place."""

    holds = done = False

    async def step(self):
        before = self.last and self.last.generation
        wants = [] if self.done or self.holds else [ticket(self.name)]
        news = await self.exchange(*wants, leave=[self.name] if self.done else [])
        if before not in (None, self.last.generation) and self.holds:
            self.done = True
        self.holds = not self.done and (self.holds or (self.name, "granted") in news)


@pytest.mark.parametrize("pattern", [key for key in LEASE_KEYS if key != "dormant"])
@pytest.mark.parametrize("holder_dies", [False, True])
@pytest.mark.parametrize("rivals_wait", [False, True])
async def test_without_a_key_each_gets_the_session_and_no_two_at_once(
    backend, store, pattern, holder_dies, rivals_wait
):
    ann, bob, cat = gateways = [Gateway(store, name) for name in ("ann", "bob", "cat")]
    for each in gateways if rivals_wait else [ann]:
        await each.step()
    await store.records.write([row(owner="ann")])
    evict(backend, pattern)
    served = set()
    for turn in range(30):
        if turn == 5:
            ann.done, ann.holds = True, False
        for each in (cat, bob) if holder_dies else (cat, bob, ann):
            await each.step()
            assert sum(other.holds for other in gateways) <= 1
        for each in (bob, cat):
            if each.holds:
                served.add(each.name)
                each.done = True
        await store.leases.held()
        await store.leases.held("chat")
        await store.leases.line("chat")
        backend.advance(TTL / 5)
    assert served == {"bob", "cat"}


@pytest.mark.parametrize("pattern", LEASE_KEYS)
async def test_without_a_key_an_expired_owners_session_can_be_cancelled_and_replaced(
    backend, owners, pattern
):
    ann, bob, _ = owners
    await ann.exchange(ticket("a1"), ticket("a2"))
    backend.advance(2 * TTL)
    await bob.exchange()
    evict(backend, pattern)
    assert await bob.leases.cancel("chat") == []
    news = await bob.exchange(ticket("b", if_busy="replace"))
    for _ in range(3):
        backend.advance(0.6 * TTL)
        news += await bob.exchange()
    assert ("b", "granted") in news


async def test_news_that_was_evicted_before_it_was_heard_comes_again_once(backend, owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    await bob.exchange(ticket("b"))
    await ann.exchange(leave=["a"])
    await ann.leases.cancel("chat")
    evict(backend, "news:bob")
    backend.advance(TTL / 5)
    assert await bob.exchange() == [("b", "granted"), ("b", "requested")]
    backend.advance(TTL / 5)
    assert await bob.exchange() == []


@pytest.mark.parametrize("pattern", ["owner:*", "tickets:*", "line:*", "ticket:*"])
async def test_a_holder_learns_that_its_place_is_gone(backend, owners, pattern):
    await owners[0].exchange(ticket("a"))
    evict(backend, pattern)
    backend.advance(TTL / 5)
    assert await owners[0].lost_its_tickets()


async def test_an_owner_of_many_tickets_learns_that_one_is_gone(backend, owners):
    ann = owners[0]
    await ann.exchange(*(ticket(f"t{n}", f"chat{n}") for n in range(1000)))
    evict(backend, f"ticket:{ann.token}")
    backend.advance(TTL / 5)
    assert any([await ann.lost_its_tickets() for _ in range(10)])


@pytest.mark.parametrize("pattern", RECORD_KEYS)
async def test_without_a_key_runs_that_are_written_afterwards_are_all_found(
    backend, store, pattern
):
    records = store.records
    await records.write([row("going", "other"), row("first", state="completed")])
    evict(backend, pattern)
    await records.finish(row("first"), "lost", None, "exited")
    rows = [row("going", "other", revision=2), row("second")]
    await records.write(rows)
    await records.prune(-1)
    assert await records.active() == rows
    assert (await overview(records))[-2:] == rows
    assert [await records.latest(each.session) for each in rows] == rows


async def test_a_record_that_was_evicted_does_not_hide_those_after_it(backend, store):
    rows = [row(f"run{n}", f"chat{n}") for n in range(PAGE + 2)]
    await store.records.write(rows)
    evict(backend, "run:run0")
    assert await store.records.active() == rows[1:]
