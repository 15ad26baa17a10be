"""The contract of `Records`, on both stores."""

import asyncio
from dataclasses import replace
from types import MappingProxyType

import pytest

from stallwatch._store.base import PAGE
from tests.store.support import AWKWARD_TEXTS, overview, row


@pytest.fixture
def records(store):
    return store.records


async def test_a_fresh_store_has_no_rows(records):
    assert await records.latest("chat") is None
    assert await overview(records) == await records.active() == await records.write([]) == []
    assert await records.prune(0) == 0
    assert not await records.finish(row(), "lost", None, "exited")


async def test_a_row_is_read_back_whole_through_another_connection(backend, records):
    details = {"argv": ["a"], "none": None, "empty": [[], {}], "big": 2**70, "real": 0.1 + 0.2}
    written = row(state="failed", reason="error", revision=2**40, details=details)
    assert await records.write([replace(written, details=MappingProxyType(details))]) == []
    assert await backend.open().records.latest("chat") == written


async def test_any_text_is_a_session_of_its_own_and_survives_in_details(records):
    rows = [row(f"run{n}", text, details={text: text}) for n, text in enumerate(AWKWARD_TEXTS)]
    await records.write(rows)
    assert [await records.latest(text) for text in AWKWARD_TEXTS] == rows
    assert await overview(records) == rows


async def test_a_write_replaces_a_row_unless_its_revision_is_lower(records):
    await records.write([row(revision=9), row(revision=10, details={"step": 10})])
    assert await records.write([row(revision=9, state="completed")]) == []
    assert await records.latest("chat") == row(revision=10, details={"step": 10})


async def test_a_final_row_takes_only_liveness_from_an_active_one(records):
    final = row(state="timeout", reason="idle", liveness="unverifiable", details={"a": 1})
    await records.write([final])
    stored = replace(final, liveness="live")
    assert await records.write([row(revision=2, details={"a": 2})]) == [stored]
    assert await overview(records) == [stored]
    assert await records.active() == []


async def test_a_final_row_keeps_its_ending_and_its_exit_but_takes_a_final_ones_details(records):
    await records.write([row(state="timeout", reason="idle", liveness="exited")])
    late = row(state="completed", revision=2, details={"a": 2})
    stored = replace(late, state="timeout", reason="idle", liveness="exited")
    assert await records.write([late]) == [stored]


async def test_a_write_gives_back_only_the_rows_that_ended_differently(records):
    rows = [row(name, name, "cancelled", "requested") for name in "abc"]
    await records.write(rows)
    again = [rows[0], replace(rows[1], reason=None), replace(rows[2], state="failed", revision=0)]
    assert await records.write(again) == rows[1:]


async def test_finish_ends_a_run_only_at_the_revision_that_was_seen(records):
    await records.write([row(revision=2)])
    assert not await records.finish(row(revision=1), "lost", None, "exited")
    assert await records.finish(row(revision=2), "timeout", "idle", "unverifiable")
    assert await records.active() == []
    assert await records.latest("chat") == row(
        state="timeout", reason="idle", liveness="unverifiable", revision=2
    )


async def test_of_many_that_finish_a_run_at_once_one_succeeds(backend, records):
    await records.write([row()])
    tries = [backend.open().records.finish(row(), "lost", None, "exited") for _ in range(6)]
    assert sum(await asyncio.gather(*tries)) == 1


async def test_the_latest_row_is_the_one_inserted_last_not_written_last(records):
    await records.write([row("z"), row("a")])
    await records.write([row("z", revision=2)])
    assert await records.latest("chat") == row("a")


async def test_the_overview_has_each_sessions_latest_and_the_active_rows_without_one(records):
    rows = [
        row("older", "one"),
        row("loose", None),
        row("loose and over", None, "completed"),
        row("only", "two", "failed", "error"),
        row("newer", "one", "completed"),
        row("loose too", None),
    ]
    await records.write(rows)
    assert await overview(records) == [rows[1], *rows[3:]]
    assert await records.active() == [rows[0], rows[1], rows[5]]


async def test_lists_longer_than_a_page_are_read_and_pruned_whole(backend, records):
    rows = [row(f"run{n}", f"chat{n}") for n in range(2 * PAGE + 1)]
    await records.write(rows)
    assert await overview(records) == await records.active() == rows
    await records.write([replace(each, state="completed") for each in rows])
    backend.advance(100)
    assert await records.prune(50) == len(rows)
    assert backend.leftovers() == []


def numbered(count, state="completed"):
    return [row(f"{state}{n:04}", state=state, details={"n": n}) for n in range(count)]


async def flattened(pages):
    return [each async for page in pages for each in page]


async def test_every_completed_row_is_read_whatever_its_session_has_done_since(records):
    assert await flattened(records.completed(["n"])) == []
    loose = row("loose", None, "completed", details={"n": 7})
    await records.write([*numbered(2), loose, *numbered(1, "failed"), *numbered(1, "active")])
    assert sorted(await flattened(records.completed(["n"]))) == [[0], [1], [7]]


async def test_only_the_numbers_asked_for_are_read_whatever_else_the_details_hold(records):
    others = {"metadata": {"b": 9, "big": 2**70, **{text: text for text in AWKWARD_TEXTS}}}
    await records.write([row(state="completed", details=others | {"a": 0.0, "c": None, "d": 1e-5})])
    assert await flattened(records.completed(["d", "c", "b", "a"])) == [[1e-5, None, None, 0]]


async def test_rows_that_ended_at_one_moment_are_each_read_once_in_pages(records):
    await records.write(numbered(PAGE, "cancelled") + numbered(2 * PAGE))
    assert sorted(await flattened(records.completed(["n"]))) == [[n] for n in range(2 * PAGE)]
    assert max([len(page) async for page in records.completed(["n"])]) <= PAGE


@pytest.mark.parametrize("old", [1, PAGE, PAGE + 1])
async def test_pruning_between_two_pages_hides_no_completed_row_that_stays(backend, records, old):
    rows = numbered(PAGE + 5)
    await records.write(rows[:old])
    backend.advance(100)
    await records.write(rows[old:])
    await anext(pages := records.completed(["n"]))
    await records.prune(50)
    assert sorted(await flattened(pages)) == [[n] for n in range(max(old, PAGE), len(rows))]


async def test_age_counts_from_the_last_write(backend, records):
    await records.write([row()])
    backend.advance(500)
    assert 499.9 < (await records.latest("chat")).age < 600
    await records.write([row(revision=2)])
    assert 0 <= (await records.active())[0].age < 100


async def test_pruning_goes_by_when_a_run_ended_and_spares_active_ones(backend, records):
    await records.write([row("long"), row("short", state="completed"), row("going", None)])
    backend.advance(1000)
    await records.write([row("long", state="completed"), row("short", state="completed")])
    assert await records.prune(2000) == 0
    assert await records.prune(500) == 1
    assert await overview(records) == [row("long", state="completed"), row("going", None)]


async def test_a_store_can_be_closed_twice_and_used_again(records):
    await records.write([row()])
    await records.close()
    await records.close()
    assert await records.latest("chat") == row()


async def test_hundreds_of_calls_at_once_each_get_their_own_answer(records):
    rows = [row(f"run{n}", f"chat{n}") for n in range(200)]
    await records.write(rows)
    assert await asyncio.gather(*(records.latest(each.session) for each in rows)) == rows
