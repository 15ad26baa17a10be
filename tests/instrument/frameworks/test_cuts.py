"""In real frameworks, a turn goes on after a model call or a tool has been cut."""

import asyncio
import subprocess
import threading
from contextlib import nullcontext, suppress

import pytest

from examples.model_server import REPLY
from stallwatch import Interrupted, Limits, current
from tests.instrument.clients import chat, close_litellm, in_sdk_group
from tests.instrument.test_cuts import stall
from tests.support import kinds, turns, until

pytestmark = [in_sdk_group, pytest.mark.usefixtures("instrumented")]


@pytest.fixture
def supervisor(make):
    return make(first_token_timeout=10, call_idle_timeout=10, tool_idle_timeout=10)


def langchain_model(client):
    from langchain_openai import ChatOpenAI

    # LangChain's default client is shared, and would keep its connection open after the test.
    return ChatOpenAI(
        model="m", api_key="unused", root_async_client=client, async_client=client.chat.completions
    )


def pydantic_model(client):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))


@pytest.fixture
async def client(server):
    import openai

    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="x", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "agents"])
async def test_the_model_is_told_of_a_cut_tool(supervisor, clock, server, client, framework):
    entered, prompt = [], "model:tool=search"

    async def search() -> str:
        """Search."""
        entered.append(True)
        await asyncio.Event().wait()

    if framework == "langchain":
        from langchain.agents import create_agent

        agent = create_agent(langchain_model(client), [search])
        run = supervisor.start(agent.ainvoke, {"messages": chat(prompt)})
    elif framework == "pydantic_ai":
        from pydantic_ai import Agent

        run = supervisor.start(Agent(pydantic_model(client), tools=[search]).run, prompt)
    else:
        import agents

        model = agents.OpenAIChatCompletionsModel("m", client)
        agent = agents.Agent("a", model=model, tools=[agents.function_tool(search)])
        config = agents.RunConfig(tracing_disabled=True)
        run = supervisor.start(lambda: agents.Runner.run(agent, prompt, run_config=config))
    await until(lambda: entered)
    await clock.advance(10)
    outcome = await asyncio.wait_for(run.wait(), 30)
    assert outcome.ok
    assert "search stalled" in str(server.requests[-1].body["messages"][-1])
    assert "tool search: failed after 10 s" in outcome.activity.trail


@pytest.mark.parametrize("stopped", [True, False], ids=["its process was stopped", "it was not"])
@pytest.mark.parametrize("has_a_span", [False, True])
async def test_a_langchain_tool_that_returns_after_a_cut(
    supervisor, clock, events, stopped, has_a_span
):
    from langchain_core.tools import tool

    entered, may_end = [], threading.Event()

    @tool
    def export() -> str:
        """Export the rows."""
        with (
            current().tool("dump") if has_a_span else nullcontext(),
            subprocess.Popen(["sleep", "60"]) if stopped else nullcontext(),
        ):
            entered.append(True)
            may_end.wait(60)
        return "3 rows"

    call = {"type": "tool_call", "name": "export", "args": {}, "id": "1"}
    run = supervisor.start(export.invoke, call, limits=Limits(interrupt_grace=0))
    await until(lambda: entered)
    await clock.advance(10)
    may_end.set()
    message = (await asyncio.wait_for(run.wait(), 30)).value
    assert "stalled" in kinds(events)
    assert message.status == ("error" if stopped else "success")
    assert ("export stalled" if stopped else "3 rows") in message.content


async def test_a_langchain_tool_is_not_failed_for_a_cut_that_it_got_over(
    supervisor, clock, server, connect
):
    from langchain_core.tools import tool

    ask, has_retried, may_end = connect("requests").ask, threading.Event(), threading.Event()

    @tool
    def report() -> str:
        """Write the report."""
        with suppress(OSError):
            ask("model:silent")
        has_retried.set()
        may_end.wait(60)
        return "3 rows"

    call = {"type": "tool_call", "name": "report", "args": {}, "id": "1"}
    run = supervisor.start(report.invoke, call, limits=Limits(first_token_timeout=1))
    await until(lambda: server.stalls)
    await clock.advance(1)
    await until(has_retried.is_set)
    await clock.advance(10)
    may_end.set()
    assert (await asyncio.wait_for(run.wait(), 30)).value.content == "3 rows"


async def test_an_interrupted_tool_is_no_fatal_error_to_openai_agents(make, clock, client):
    import agents

    entered, errors = [], []

    async def search() -> str:
        """Search."""
        entered.append(waiting := asyncio.Future())
        await waiting

    model = agents.OpenAIChatCompletionsModel("m", client)
    agent = agents.Agent("a", model=model, tools=[agents.function_tool(search)])
    config = agents.RunConfig(tracing_disabled=True)
    asyncio.get_running_loop().set_exception_handler(lambda _, details: errors.append(details))
    run = make().start(lambda: agents.Runner.run(agent, "model:tool=search", run_config=config))
    await until(lambda: entered)
    entered[0].set_exception(Interrupted())  # As when a tool's thread beats the cancellation.
    run.cancel()
    await run.wait()
    await turns()
    assert errors == []


@pytest.mark.parametrize("retry", ["with_fallbacks", "FallbackModel", "stamina", "Router"])
async def test_a_retry_answers_after_a_stall(
    supervisor, clock, server, client, closing, retry, monkeypatch
):
    prompts = iter(["model:hang" if retry == "stamina" else "model:silent", "hello"])
    monkeypatch.setattr("examples.model_server.read_turn", lambda _: (next(prompts), 0))
    if retry == "with_fallbacks":
        ask = langchain_model(client).with_fallbacks([langchain_model(client)]).ainvoke
    elif retry == "FallbackModel":
        from pydantic_ai import Agent
        from pydantic_ai.models.fallback import FallbackModel

        ask = Agent(FallbackModel(pydantic_model(client), pydantic_model(client))).run
    elif retry == "Router":
        params = {"model": "openai/m", "api_base": server.base_url, "api_key": "unused"}
        models = [{"model_name": name, "litellm_params": params} for name in ("main", "spare")]
        litellm = pytest.importorskip("litellm")
        closing.push_async_callback(close_litellm)
        router = litellm.Router(models, fallbacks=[{"main": ["spare"]}], num_retries=0)

        async def ask(prompt):
            return await router.acompletion("main", chat(prompt))
    else:
        import httpx2
        import openai
        import stamina

        @stamina.retry(on=(httpx2.TimeoutException, openai.APITimeoutError), attempts=2)
        async def ask(prompt):
            create = client.chat.completions.create
            stream = await create(model="m", messages=chat(prompt), stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    assert REPLY in str((await stall(supervisor.start(ask, "hello"), clock, server)).value)
