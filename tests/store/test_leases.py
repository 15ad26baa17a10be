"""The contract of `Leases`, on both stores."""

import asyncio
import time

import pytest

from stallwatch._store.base import DORMANT_LIFE
from tests.store.support import AWKWARD_TEXTS, TTL, Owner, ticket


@pytest.fixture
def leases(store):
    return store.leases


async def test_a_session_goes_to_tickets_in_the_order_they_joined(owners, leases):
    ann, bob, cat = owners
    assert await ann.exchange(ticket("a")) == [("a", "granted")]
    assert await bob.exchange(ticket("b")) == [("b", "waiting")]
    assert await cat.exchange(ticket("c"), ticket("d", "other")) == [
        ("c", "waiting"),
        ("d", "granted"),
    ]
    assert await leases.line("chat") == ["a", "b", "c"]
    first = ann.token
    assert await ann.exchange(leave=["a"]) == await cat.exchange() == []
    assert await bob.exchange() == [("b", "granted")]
    assert first < bob.token < 2**53
    assert await bob.exchange() == []


async def test_reject_joins_only_an_empty_line(owners, leases):
    ann, bob, _ = owners
    assert await ann.exchange(ticket("a", if_busy="reject")) == [("a", "granted")]
    assert await bob.exchange(ticket("b", if_busy="reject")) == [("b", "busy")]
    assert await leases.line("chat") == ["a"]


