"""One host in a process and a network of its own, as the people in its chats see it."""

import asyncio
import itertools
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.gateways.model import StrictModel
from benchmarks.gateways.scripts import WORKED, Scripts
from tests.agents import loopback

ROOT = Path(__file__).parents[2]
LONGEST_START = 180
# All that a host starts ends with it. A shell is process 1, and reaps the orphans.
OWN_PROCESSES = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "sh"]


class Shown(NamedTuple):
    at: float
    chat: str
    text: str


class Chats:
    def __init__(self, model: StrictModel, writer: asyncio.StreamWriter) -> None:
        self.model = model
        self.shown: list[Shown] = []
        self.done: set[int] = set()
        self.looked_up: set[str] = set()
        self._writer = writer
        self._numbers = itertools.count(1)

    def say(self, chat: str, text: str) -> int:
        """Gives a number, which is in `done` once the host has finished with the message."""
        number = next(self._numbers)
        line = json.dumps({"chat": chat, "text": text, "number": number})
        self._writer.write(line.encode() + b"\n")
        return number

    async def ask(self, chat: str, text: str, patience: float) -> bool:
        number = self.say(chat, text)
        return await until(lambda: number in self.done, patience)

    def find(self, chat: str, words: str) -> Shown | None:
        return next((s for s in self.shown if s.chat == chat and words in s.text), None)

    async def listen(self, reader: asyncio.StreamReader) -> None:
        async for line in reader:
            match json.loads(line):
                case {"done": number}:
                    self.done.add(number)
                case {"looked_up": name}:
                    self.looked_up.add(name)
                case {"chat": chat, "text": text} if text.strip():
                    self.shown.append(Shown(time.monotonic(), chat, text))


async def until(condition: Callable[[], object], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(condition())


@asynccontextmanager
async def opened(
    host: str,
    limit: int,
    settings: Mapping[str, object] | None,
    home: Path,
    *,
    as_shipped: bool = False,
) -> AsyncIterator[Chats]:
    """With no `settings` the host is alone. Its own timeouts are `limit`, unless `as_shipped`.

    `home` is an empty folder for the host's files. Its output goes to host.log there.
    """
    (notes := home / "notes.txt").write_text("Nothing new.\n")
    model = StrictModel(Scripts(host, limit, notes))
    ours, theirs = socket.socketpair()
    flags = [f"--line={theirs.fileno()}", f"--model={model.base_url}"]
    flags += [f"--settings={json.dumps(settings)}"] if settings else []
    flags += [] if as_shipped else [f"--own-limit={limit}"]
    python = ROOT / ".agents" / "gateways" / host / "bin" / "python"
    with loopback.isolated(model) as enter, theirs, (home / "host.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *(*enter, *OWN_PROCESSES, python, "-m", f"benchmarks.gateways.hosts.{host}", *flags),
            env={"PATH": os.defpath, "HOME": str(home), "PYTHONPATH": str(ROOT), "TZ": "UTC"},
            cwd=home,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
        )
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        chats = Chats(model, writer)
        listening = asyncio.create_task(chats.listen(reader))
        try:
            await until(lambda: 0 in chats.done or process.returncode is not None, LONGEST_START)
            # A first turn shows that the tools work. On a busy machine, what a host loads for it
            # can take longer than so short a limit.
            for _ in range(3):
                if process.returncode is None and not chats.find("first", WORKED):
                    await chats.ask("first", "script:warm_up", LONGEST_START)
            if not chats.find("first", WORKED):
                raise RuntimeError(f"{host} does not work: see {log.name}. It said {chats.shown}")
            yield chats
            if chats.looked_up:
                raise RuntimeError(f"{host} tried to look up {chats.looked_up}: turn that off")
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            listening.cancel()
            writer.close()
            await process.wait()
