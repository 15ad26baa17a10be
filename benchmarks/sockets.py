"""`python -m benchmarks.sockets`: what `instrument()` adds to a plain socket and an asyncio stream.

Both ends are in one thread and do nothing else, so these are the worst ratios there can be.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable

from stallwatch import Supervisor, instrument

from .costs import Trial, medians
from .peers import filter_logging

COUNT = 500
LINE = b"a short line\n"

Work = Callable[[], Awaitable[None]]


def trial(work: Work, supervisor: Supervisor | None, *, is_instrumented: bool) -> Trial:
    async def timed() -> float:
        began = time.process_time()
        await work()
        return (time.process_time() - began) / COUNT

    async def once() -> float:
        undo = instrument() if is_instrumented else lambda: None
        try:
            return (await supervisor.run(timed)).value if supervisor else await timed()
        finally:
            undo()

    return once


def connected(stack: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = stack.enter_context(socket.create_connection(listener.getsockname()))
        return ours, stack.enter_context(listener.accept()[0])


async def main() -> None:
    async def on_a_socket() -> None:
        for _ in range(COUNT):
            ours.sendall(LINE)
            theirs.recv(100)

    async def on_a_stream() -> None:
        for _ in range(COUNT):
            writer.write(LINE)
            await reader.readline()

    async def from_a_buffer() -> None:
        writer.write(LINE * COUNT)
        for _ in range(COUNT):
            await reader.readline()

    measures = {
        "A send and a read, on a socket": on_a_socket,
        "A write and a read, on a stream": on_a_stream,
        "A line from a stream's buffer": from_a_buffer,
    }
    filter_logging()
    print("| CPU | Without `instrument()` | Outside a run | In a run |\n| --- | --- | --- | --- |")
    with contextlib.ExitStack() as stack:
        ours, theirs = connected(stack)
        ends = [await asyncio.open_connection(sock=each) for each in connected(stack)]
        (_, writer), (reader, _) = ends
        async with Supervisor() as supervisor:
            for measure, work in measures.items():
                bare, outside, inside = await medians(
                    trial(work, None, is_instrumented=False),
                    trial(work, None, is_instrumented=True),
                    trial(work, supervisor, is_instrumented=True),
                )
                ratios = f"{outside / bare:.2f} | {inside / bare:.1f}"
                print(f"| {measure} | {bare * 1e6:.1f} µs | {ratios} |")
        for _, each in ends:
            each.close()


if __name__ == "__main__":
    asyncio.run(main())