async def test_replace_supersedes_all_ahead_once_and_waits_for_them_to_leave(owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a1"), ticket("a2"))
    await bob.exchange(ticket("b1", if_busy="replace"))
    news = await bob.exchange(ticket("b2", if_busy="replace"), ticket("b3"))
    assert sorted(news) == [("b1", "superseded"), ("b2", "waiting"), ("b3", "waiting")]
    assert sorted(await ann.exchange()) == [("a1", "superseded"), ("a2", "superseded")]
    assert await ann.exchange(leave=["a1", "a2"]) == []
    assert await bob.exchange(leave=["b1"]) == [("b1", "granted"), ("b2", "granted")]


async def test_cancel_tells_each_ticket_once_and_leaves_it_in_line(owners, leases):
    ann, bob, _ = owners
    assert await leases.cancel("chat") == []
    await ann.exchange(ticket("a"), ticket("elsewhere", "other"))
    await bob.exchange(ticket("b"))
    assert await leases.cancel("chat") == await leases.cancel("chat") == ["a", "b"]
    assert await ann.exchange() == [("a", "requested")]
    assert await bob.exchange() == [("b", "requested")]
    assert await leases.line("chat") == ["a", "b"]


async def test_held_gives_the_first_ticket_of_each_line(owners, leases):
    await owners[0].exchange(ticket("a", is_lock=True), ticket("b"), ticket("c", "other"))
    held = await leases.held()
    assert [(each.session, each.is_lock) for each in held] == [("chat", True), ("other", False)]
    assert held[0].since == pytest.approx(time.time(), abs=100)
    assert await leases.held("other") == held[1:]
    assert await leases.held("") == []


async def test_any_text_is_a_session_of_its_own(owners, leases):
    tickets = [ticket(f"t{n}", text) for n, text in enumerate(AWKWARD_TEXTS)]
    assert await owners[0].exchange(*tickets) == [(each.id, "granted") for each in tickets]
    assert [each.session for each in await leases.held()] == AWKWARD_TEXTS
    assert [await leases.cancel(text) for text in AWKWARD_TEXTS] == [[t.id] for t in tickets]


@pytest.mark.parametrize("is_first_call", [True, False])
async def test_a_repeated_call_is_answered_as_if_made_once(owners, leases, is_first_call):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"), ticket("x", "other"))
    if not is_first_call:
        await bob.exchange()
    join = ticket("b", if_busy="replace"), ticket("r", "other", "reject"), ticket("f", "free")
    news = await bob.exchange(*join, lose_reply=True)
    assert await ann.exchange(leave=["x"]) == [("a", "superseded")]
    assert await bob.exchange(*join) == news == [("b", "waiting"), ("r", "busy"), ("f", "granted")]
    assert await ann.exchange() == await bob.exchange() == await leases.line("other") == []
    assert await leases.line("chat") == ["a", "b"]


async def test_a_ticket_that_left_before_its_join_was_answered_is_not_in_line(owners, leases):
    ann = owners[0]
    await ann.exchange(ticket("a"), lose_reply=True)
    await ann.exchange(ticket("a"), ticket("b"), leave=["a", "b", "never joined"])
    assert await leases.line("chat") == []


async def test_an_owner_cannot_remove_anothers_ticket(owners, leases):
    await owners[0].exchange(ticket("a"))
    await owners[1].exchange(leave=["a"])
    assert await leases.line("chat") == ["a"]


async def test_an_owner_that_renews_keeps_its_session_however_long(backend, owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    await bob.exchange(ticket("b"))
    for _ in range(4):
        backend.advance(0.8 * TTL)
        assert await bob.exchange() == []
        assert not await ann.lost_its_tickets()


async def test_a_clone_renews_an_owner_and_leaves_its_news_for_the_exchange(backend, owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    await bob.exchange(ticket("b", if_busy="replace"))
    clone = ann.leases.clone()
    try:
        for _ in range(3):
            backend.advance(0.8 * TTL)
            assert await clone.renew("ann", TTL, ann.last)
            assert await bob.exchange() == []
    finally:
        await clone.close()
    assert await ann.exchange() == [("a", "superseded")]


async def test_a_renewal_lasts_as_long_as_asked_and_shortens_nothing(backend, owners, leases):
    ann = owners[0]
    await ann.exchange(ticket("a"))
    assert await leases.renew("ann", -1, ann.last)
    backend.advance(0.8 * TTL)
    assert await leases.line("chat") == ["a"]
    await leases.renew("ann", TTL / 2, ann.last)
    backend.advance(0.6 * TTL)
    assert await leases.line("chat") == []


async def test_a_renewal_may_overlap_an_exchange(owners, leases):
    ann = owners[0]
    await ann.exchange(ticket("a"))
    await ann.exchange(ticket("b"), lose_reply=True)
    assert await leases.renew("ann", TTL, ann.last)


async def test_a_renewal_revives_an_expired_owner_that_kept_nobody_waiting(backend, owners, leases):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    backend.advance(2 * TTL)
    await bob.exchange()
    assert await leases.renew("ann", TTL, ann.last)
    assert await bob.exchange(ticket("b")) == [("b", "waiting")]


@pytest.mark.parametrize("loss", ["dropped", "dropped and back", "lost", "restored"])
async def test_a_renewal_is_refused_once_the_tickets_are_gone(backend, owners, leases, loss):
    ann = owners[0]
    await ann.exchange()
    restore = backend.back_up()
    await ann.exchange(ticket("a"))
    if loss.startswith("dropped"):
        await leases.drop("ann")
    else:
        restore() if loss == "restored" else backend.lose_leases()
    if loss == "dropped and back":
        await ann.exchange(lose_reply=True)
    assert not await leases.renew("ann", TTL, ann.last)


async def test_an_expired_owner_that_keeps_someone_waiting_loses_all_its_tickets(backend, owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"), ticket("x", "other"))
    first, generation = ann.token, ann.last.generation
    await bob.exchange(ticket("b"))
    backend.advance(2 * TTL)
    assert await bob.exchange() == [("b", "granted")]
    assert bob.token > first
    assert await ann.exchange(ticket("x", "other")) == [("x", "granted")]
    assert ann.last.generation != generation


async def test_a_lease_runs_out_by_the_real_clock(backend):
    ann, bob = Owner(backend.open(), "ann", ttl=0.2), Owner(backend.open(), "bob")
    began = time.monotonic()
    await ann.exchange(ticket("a"))
    news = await bob.exchange(ticket("b"))
    async with asyncio.timeout(30):
        while ("b", "granted") not in news:
            await asyncio.sleep(0.02)
            news = await bob.exchange()
    assert time.monotonic() - began > 0.19


async def test_an_expired_owner_that_kept_nobody_waiting_goes_on(backend, owners, leases):
    ann, bob, _ = owners
    await bob.exchange(ticket("ahead", "other"))
    await ann.exchange(ticket("a1"), ticket("a2"), ticket("behind", "other"))
    backend.advance(2 * TTL)
    assert await bob.exchange(ticket("r", "other", "reject")) == [("r", "busy")]
    assert await leases.line("chat") == await leases.cancel("chat") == []
    assert await leases.held("chat") == []
    assert not await ann.lost_its_tickets()
    assert await bob.exchange(ticket("b")) == [("b", "waiting")]
    assert await leases.line("chat") == ["a1", "a2", "b"]


@pytest.mark.parametrize("if_busy", ["queue", "reject", "replace"])
async def test_a_join_treats_an_expired_owners_tickets_as_absent(backend, owners, if_busy):
    ann, bob, _ = owners
    await ann.exchange(ticket("a1"), ticket("a2"))
    backend.advance(2 * TTL)
    assert await bob.exchange(ticket("b", if_busy=if_busy)) == [("b", "granted")]
    assert await ann.lost_its_tickets()


async def test_nothing_is_left_of_an_owner_a_day_after_it_expired(backend, owners, leases):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    backend.advance(DORMANT_LIFE - TTL)
    await bob.exchange()
    assert not await ann.lost_its_tickets()
    backend.advance(DORMANT_LIFE + 2 * TTL)
    await bob.exchange()
    await leases.drop("bob")
    assert backend.leftovers() == []


async def test_dropping_an_owner_passes_its_sessions_on_and_holds_nothing_back(owners, leases):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    await bob.exchange(ticket("b"))
    for name in ("ann", "ann", "a stranger"):
        await leases.drop(name)
    assert await bob.exchange() == [("b", "granted")]
    assert await ann.lost_its_tickets()
    assert await ann.exchange(ticket("x", "other")) == [("x", "granted")]


async def test_an_idle_session_leaves_nothing_behind(backend, owners):
    ann = owners[0]
    await ann.exchange()
    before = len(backend.leftovers())
    await ann.exchange(ticket("a"), ticket("b", if_busy="replace"), ticket("c", if_busy="reject"))
    await ann.exchange(leave=["a", "b"])
    assert len(backend.leftovers()) == before


async def test_tokens_keep_rising_when_the_data_is_lost(backend, owners):
    ann, bob, _ = owners
    await ann.exchange(ticket("a"))
    backend.lose_leases()
    assert await bob.exchange(ticket("b")) == [("b", "granted")]
    assert ann.token < bob.token < 2**53


async def test_tokens_keep_rising_and_stay_exact_whatever_the_clock_does(backend, owners):
    ann, tokens = owners[0], []
    for number, step in enumerate([0, -1e6, 1e10, 0, -1e10]):
        backend.advance(step)
        await ann.exchange(ticket(f"t{number}"), leave=[f"t{number - 1}"])
        tokens.append(ann.token)
    assert tokens == sorted(set(tokens))
    assert tokens[-1] < 2**53


async def test_after_a_loss_nothing_is_granted_until_the_lost_leases_have_run_out(backend, owners):
    ann, bob, cat = owners
    await ann.exchange(ticket("a"))
    await bob.exchange()
    backend.lose_leases()
    assert await bob.lost_its_tickets()
    news = await cat.exchange(ticket("r", if_busy="reject"), ticket("c"))
    assert news == [("r", "busy"), ("c", "waiting")]
    backend.advance(0.7 * TTL)
    assert await ann.lost_its_tickets()
    assert await cat.exchange() == await cat.leases.held() == []
    backend.advance(0.4 * TTL)
    assert await cat.exchange() == [("c", "granted")]


async def test_an_owner_that_hears_of_a_loss_long_after_holds_nobody_back(backend, owners):
    ann, bob, _ = owners
    await ann.exchange()
    backend.lose_leases()
    await bob.exchange()
    backend.advance(2 * TTL)
    assert await ann.exchange(ticket("a")) == [("a", "granted")]


@pytest.mark.parametrize("is_in_backup", [True, False])
async def test_data_that_went_back_in_time_counts_as_lost(backend, owners, leases, is_in_backup):
    ann, bob, _ = owners
    await bob.exchange()
    if is_in_backup:
        await ann.exchange(ticket("left since"))
    restore = backend.back_up()
    await ann.exchange(ticket("a"), leave=["left since"])
    restore()
    assert await ann.lost_its_tickets()
    assert await leases.line("chat") == []
    assert await bob.exchange(ticket("b")) == [("b", "waiting")]


async def test_ten_thousand_tickets_come_and_go_in_one_call_each(backend, owners, monkeypatch):
    for module in "redis.script", "sqlite.database":  # A busy machine takes its time over them.
        monkeypatch.setattr(f"stallwatch._store.{module}.TIMEOUT", 60)
    ann = owners[0]
    tickets = [ticket(f"t{n}", f"chat{n % 5000}") for n in range(10_000)]
    assert [kind for _, kind in await ann.exchange(*tickets)] == (
        ["granted"] * 5000 + ["waiting"] * 5000
    )
    assert await ann.exchange(leave=[each.id for each in tickets]) == []
    assert await ann.leases.held() == await ann.leases.line("chat0") == []
