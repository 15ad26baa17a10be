"""What one delta is worth to a framework's integration, with the provider's real client."""

import asyncio
import json
import queue

import pytest

from examples.model_server import Handler, ModelServer
from stallwatch.integrations import http
from tests.integrations.frameworks import langchain_model

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them


def chat(delta, tokens=None):
    usage = tokens and {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}
    event = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    event |= {"choices": [{"index": 0, "delta": delta}], "usage": usage}
    return f"data: {json.dumps(event)}\n\n"


def claude(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def thinking(kind="thinking_delta", **fields):
    return claude("content_block_delta", index=0, delta={"type": kind, **fields})


def arguments(text, **function):
    call = {"index": 0, "id": "call", "function": {"arguments": text, **function}}
    return chat({"tool_calls": [call]})


MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
THINKING = (
    claude("message_start", message=MESSAGE | {"usage": {"input_tokens": 1, "output_tokens": 1}})
    + claude("content_block_start", index=0, content_block={"type": "thinking", "thinking": ""})
    + thinking(thinking="Well")
)
TEXT = chat({"role": "assistant", "content": "Well"}, tokens=5)
CALL = arguments("{", name="search")
HIDDEN = thinking(thinking="", estimated_tokens=50)
SIGNATURE = thinking("signature_delta", signature="c2lnbmVk")


class Scripted(Handler):
    """Sends whatever the test puts in the server's `events`, until `None`."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.begin(200, "text/event-stream")
        for event in iter(self.server.events.get, None):
            self.write(event)
        self.close_connection = True


@pytest.fixture
def server():
    with ModelServer(handler=Scripted) as server:
        server.events = queue.SimpleQueue()
        yield server
        server.events.put(None)


@pytest.fixture
def agents(server, client, closing):
    """Each gives a function of a prompt."""

    def langchain_openai():
        from stallwatch.integrations.langchain import instrument

        return instrument(langchain_model(client, stream=True)).ainvoke

    def langchain_anthropic():
        from langchain_anthropic import ChatAnthropic

        from stallwatch.integrations.langchain import instrument

        options = {"base_url": server.url, "api_key": "unused", "max_tokens": 9}
        return instrument(ChatAnthropic(model="m", streaming=True, **options)).ainvoke

    def pydantic_ai(wrap=lambda client: client):
        from anthropic import AsyncAnthropic
        from pydantic_ai import Agent
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        from stallwatch.integrations.pydantic_ai import instrument

        anthropic = wrap(AsyncAnthropic(base_url=server.url, api_key="unused"))
        closing.push_async_callback(anthropic.close)
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=anthropic))
        return Agent(model, capabilities=[instrument()]).run

    return {
        "langchain_openai": langchain_openai,
        "langchain_anthropic": langchain_anthropic,
        "pydantic_ai": pydantic_ai,
        "pydantic_ai with http": lambda: pydantic_ai(http.instrument),
    }


async def settle():
    """The framework may be a few turns of the loop behind its client."""
    for _ in range(100):
        await asyncio.sleep(0)


CASES = {
    "empty text": ("langchain_openai", TEXT, chat({"content": ""}), False),
    "a rising count": ("langchain_openai", TEXT, chat({}, tokens=6), True),
    "the same count": ("langchain_openai", TEXT, chat({}, tokens=5), False),
    "arguments": ("langchain_openai", CALL, arguments('"a"'), True),
    "empty arguments": ("langchain_openai", CALL, arguments(""), False),
    "hidden thinking": ("langchain_anthropic", THINKING, HIDDEN, True),
    "empty thinking": ("langchain_anthropic", THINKING, thinking(thinking=""), False),
    "a signature": ("langchain_anthropic", THINKING, SIGNATURE, True),
    "pydantic_ai, hidden thinking": ("pydantic_ai", THINKING, HIDDEN, True),
    "pydantic_ai, a signature": ("pydantic_ai", THINKING, SIGNATURE, True),
    "both, hidden thinking": ("pydantic_ai with http", THINKING, HIDDEN, True),
    "both, empty thinking": ("pydantic_ai with http", THINKING, thinking(thinking=""), False),
}


@pytest.mark.parametrize(("agent", "opening", "delta", "is_progress"), CASES.values(), ids=CASES)
async def test_only_a_delta_that_shows_work_is_progress(
    bench, agents, agent, opening, delta, is_progress
):
    run = bench.start(agents[agent](), "hello")
    await bench.reach(run, lambda: run.activity.api_call_count)
    await bench.clock.advance(1)
    bench.server.events.put(opening)
    await bench.reach(run, lambda: run.activity.seconds_since_progress == 0)
    await settle()
    await bench.clock.advance(1)
    bench.server.events.put(delta)
    await bench.reach(run, lambda: run.activity.seconds_since_activity == 0)
    await settle()
    assert (run.activity.seconds_since_progress == 0) is is_progress
