"""The CPU that `http.instrument` adds to an openai stream: python -m tests.integrations.cost"""

import asyncio
import statistics
import time

import openai

from examples.model_server import Handler, ModelServer
from stallwatch import Supervisor
from stallwatch.integrations.http import instrument

PAIRS = 200


class NoPauses(Handler):
    def pause(self, seconds):
        pass


def request(client, deltas):
    messages = [{"role": "user", "content": f"model:slow={deltas / 10}"}]
    return client.chat.completions.create(model="m", messages=messages, stream=True)


async def cpu(supervisor, client, deltas):
    def read():
        start = time.thread_time()
        for _ in request(client, deltas):
            pass
        return time.thread_time() - start

    async def read_async():
        start = time.thread_time()
        async for _ in await request(client, deltas):
            pass
        return time.thread_time() - start

    return (await supervisor.run(read if isinstance(client, openai.OpenAI) else read_async)).value


async def main():
    with ModelServer(handler=NoPauses) as server:
        async with Supervisor() as supervisor:
            for kind in (openai.OpenAI, openai.AsyncOpenAI):
                plain, watched = (kind(base_url=server.base_url, api_key="unused") for _ in "12")
                instrument(watched)
                for deltas in (10, 300):
                    ratios = []
                    for _ in range(PAIRS):
                        before = await cpu(supervisor, plain, deltas)
                        ratios.append(await cpu(supervisor, watched, deltas) / before)
                    print(f"{kind.__name__}, {deltas} deltas: {statistics.median(ratios):.2f} x")


if __name__ == "__main__":
    asyncio.run(main())
