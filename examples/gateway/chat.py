"""One chat: a WebSocket, a session and its history. This is the part to copy."""

import asyncio
import json
import re
import uuid
from collections.abc import Coroutine
from contextlib import suppress

from openai.types.chat import ChatCompletionMessageParam as Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from stallwatch import SessionBusy, Supervisor

from .agent import Agent


class Chat:
    def __init__(self, socket: WebSocket, supervisor: Supervisor, agent: Agent) -> None:
        self.socket = socket
        self.supervisor = supervisor
        self.agent = agent
        self.session = uuid.uuid4().hex
        self.history: list[Message] = []
        self.tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Handle each message in a task of its own, so that /stop is heard during a run."""
        try:
            while (text := (await self.socket.receive()).get("text")) is not None:
                self.spawn(self.on_message(text.strip()))
        finally:
            for task in self.tasks:
                task.cancel()  # Nobody is listening. Cancelling a handler cancels its run.

    async def on_message(self, text: str) -> None:
        command = text.lower()  # A phone capitalises the first letter.
        try:
            if command == "/status":
                lines = [run.summary for run in self.supervisor.runs(self.session)]
                await self.send("notice", "\n".join(lines) or "Nothing is running.")
            elif command == "/stop":
                # Each handler that this ends tells the chat so itself.
                if not await self.supervisor.cancel(self.session):
                    await self.send("notice", "Nothing is running.")
            elif command == "/reset":
                async with self.supervisor.lock(self.session, if_busy="replace"):
                    self.history = []
                await self.send("notice", "The history is cleared.")
            elif re.fullmatch(r"/\w*", text):
                await self.send("notice", "The commands are /status, /stop and /reset.")
            elif text:
                await self.answer(text)
        except SessionBusy as busy:
            await self.send("notice", str(busy))

    async def answer(self, text: str) -> None:
        if self.supervisor.runs(self.session):
            await self.send("notice", "This will be answered after the earlier message.")
        said: list[str] = []

        async def relay(kind: str, piece: str) -> None:
            if kind == "delta":
                said.append(piece)
            await self.send(kind, piece)

        # The lock covers reading the history, the run and the save, so a message that had to
        # wait sees the answer before it.
        async with self.supervisor.lock(self.session) as lease:
            before = self.history
            outcome = await self.supervisor.run(
                self.agent.reply,
                self.history,
                text,
                relay,
                session=lease,
                notify=lambda event: self.send("notice", event.message),
            )
            # The handler saves, not the agent: one that was abandoned may still be running.
            if outcome.ok and lease.held:
                self.history = outcome.value
            elif outcome.state in ("cancelled", "timed_out") and self.history is before:
                # The turn stays on screen, so the model must see it too, or "continue" fails.
                # /stop ends the lease, so the check is that nobody has saved in the meantime.
                self.history = [*self.history, {"role": "user", "content": text}]
                if said:
                    self.history.append({"role": "assistant", "content": "".join(said)})
        await self.send(outcome.state, outcome.message)

    async def send(self, kind: str, text: str) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # The socket has just closed.
            await self.socket.send_text(json.dumps({"kind": kind, "text": text}))

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
