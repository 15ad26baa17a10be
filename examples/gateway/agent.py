"""The agent: a model and one tool. Two lines of it are about supervision."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable

from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionFunctionToolParam as Tool
from openai.types.chat import ChatCompletionMessageFunctionToolCallParam as ToolCall
from openai.types.chat import ChatCompletionMessageParam as Message

from stallwatch import current
from stallwatch.integrations.http import instrument

Send = Callable[[str, str], Awaitable[None]]

SLEEP: Tool = {
    "type": "function",
    "function": {
        "name": "sleep",
        "description": "Wait for a number of seconds.",
        "parameters": {
            "type": "object",
            "properties": {"seconds": {"type": "number"}},
            "required": ["seconds"],
        },
    },
}


class Agent:
    def __init__(self, client: AsyncOpenAI, model: str, max_iterations: int | None) -> None:
        self.client = instrument(client)  # Each request now reports to the run that makes it.
        self.completions = client.chat.completions  # A slow import, so not left to the first run.
        self.model = model
        self.max_iterations = max_iterations

    async def reply(self, history: list[Message], text: str, send: Send) -> list[Message]:
        """Stream an answer to `text`, and give the longer history for the handler to save."""
        messages: list[Message] = [*history, {"role": "user", "content": text}]
        for _ in itertools.islice(itertools.count(), self.max_iterations):
            state = ChatCompletionStreamState()
            async with await self.completions.create(
                model=self.model, messages=messages, tools=[SLEEP], stream=True
            ) as stream:
                async for chunk in stream:
                    for event in state.handle_chunk(chunk):
                        if event.type == "content.delta" and event.delta:
                            await send("delta", event.delta)
            answer = state.current_completion_snapshot.choices[0].message
            if not answer.tool_calls:
                return [*messages, {"role": "assistant", "content": answer.content or ""}]

            calls: list[ToolCall] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": call.function.arguments},
                }
                for call in answer.tool_calls
            ]
            messages.append({"role": "assistant", "content": answer.content, "tool_calls": calls})
            for call in answer.tool_calls:
                name, arguments = call.function.name, call.function.arguments
                await send("tool", f"{name} {arguments}")
                with current().tool(name):  # A timeout in here names the tool.
                    result = await call_tool(name, arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        raise RuntimeError(f"the model gave no answer in {self.max_iterations} iterations")


async def call_tool(name: str, arguments: str) -> str:
    """Give the tool's result, or tell the model what was wrong with its call."""
    try:
        seconds = float(json.loads(arguments)["seconds"])
    except (ValueError, LookupError, TypeError):
        seconds = -1
    if name == "sleep" and seconds >= 0:
        await asyncio.sleep(seconds)
        return f"Slept for {seconds:g} s."
    return 'Error: the only tool is sleep, and it takes {"seconds": <0 or more>}.'
