"""Each file of examples/glue in its real host, from benchmarks/gateways/install.sh."""

import pytest

from benchmarks.gateways.chats import opened, until
from tests.agents import loopback

pytestmark = pytest.mark.skipif(not loopback.available(), reason="needs a network namespace")

LIMIT = 8
PATIENCE = 120


def gateway(host, home):
    return opened(host, LIMIT, {"idle_timeout": LIMIT}, home, as_shipped=True)


@pytest.mark.parametrize(
    ("host", "hint"), [("nanobot", "/new"), ("hermes", "/reset"), ("langgraph", "again to retry")]
)
async def test_a_stuck_tool_is_explained_in_the_hosts_terms_and_the_chat_goes_on(
    tmp_path, host, hint
):
    async with gateway(host, tmp_path) as chats:
        await chats.ask("a", "script:hung_tool", PATIENCE)
        assert hint in chats.find("a", "timed out").text
        await chats.ask("a", "script:next", PATIENCE)
        assert chats.find("a", "answer-to-next")


async def test_nanobots_reset_command_does_not_cancel_itself(tmp_path):
    async with gateway("nanobot", tmp_path) as chats:
        await chats.ask("a", "script:hello", PATIENCE)
        assert await chats.ask("a", "/new", PATIENCE)
        assert "new" in chats.shown[-1].text.lower()


async def test_a_reminder_that_times_out_does_not_hold_up_nanobots_scheduler(tmp_path):
    async with gateway("nanobot", tmp_path) as chats:
        await chats.ask("a", "script:remind_to_hang", PATIENCE)
        assert await until(lambda: chats.find("a", "timed out"), PATIENCE)
        await chats.ask("b", "script:remind", PATIENCE)
        assert await until(lambda: chats.find("b", "answer-to-reminder"), PATIENCE)


async def test_a_follow_up_that_hermes_runs_inside_a_turn_may_outlast_the_limit(tmp_path):
    async with gateway("hermes", tmp_path) as chats:
        chats.say("a", "script:neighbour")
        await until(lambda: "neighbour" in chats.model.answering_since, PATIENCE)
        await chats.ask("a", "script:slow", PATIENCE)
        assert chats.find("a", "answer-to-slow")
        assert not chats.find("a", "timed out")
