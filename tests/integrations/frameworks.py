"""The same agent in each framework: a real model client, and one tool called `search`.

Each builder takes the client, the tool's body and whether to stream, and gives an async function
from a prompt to the reply.
"""


def langchain_model(client, stream):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="m",
        api_key="unused",
        base_url=str(client.base_url),
        http_async_client=client._client,
        max_retries=0,
        streaming=stream,
    )


def langchain(client, search, stream):
    from langchain.agents import create_agent

    from stallwatch.integrations.langchain import instrument

    agent = instrument(create_agent(langchain_model(client, stream), tools=[search]))

    async def ask(prompt):
        return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].content

    return ask


def pydantic_ai(client, search, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from stallwatch.integrations.pydantic_ai import instrument

    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, tools=[search], capabilities=[instrument(stream=stream)])

    async def ask(prompt):
        return (await agent.run(prompt)).output

    return ask


def openai_agents(client, search, stream, hooks=None):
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
    hooks = instrument(hooks)

    async def ask(prompt):
        if not stream:
            return (await Runner.run(agent, prompt, hooks=hooks)).final_output
        result = Runner.run_streamed(agent, prompt, hooks=hooks)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return ask
