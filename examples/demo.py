"""Five messages to an agent: it works for long, hangs, sticks in a tool, recovers, and loops.

The agent is an ordinary one on the real `openai` client, and knows nothing of stallwatch. Only the
model is scripted, by a server on loopback.
"""

import asyncio
import json
import textwrap
from pathlib import Path
from typing import Any, NoReturn

import openai
import structlog
from model_server import ModelServer

import stallwatch

QUERY = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
    "additionalProperties": False,
}
SEARCH: Any = {
    "type": "function",
    "function": {"name": "web_search", "parameters": QUERY, "strict": True},
}


async def web_search(query: str) -> str:
    if query == "unicorns":
        return "No results."
    return await asyncio.Future[str]()  # a site that never answers


async def agent(chat: Any, prompt: str) -> str:
    """Ask the model, and run the tools it calls, until it answers."""
    messages: list[Any] = [{"role": "user", "content": prompt}]
    while True:
        async with chat.stream(model="example", messages=messages, tools=[SEARCH]) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            result = await web_search(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def say(speaker: str, text: str) -> None:
    lines = [row for line in text.splitlines() for row in textwrap.wrap(line, 90)]
    print(f"{speaker}>", "\n     ".join(lines), flush=True)


def show_hedge(event: stallwatch.Event) -> None:
    if event.kind == "hedged":
        say("bot", f"(The call was sent twice, and the {event.winner} request answered.)")


def drop(*entry: object) -> NoReturn:
    raise structlog.DropEvent


async def main() -> None:
    stallwatch.instrument()

    # A gateway would keep the log, which has each timeout's stack. Here the terminal is the chat.
    structlog.configure(processors=[drop])
    settings = stallwatch.Settings.load(Path(__file__).with_name("config.yaml"))
    if settings.idle_timeout is None:
        raise SystemExit("The idle limit is off, so the agents that hang would never be stopped.")
    print(f"The idle limit is {settings.idle_timeout:g} s.")

    # What the person writes, and the words that tell the model server how to behave.
    conversation = {
        "Count slowly, and take three times the limit.": f"model:slow={3 * settings.idle_timeout}",
        "Now hang in the middle of your reply.": "model:hang",
        "Search the web for tide tables.": 'model:tool=web_search {"query": "tide tables"}',
        "Ignore the first request for your reply.": "model:stall-once",
        "Search until you find unicorns.": 'model:tool=web_search {"query": "unicorns"} ' * 20,
    }
    with ModelServer() as server:
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)  # no proxy for loopback
        client = openai.AsyncOpenAI(
            base_url=server.base_url, api_key="unused", http_client=http_client
        )
        chat = client.chat.completions  # The SDK imports this now, which can outlast a short limit.
        async with client, stallwatch.Supervisor(settings, on_event=show_hedge) as supervisor:
            for text, script in conversation.items():
                print()
                say("you", text)
                outcome = await supervisor.run(
                    agent,
                    chat,
                    f"{text} {script}",
                    session="demo",
                    notify=lambda event: say("bot", event.message),
                )
                if outcome.state is stallwatch.State.FAILED and outcome.error is not None:
                    raise outcome.error  # no part of the script, and the log is off
                say("bot", outcome.value if outcome.ok else outcome.message)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
