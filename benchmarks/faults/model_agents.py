"""The agents of the fault matrix that call the example model server, with the real openai SDK."""

import asyncio
import os
import time
from typing import Any

from .agents import LIFE, Forms, Scene, Touch, at_work


def _clients(scene: Scene) -> tuple[Any, Any]:
    """The sync and the async `create`. The SDK's first call imports much, so it is made here."""
    import openai

    options = {"base_url": scene.url, "api_key": "unused", **scene.sdk}

    async def first_call() -> None:
        async with openai.AsyncOpenAI(base_url=scene.url, api_key="unused") as client:
            async for _ in await client.chat.completions.create(**_request("Hello")):
                pass

    asyncio.run(first_call())
    sync, in_task = openai.OpenAI(**options), openai.AsyncOpenAI(**options)
    return sync.chat.completions.create, in_task.chat.completions.create


def _request(prompt: str) -> dict[str, Any]:
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": True}


def streaming(scene: Scene, prompt: str) -> Forms:
    """Reports each chunk."""
    create, create_async = _clients(scene)
    request = _request(f"{prompt} from {os.getpid()}")  # The model counts the tries of each prompt.

    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            for _ in create(**request):
                touch()

    async def in_task(touch: Touch) -> None:
        with at_work(scene.folder):
            async for _ in await create_async(**request):
                touch()

    return {"sync": sync, "async": in_task}


def unreported(scene: Scene, prompt: str) -> Forms:
    """Reports nothing. LangGraph hears a model only through LangChain, so it gets that form."""
    from langchain_openai import ChatOpenAI

    forms = streaming(scene, prompt)
    model = ChatOpenAI(model="m", base_url=scene.url, api_key="unused", **scene.sdk)

    def sync(touch: Touch) -> None:
        forms["sync"](lambda: None)

    async def in_task(touch: Touch) -> None:
        await forms["async"](lambda: None)

    async def with_langchain(touch: Touch) -> None:
        with at_work(scene.folder):
            async for _ in model.astream(prompt):
                pass

    return {"sync": sync, "async": in_task, "langchain": with_langchain}


def loop_blocker(scene: Scene, prompt: str) -> Forms:
    """A coroutine that uses the sync client by mistake."""
    sync = streaming(scene, prompt)["sync"]

    async def in_task(touch: Touch) -> None:
        sync(touch)

    return {"async": in_task}


def looper(scene: Scene) -> Forms:
    """The model asks for the same search again and again, and each finds the same."""
    create, create_async = _clients(scene)
    messages: list[Any] = [{"role": "user", "content": "model:tool=search {} " * LIFE * 10}]
    tools = [{"type": "function", "function": {"name": "search"}}]

    def use_tool(reply: Any, touch: Touch) -> None:
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "No hits."}
        messages.extend([message.model_dump(exclude_none=True), result])
        touch()

    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            while True:
                use_tool(create(model="m", messages=messages, tools=tools), touch)
                time.sleep(0.1)

    async def step(touch: Touch) -> bool:
        use_tool(await create_async(model="m", messages=messages, tools=tools), touch)
        await asyncio.sleep(0.1)
        return True

    async def in_task(touch: Touch) -> None:
        with at_work(scene.folder):
            while await step(touch):
                pass

    return {"sync": sync, "async": in_task, "step": step}
