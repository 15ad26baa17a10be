"""The snippets of docs/migrating.md, as written."""

import asyncio
import re
import threading

import pytest

import stallwatch
from stallwatch import RunError
from tests.support import ROOT, hang, until

PAGE = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
WAIT_FOR_BEFORE, WAIT_FOR_AFTER, CEILING, POLL_BEFORE, POLL_AFTER = SNIPPETS


class Chat:
    def __init__(self, id=1):
        self.id = id
        self.sent = []

    async def send(self, text):
        self.sent.append(text)


class Agent:
    """Answers "hello", and otherwise blocks until it is interrupted."""

    def __init__(self, clock):
        self.clock = clock
        self.active_at = clock.now()
        self.interrupts = []
        self.blocked = False
        self.freed = threading.Event()

    def chat(self, text):
        if text != "hello":
            self.blocked = True
            self.freed.wait()
        return "Hi"

    def get_activity_summary(self):
        idle = self.clock.now() - self.active_at
        return {"seconds_since_activity": idle, "current_tool": "terminal"}

    def interrupt(self, reason):
        self.interrupts.append(reason)
        self.freed.set()


@pytest.fixture
def agents():
    built = []
    yield built
    for agent in built:
        agent.freed.set()


@pytest.fixture
def load(make, clock, agents, monkeypatch, tmp_path):
    """Runs snippets on the manual clock, with the two names that they leave to the reader."""

    async def stream(text):
        if text == "hang":
            await hang()
        if text == "fail":
            raise TimeoutError("the agent's own")
        for delta in "Hi" if text == "hello" else text:
            if text != "hello":
                await clock.sleep("9m")
            yield delta

    def build_agent():
        agents.append(agent := Agent(clock))
        return agent

    def load(*snippets):
        names = {"stream": stream, "build_agent": build_agent}
        for snippet in snippets:
            exec(snippet, names)
        return names

    (tmp_path / "config.yaml").write_text("model: any\nagent:\n  gateway_timeout: 60\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stallwatch, "Supervisor", make)
    return load


@pytest.mark.parametrize(
    "snippet",
    [WAIT_FOR_BEFORE, WAIT_FOR_AFTER, POLL_BEFORE, POLL_AFTER],
    ids=["wait_for before", "wait_for after", "poll before", "poll after"],
)
async def test_a_quick_agent_gives_the_same_answer_before_and_after(load, snippet):
    await load(snippet)["on_message"](chat := Chat(), "hello")
    assert chat.sent == ["Hi"]


async def test_an_agent_that_streams_outlives_the_old_timeout(load, clock):
    handler = asyncio.create_task(load(WAIT_FOR_AFTER)["on_message"](chat := Chat(), "long"))
    await clock.advance("36m")
    await handler
    assert chat.sent == ["long"]


async def test_a_silent_agent_ends_at_the_old_timeout_and_the_next_message_waits(load, clock):
    on_message, chat = load(WAIT_FOR_AFTER)["on_message"], Chat()
    handlers = asyncio.gather(on_message(chat, "hang"), on_message(chat, "hello"))
    await clock.advance(599)
    assert chat.sent == []
    await clock.advance(1)
    await handlers
    assert "timed out after 10 min" in chat.sent[0]
    assert chat.sent[1:] == ["Hi"]


async def test_the_ceiling_raises_timeout_error_for_an_agent_that_is_still_working(load, clock):
    asking = asyncio.create_task(load(WAIT_FOR_AFTER, CEILING)["ask"]("a very long answer"))
    await clock.advance("2h")
    assert asking.done()
    with pytest.raises(TimeoutError, match="total time limit of 1 h"):
        await asking


async def test_the_agents_own_timeout_error_is_not_taken_for_the_ceiling(load):
    ask = load(WAIT_FOR_AFTER, CEILING)["ask"]
    assert await ask("hello") == "Hi"
    with pytest.raises(RunError) as raised:
        await ask("fail")
    assert str(raised.value.__cause__) == "the agent's own"


async def test_a_followed_agent_is_stopped_only_when_idle_for_the_old_setting(load, clock, agents):
    handler = asyncio.create_task(load(POLL_AFTER)["on_message"](chat := Chat(), "work"))
    [agent] = await until(lambda: [agent for agent in agents if agent.blocked])
    for _ in range(4):
        await clock.advance(20)
        agent.active_at = clock.now()
    assert (chat.sent, agent.interrupts) == ([], [])

    await clock.advance(62)
    await handler
    warning, message = chat.sent
    assert "no activity for" in warning
    assert 'stuck on the tool "terminal"' in message
    assert "agent.gateway_timeout in config.yaml" in message
    assert agent.interrupts == ["Execution timed out (inactivity)"]


async def test_a_hang_before_the_agent_exists_ends_at_the_old_variable(load, clock, monkeypatch):
    monkeypatch.setenv("HERMES_AGENT_TIMEOUT", "20")
    names, freed = load(POLL_AFTER), threading.Event()
    names["build_agent"] = lambda: freed.wait() and Agent(clock)
    handler = asyncio.create_task(names["on_message"](chat := Chat(), "hello"))
    try:
        await clock.advance(25)
        await handler
    finally:
        freed.set()
    assert "timed out after 20 s" in chat.sent[-1]
    assert "HERMES_AGENT_TIMEOUT" in chat.sent[-1]


async def test_hung_agents_block_no_other_and_are_interrupted_with_their_handlers(load, agents):
    on_message, count = load(POLL_AFTER)["on_message"], 40  # The default executor has at most 32.
    handlers = [asyncio.create_task(on_message(Chat(n), "work")) for n in range(count)]
    await until(lambda: sum(agent.blocked for agent in agents) == count)
    await on_message(chat := Chat(count), "hello")
    assert chat.sent == ["Hi"]

    for handler in handlers:
        handler.cancel()
    await until(lambda: all(agent.interrupts for agent in agents[:count]))
    assert [agent.interrupts for agent in agents] == [["Stop requested"]] * count + [[]]
