"""The frameworks under `stallwatch.instrument()`. tests/integrations has LangGraph's own work."""

import asyncio
import contextlib
import threading

import pytest

import stallwatch
from examples.model_server import REPLY
from stallwatch import current
from stallwatch.integrations import http
from tests.integrations import frameworks
from tests.integrations.driving import STEP, until
from tests.support import run_script

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

ALL = ["langchain", "pydantic_ai", "openai_agents"]
SEARCH = "model:tool=search {}"
STEPS = ["API call: done", "tool search: done", "API call: done"]


async def search() -> str:
    """Search the web."""
    return "found"


@pytest.fixture
def build(client):
    def build(framework, *, search=search, stream=False, wired=False, **options):
        return getattr(frameworks, framework)(client, search, stream, wired=wired, **options)

    return build


def steps(outcome):
    return [entry.partition(" in ")[0] for entry in outcome.activity.trail]


@pytest.mark.parametrize("framework", ALL)
@pytest.mark.parametrize("beside", ["nothing", "its integration", "http"])
async def test_everything_counts_once(bench, build, client, instrumented, framework, beside):
    if beside == "http":
        http.instrument(client)
    ask = build(framework, wired=beside == "its integration")
    for outcome in await asyncio.gather(*(bench.run(ask, SEARCH) for _ in range(2))):
        assert outcome.value == REPLY
        assert steps(outcome) == STEPS


@pytest.mark.parametrize("framework", ["langchain", "openai_agents"])
async def test_a_slow_stream_completes_as_one_call(bench, build, instrumented, framework):
    outcome = await bench.work_slowly(bench.start(build(framework, stream=True), "model:slow=1"))
    assert outcome.value.endswith("9 done.")
    assert steps(outcome) == ["API call: done"]


@pytest.mark.parametrize("framework", ALL)
async def test_pings_end_for_lack_of_progress(bench, build, instrumented, framework):
    outcome = await bench.keep_pinging(bench.start(build(framework), "model:pings"))
    assert outcome.reason == "progress"
    assert outcome.liveness == "exited"
    assert outcome.activity.api_call_count == 1


@pytest.mark.parametrize("framework", ALL)
async def test_calls_that_keep_failing_are_not_progress(bench, build, instrumented, framework):
    ask = build(framework)

    async def agent():
        for _ in range(10):
            with contextlib.suppress(Exception):
                await ask("model:error=400")
            await bench.clock.advance(STEP)

    assert (await bench.run(agent)).reason == "progress"


@pytest.mark.parametrize("framework", ALL)
async def test_a_hung_tool_of_an_agent_that_was_made_earlier_is_named(
    bench, build, closing, framework
):
    began = []

    async def search() -> str:
        """Search the web."""
        began.append(None)
        await asyncio.Event().wait()

    ask = build(framework, search=search)
    closing.callback(stallwatch.instrument())
    outcome = await bench.time_out(bench.start(ask, SEARCH), lambda: began)
    assert outcome.activity.current_tool == "search"
    assert outcome.liveness == "exited"


@pytest.mark.parametrize("framework", ALL)
async def test_the_requests_are_the_same_as_without_it(bench, build, client, closing, framework):
    sent = []

    async def record(request):
        sent.append((request.headers.raw, request.content.replace(b"call_3", b"call_1")))

    client._client.event_hooks["request"].append(record)
    ask = build(framework)
    await bench.run(ask, SEARCH)
    closing.callback(stallwatch.instrument())
    await bench.run(ask, SEARCH)
    assert sent[2:] == sent[:2]
    assert not any(request.body.get("stream") for request in bench.server.requests)


@pytest.mark.parametrize("framework", ALL)
async def test_outside_a_run_the_agent_works_as_before(build, instrumented, framework):
    assert await build(framework)(SEARCH) == REPLY


@pytest.mark.parametrize("framework", ALL)
async def test_after_undo_nothing_is_heard(bench, build, instrumented, framework):
    ask = build(framework)
    await bench.run(ask, SEARCH)
    instrumented()
    assert steps(await bench.run(ask, SEARCH)) == []


async def test_pydantic_ai_keeps_streaming_for_its_own_integration(bench, build, instrumented):
    await bench.run(build("pydantic_ai", wired=True, stream=True), "hello")
    assert bench.server.requests[0].body["stream"]


