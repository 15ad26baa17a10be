"""The agent: a model and one tool. One line of it is about supervision."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionFunctionToolParam as Tool
from openai.types.chat import ChatCompletionMessageFunctionToolCallParam as ToolCall
from openai.types.chat import ChatCompletionMessageParam as Message

from stallwatch import current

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

# A stream that ends with no finish reason has broken off.
FLAW_OF_FINISH = {"length": "length", "content_filter": "refused", None: "broken"}


@dataclass
class ToolUse:
    name: str
    arguments: str


@dataclass
class Ending:
    messages: list[Message]  # What the turn adds to the history.
    flaw: str | None  # "length", "broken", "refused" or "empty", unless the reply is whole.


class Agent:
    def __init__(self, client: AsyncOpenAI, model: str, max_iterations: int | None) -> None:
        self.client = client
        self.completions = client.chat.completions  # A slow import, so not left to the first run.
        self.model = model
        self.max_iterations = max_iterations

    async def reply(self, history: list[Message]) -> AsyncIterator[str | ToolUse | Ending]:
        """Yield the answer's text and each use of a tool as they come, and then one `Ending`."""
        messages: list[Message] = []
        for _ in itertools.islice(itertools.count(), self.max_iterations):
            state, choice = ChatCompletionStreamState(), None
            async with await self.completions.create(
                model=self.model, messages=history + messages, tools=[SLEEP], stream=True
            ) as stream:
                async for chunk in stream:
                    if chunk.choices:
                        state.handle_chunk(chunk)
                        choice = state.current_completion_snapshot.choices[0]
                        delta = chunk.choices[0].delta
                        if piece := delta.content or delta.refusal:
                            yield piece
            if choice is None:
                yield Ending(messages, "empty")
                return

            answer = choice.message
            flaw = "refused" if answer.refusal else FLAW_OF_FINISH.get(choice.finish_reason)
            if flaw or not answer.tool_calls:  # A tool call that was cut off is never run.
                if text := (answer.content or answer.refusal or "").strip():
                    messages.append({"role": "assistant", "content": text})
                yield Ending(messages, flaw or (None if text else "empty"))
                return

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
                yield ToolUse(name, arguments)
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
