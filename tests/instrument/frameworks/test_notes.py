"""The notes for the model reach it with a tool's result, and change nothing else."""

import itertools
import json

import pytest

from examples.model_server import REPLY, Request
from stallwatch import Limits
from tests.instrument.frameworks.strict_model import tool_results
from tests.integrations import frameworks
from tests.integrations.servers import PacedHandler

pytestmark = [pytest.mark.xdist_group("sdks"), pytest.mark.usefixtures("instrumented")]

every_framework = pytest.mark.parametrize(
    "framework", ["langchain", "pydantic_ai", "openai_agents"]
)
SEARCH = "model:tool=search {} "
LATE = "\n\nAt most 20 s of this turn's time is left. Finish now with what you have."
HURRIED = Limits(total_timeout=100, idle_timeout=0)


@pytest.fixture
def slow_search(bench):
    """Its second call takes the turn past 80% of its time."""
    calls = itertools.count(1)

    async def search():
        """Search the web."""
        if (number := next(calls)) == 2:
            await bench.clock.advance(85)
        return {"hits": number}

    return search


@every_framework
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_note_is_added_to_one_result_and_stays(
    bench, client, slow_search, framework, stream
):
    ask = getattr(frameworks, framework)(client, slow_search, stream, wired=stream)
    assert (await bench.run(ask, SEARCH * 3, limits=HURRIED)).value == REPLY
    first, second, third = tool_results(bench.server)
    assert (second, third) == (first.replace("1", "2") + LATE, first.replace("1", "3"))
    *_, before, last = (request.body["messages"] for request in bench.server.requests)
    assert last[:-2] == before


@pytest.mark.parametrize(
    ("framework", "same_ids"),
    [("langchain", False), ("langchain", True), ("pydantic_ai", False), ("openai_agents", False)],
)
async def test_a_model_that_repeats_itself_is_told_once_and_still_stopped(
    bench, client, framework, same_ids, monkeypatch
):
    if same_ids:
        monkeypatch.setattr(bench.server, "_numbers", itertools.repeat(1))
    calls = []

    async def search() -> str:
        """Search the web."""
        calls.append(True)
        await bench.clock.advance(0)
        return "found"

    ask = getattr(frameworks, framework)(client, search, False, wired=False)
    outcome = await bench.run(ask, SEARCH * 9, limits=Limits(repeat_limit=6))
    assert (outcome.reason, len(calls)) == ("repetition", 7)
    told = [result != "found" for result in tool_results(bench.server)]
    assert told[:6] == [False, False, False, True, False, False]
    assert "You have repeated" in tool_results(bench.server)[3]


async def test_langchain_keeps_the_result_as_it_is(bench, client, slow_search):
    from langchain.agents import create_agent

    agent = create_agent(frameworks.langchain_model(client, False), [slow_search])
    state = (await bench.run(agent.ainvoke, {"messages": [SEARCH * 2]}, limits=HURRIED)).value
    assert tool_results(bench.server)[-1].endswith(LATE)
    assert json.loads(state["messages"][-2].content) == {"hits": 2}


async def test_pydantic_ai_keeps_the_result_as_it_is(bench, client, slow_search):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    outcome = await bench.run(Agent(model, tools=[slow_search]).run, SEARCH * 2, limits=HURRIED)
    assert tool_results(bench.server)[-1].endswith(LATE)
    assert outcome.value.all_messages()[-2].parts[0].content == {"hits": 2}


async def test_openai_agents_keeps_the_result_as_it_is(bench, client, slow_search):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

    model = OpenAIChatCompletionsModel("m", client)
    agent = Agent("a", model=model, tools=[function_tool(slow_search)])
    outcome = await bench.run(Runner.run, agent, SEARCH * 2, limits=HURRIED)
    assert tool_results(bench.server)[-1].endswith(LATE)
    assert outcome.value.to_input_list()[-2]["output"] == "{'hits': 2}"


@pytest.mark.parametrize("framework", ["langchain", "openai_agents"])
async def test_a_result_in_blocks_gets_one_more(bench, client, framework):
    async def search():
        """Search the web."""
        await bench.clock.advance(85)
        return [{"type": "text", "text": "found"}]

    ask = getattr(frameworks, framework)(client, search, False, wired=False)
    await bench.run(ask, SEARCH, limits=HURRIED)
    assert [block["text"] for block in tool_results(bench.server)[0]] == ["found", LATE]


@every_framework
async def test_a_cut_tools_error_has_the_note_too(bench, client, framework):
    began = []

    async def search():
        """Search the web."""
        began.append(True)
        await bench.clock.sleep(999)

    ask = getattr(frameworks, framework)(client, search, False, wired=False)
    run = bench.start(ask, SEARCH, limits=Limits(total_timeout=100, tool_idle_timeout=85))
    await bench.reach(run, lambda: began)
    await bench.clock.advance(85)
    assert (await bench.outcome(run)).ok
    (result,) = tool_results(bench.server)
    assert "stalled" in result
    assert LATE.strip() in result


class StoredConversation(PacedHandler):
    """The Responses API, which asks for `search` three times."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        n = self.server.record(Request(self.path, body, "", self.client_address))
        item = {"type": "function_call", "call_id": f"c{n}", "name": "search", "arguments": "{}"}
        if n > 3:
            text = {"type": "output_text", "text": REPLY, "annotations": []}
            item = {"type": "message", "role": "assistant", "content": [text]}
        self.begin(200, "application/json")
        item |= {"id": f"item{n}", "status": "completed"}
        self.end(json.dumps({"id": f"r{n}", "status": "completed", "output": [item]}))


async def test_a_stored_conversation_gets_each_result_once(bench, client, slow_search):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    bench.server.RequestHandlerClass = StoredConversation
    agent = Agent("a", model=OpenAIResponsesModel("m", client), tools=[function_tool(slow_search)])
    await bench.run(lambda: Runner.run(agent, "go", previous_response_id="r0"), limits=HURRIED)
    sent = [[item["output"] for item in each.body["input"]] for each in bench.server.requests[1:]]
    assert sent == [["{'hits': 1}"], ["{'hits': 2}" + LATE], ["{'hits': 3}"]]


async def test_pydantic_ai_adds_a_note_to_a_request_for_a_retry(bench, client):
    from pydantic_ai import ModelRetry

    async def search():
        """Search the web."""
        await bench.clock.advance(85)
        raise ModelRetry("no hits")

    ask = frameworks.pydantic_ai(client, search, False, wired=False)
    await bench.run(ask, SEARCH, limits=HURRIED)
    assert LATE.strip() in tool_results(bench.server)[0]