async def test_pydantic_ai_keeps_the_capabilities_of_the_call(bench, instrumented):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import AbstractCapability

    heard = []

    class Mine(AbstractCapability):
        async def before_run(self, ctx):
            heard.append("before_run")

    outcome = await bench.run(lambda: Agent("test").run("hello", capabilities=[Mine()]))
    assert heard == ["before_run"]
    assert outcome.activity.api_call_count == 1


async def test_openai_agents_still_calls_your_hooks(bench, build, instrumented):
    from agents.lifecycle import RunHooksBase

    heard = []

    class Mine(RunHooksBase):
        async def on_tool_end(self, context, agent, tool, result):
            heard.append(result)

    outcome = await bench.run(build("openai_agents", hooks=Mine()), SEARCH)
    assert heard == ["found"]
    assert steps(outcome) == STEPS


async def test_openai_agents_hears_an_agent_that_is_a_tool_and_asks_for_approval(
    bench, client, instrumented
):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

    model = OpenAIChatCompletionsModel("m", client)
    inner = Agent(name="b", model=model, tools=[function_tool(search, needs_approval=True)])
    outer = Agent(name="a", model=model, tools=[inner.as_tool("ask", "Ask.")])
    prompt = 'model:tool=ask {"input": "model\\u003atool=search"}'
    outcome = await bench.run(Runner.run, outer, prompt)
    assert len(outcome.value.interruptions) == 1
    assert steps(outcome) == ["API call: done", "API call: done", "tool ask: done"]


async def test_langchain_still_calls_your_callbacks_and_leaves_your_manager_alone(
    bench, client, instrumented
):
    from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler

    heard = []

    class Mine(BaseCallbackHandler):
        def on_llm_end(self, *args, **kwargs):
            heard.append("end")

    manager = AsyncCallbackManager([mine := Mine()])
    model = frameworks.langchain_model(client, stream=False)
    outcome = await bench.run(model.ainvoke, "hello", {"callbacks": manager})
    assert heard == ["end"]
    assert manager.handlers == [mine]
    assert steps(outcome) == ["API call: done"]


async def test_a_model_call_that_the_agent_gave_up_on_is_closed(bench, client, instrumented):
    model = frameworks.langchain_model(client, stream=False)

    async def agent():
        task = asyncio.create_task(model.ainvoke("model:silent"))
        await until(lambda: bench.server.stalls)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0)
        return current().snapshot().trail

    (entry,) = (await bench.run(agent)).value
    assert entry.startswith("API call: failed")


async def test_a_tool_in_a_plain_thread_is_not_the_runs(bench, instrumented):
    """The thread may be a library's worker, and the tool another run's."""
    from langchain_core.tools import tool

    @tool
    def look() -> str:
        """Look around."""

    def agent():
        thread = threading.Thread(target=look.invoke, args=[{}])
        thread.start()
        thread.join()

    assert steps(await bench.run(agent)) == []


def test_each_framework_is_hooked_in_the_middle_of_its_own_import():
    """A hook that imports too much of its library fails here, with a line in the log."""
    source = """
        import stallwatch
        stallwatch.instrument()
        import langchain_core.language_models.chat_models, langgraph.graph
        import agents, mcp.client.session, pydantic_ai
        from stallwatch import _patching
        hooked = [
            langchain_core.callbacks.CallbackManager.configure,
            langgraph.runtime.Runtime.override,
            agents.run.validate_run_hooks,
            mcp.client.session.ClientSession.call_tool,
            pydantic_ai.Agent.iter,
        ]
        print([function.__code__.co_filename == _patching.__file__ for function in hooked])
    """
    assert run_script(source) == f"{[True] * 5}\n"


async def test_a_model_call_whose_request_goes_out_from_a_plain_thread_counts_once(
    bench, instrumented
):
    import openai
    from langchain_core.language_models import LLM

    def ask():
        with openai.OpenAI(base_url=bench.server.base_url, api_key="unused") as client:
            client.chat.completions.create(
                model="any", messages=[{"role": "user", "content": "hi"}]
            )

    def in_a_thread(prompt):
        (thread := threading.Thread(target=ask)).start()
        thread.join()
        return "done"

    class Threaded(LLM):
        _llm_type = property(lambda self: "threaded")

        def _call(self, prompt, stop=None, **more):
            return in_a_thread(prompt)

    outcome = await bench.run(Threaded().invoke, "hi")
    assert len(bench.server.requests) == 1
    assert outcome.activity.api_call_count == 1
