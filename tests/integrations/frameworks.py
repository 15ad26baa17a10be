"""The same agent in each framework: a real model client, and one tool called `search`.

Each builder takes the client, the tool's body and whether to stream, and gives an async function
from a prompt to the reply. With `wired=False` the agent is not given to its integration.
"""


def langchain_model(client, stream):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="m",
        api_key="unused",
        base_url=str(client.base_url),
        http_async_client=client._client,
        max_retries=0,
        # `streaming=False` would keep a handler from turning streaming on, and so hide one.
        **({"streaming": True} if stream else {}),
    )


def langchain(client, search, stream, wired=True):
    from langchain.agents import create_agent

    from stallwatch.integrations.langchain import instrument

    agent = create_agent(langchain_model(client, stream), tools=[search])
    agent = instrument(agent) if wired else agent

    async def ask(prompt):
        return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].content

    return ask


def pydantic_ai(client, search, stream, wired=True):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from stallwatch.integrations.pydantic_ai import instrument

    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, tools=[search], capabilities=[instrument(stream=stream)] if wired else [])

    async def ask(prompt):
        return (await agent.run(prompt)).output

    return ask


def openai_agents(client, search, stream, hooks=None, wired=True):
    from agents import (
        Agent,
        OpenAIChatCompletionsModel,
        Runner,
        function_tool,
        set_tracing_disabled,
    )

    from stallwatch.integrations.openai_agents import instrument

    set_tracing_disabled(True)
    tools = [function_tool(search, failure_error_function=None)]
    agent = Agent(name="a", model=OpenAIChatCompletionsModel("m", client), tools=tools)
    hooks = instrument(hooks) if wired else hooks

    async def ask(prompt):
        if not stream:
            return (await Runner.run(agent, prompt, hooks=hooks)).final_output
        result = Runner.run_streamed(agent, prompt, hooks=hooks)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return ask
