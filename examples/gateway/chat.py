"""One chat: a WebSocket, a session and its history. This is the part to copy."""

import asyncio
import json
import re
import uuid
from collections.abc import Coroutine
from contextlib import suppress

from openai.types.chat import ChatCompletionMessageParam as Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from stallwatch import Event, Lease, SessionBusy, Supervisor

from .agent import Agent, Ending, ToolUse

FLAWS = {
    "length": "The reply was cut off at the model's length limit. Say “continue” for the rest.",
    "broken": "The reply was cut off: the model's server ended it early.",
    "refused": "The model refused to answer, or its content filter stopped the reply.",
    "empty": "The model's reply was empty. Try again, or use other words.",
}


class Chat:
    def __init__(self, socket: WebSocket, supervisor: Supervisor, agent: Agent) -> None:
        self.socket = socket
        self.supervisor = supervisor
        self.agent = agent
        self.session = uuid.uuid4().hex
        self.history: list[Message] = []
        self.tasks: set[asyncio.Task[None]] = set()
        self.unanswered: dict[object, str] = {}  # The first is being answered, and the rest wait.
        self.notice: Event | None = None  # The latest about the answer that is under way.

    @property
    def waiting(self) -> list[str]:
        return list(self.unanswered.values())[1:]

    async def serve(self) -> None:
        try:
            while (text := (await self.socket.receive()).get("text")) is not None:
                await self.on_message(text.strip())
                await self.send_status()
        finally:
            for task in self.tasks:
                task.cancel()  # Nobody is listening. Cancelling a handler cancels its run.

    async def on_message(self, text: str) -> None:
        """A command is finished before the next message is read, so the two never race."""
        command = text.lower()  # A phone capitalises the first letter.
        if command == "/status":
            lines = [f"Answer: {run.summary}" for run in self.supervisor.runs(self.session)]
            lines += [f"Waiting: {excerpt(message)}" for message in self.waiting]
            await self.send("notice", "\n".join(lines) or "Nothing is running.")
        elif command == "/stop":
            await self.send("notice", await self.stop() or "Nothing is running.")
        elif command == "/reset":
            stopped = await self.stop()
            self.history = []
            await self.send("notice", f"{stopped} The history is cleared.".lstrip())
        elif re.fullmatch(r"/\w*", text):
            await self.send("notice", "The commands are /status, /stop and /reset.")
        elif text:
            self.spawn(self.take_turn(text))  # In a task, so that /stop is heard during the run.
            await asyncio.sleep(0)  # It asks for the lock now, so the next /stop cannot miss it.

    async def stop(self) -> str:
        """End the answer and drop the waiting messages. Gives the words for that, if any."""
        dropped = len(self.waiting)
        if not await self.supervisor.cancel(self.session):
            return ""
        if self.tasks:
            await asyncio.wait(self.tasks)  # The stopped turn is saved, and its last words sent.
        return f"Stopped, and dropped {count(dropped)}." if dropped else "Stopped."

    async def take_turn(self, text: str) -> None:
        turn = object()
        self.unanswered[turn] = text
        try:
            # The lock covers reading the history, the run and the save, so a message that had to
            # wait sees the answer before it.
            async with self.supervisor.lock(self.session) as lease:
                await self.answer(text, lease)
        except SessionBusy as busy:
            if busy.reason != "requested":  # A command speaks once for all that it has ended.
                await self.send("notice", str(busy))
        finally:
            del self.unanswered[turn]
        await self.send_status()

    async def answer(self, text: str, lease: Lease) -> None:
        question: Message = {"role": "user", "content": text}
        ending = Ending([], None)
        async with self.supervisor.stream(
            self.agent.reply, [*self.history, question], session=lease, notify=self.on_notice
        ) as stream:
            async for item in stream:
                if self.notice and self.notice.kind == "idle_warning":
                    await self.on_notice(None)  # The agent has responded.
                match item:
                    case str():
                        await self.send("delta", item)
                    case ToolUse():
                        await self.send("tool", f"{item.name} {item.arguments}")
                    case Ending():
                        ending = item
        outcome, self.notice = stream.outcome, None

        # The handler saves, not the agent: one that was abandoned may still be running. A turn
        # that was cut short stays on screen, so the model must see it too, or "continue" fails.
        if outcome.ok:
            self.history += [question, *ending.messages]
        elif outcome.partial:
            self.history += [question, {"role": "assistant", "content": outcome.partial}]
        elif outcome.state in ("cancelled", "timed_out"):
            self.history += [question]

        if outcome.ok and ending.flaw:
            await self.send("flawed", FLAWS[ending.flaw])
        elif outcome.reason == "requested" and outcome.liveness == "exited":
            await self.send(outcome.state, "")  # The command that stopped it says so.
        else:
            await self.send(outcome.state, outcome.message)

    async def on_notice(self, notice: Event | None) -> None:
        self.notice = notice
        await self.send_status()

    async def send_status(self) -> None:
        """Each status replaces the one before it, and an empty one clears the line."""
        status = self.notice.message if self.notice else "Working…"
        if self.waiting:
            status += f" {count(len(self.waiting))} will be answered next."
        await self.send("status", status if self.unanswered else "")

    async def send(self, kind: str, text: str) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # The socket has just closed.
            await self.socket.send_text(json.dumps({"kind": kind, "text": text}))

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


def count(waiting: int) -> str:
    return "1 waiting message" if waiting == 1 else f"{waiting} waiting messages"


def excerpt(text: str) -> str:
    line = " ".join(text[:60].split())
    return f"“{line}…”" if len(text) > 60 else f"“{line}”"
