"""A gateway for one framework, run in that framework's venv by framework_trials.py.

Each agent is made as its own docs say, with streaming on and with nothing of stallwatch's.

    python framework_gateway.py FRAMEWORK BASE_URL IDLE_TIMEOUT RESULT_FILE
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import stallwatch


def smolagents(url):
    from smolagents import CodeAgent, OpenAIServerModel

    model = OpenAIServerModel("m", api_base=url, api_key="unused")
    return lambda prompt: CodeAgent([], model, stream_outputs=True, verbosity_level=-1).run(prompt)


def agno(url):
    from agno.agent import Agent
    from agno.models.openai.like import OpenAILike

    agent = Agent(model=OpenAILike(id="m", base_url=url, api_key="unused"), telemetry=False)
    return lambda prompt: "".join(event.content or "" for event in agent.run(prompt, stream=True))


def strands(url):
    from strands import Agent
    from strands.models.openai import OpenAIModel

    model = OpenAIModel(client_args={"base_url": url, "api_key": "unused"}, model_id="m")
    return lambda prompt: Agent(model=model, callback_handler=None)(prompt)


def google_adk(url):
    from google.adk.agents import Agent
    from google.adk.agents.run_config import RunConfig, StreamingMode
    from google.adk.models.lite_llm import LiteLlm
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, Part

    model = LiteLlm("openai/m", api_base=url, api_key="unused")
    runner = InMemoryRunner(Agent(name="assistant", model=model), app_name="gateway")

    async def ask(prompt):
        session = await runner.session_service.create_session(app_name="gateway", user_id="user")
        events = runner.run_async(
            user_id="user",
            session_id=session.id,
            new_message=Content(role="user", parts=[Part(text=prompt)]),
            run_config=RunConfig(streaming_mode=StreamingMode.SSE),
        )
        return [event async for event in events][-1].content.parts[0].text

    return ask


def autogen(url):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    can = dict.fromkeys(["vision", "function_calling", "json_output", "structured_output"], False)
    client = OpenAIChatCompletionClient(
        model="m", base_url=url, api_key="unused", model_info={**can, "family": "unknown"}
    )

    async def ask(prompt):
        agent = AssistantAgent("assistant", client, model_client_stream=True)
        return (await agent.run(task=prompt)).messages[-1].content

    return ask


def llama_index(url):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    model = OpenAILike(
        model="m",
        api_base=url,
        api_key="unused",
        is_chat_model=True,
        is_function_calling_model=True,
    )

    async def ask(prompt):
        return await FunctionAgent(llm=model).run(prompt)

    return ask


def crewai(url):
    from crewai import LLM, Agent, Crew, Task

    model = LLM(model="openai/gpt-4o", base_url=url, api_key="unused", stream=True)

    def ask(prompt):
        agent = Agent(role="assistant", goal="Answer", backstory="None", llm=model)
        task = Task(description=prompt, expected_output="An answer", agent=agent)
        return Crew(agents=[agent], tasks=[task], tracing=False).kickoff()

    return ask


def dspy(url):
    import dspy

    dspy.configure(lm=dspy.LM("openai/m", "chat", api_base=url, api_key="unused", cache=False))
    program = dspy.streamify(dspy.Predict("question -> answer"))

    async def ask(prompt):
        return [each async for each in program(question=prompt)][-1].answer

    return ask


async def main(framework, url, idle_timeout, result_file):
    stallwatch.instrument()
    agent = globals()[framework.replace("-", "_")](url)
    idle, seen = float(idle_timeout), {}
    limits = stallwatch.Limits(idle_timeout=idle, progress_timeout=2 * idle)
    prompts = {"healthy": f"model:slow={3 * idle}", "pings": "model:pings", "next": "Hello"}
    async with stallwatch.Supervisor(stallwatch.Settings(interrupt_grace=20)) as supervisor:
        await supervisor.run(agent, "Hello")  # A first turn loads much, which takes its time.
        for name, prompt in prompts.items():
            outcome = await supervisor.run(agent, prompt, limits=limits)
            seen[name] = {
                "ending": [outcome.state, outcome.reason],
                "text": str(outcome.value if outcome.ok else outcome.error or ""),
                "message": outcome.message,
                "liveness": outcome.liveness,
                "left_running": outcome.left_running,
                "ended_at": time.monotonic(),
            }
            if name == "pings":
                await asyncio.sleep(idle)  # Long enough for a retry to show.
    Path(result_file).write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
