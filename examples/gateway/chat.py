"""One chat: a WebSocket, a session and its history. This is the part to copy."""

import asyncio
import itertools
import json
import re
import uuid
from collections.abc import Coroutine
from contextlib import suppress

from openai.types.chat import ChatCompletionMessageParam as Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from stallwatch import Event, Lease, Outcome, SessionBusy, Supervisor

from .agent import Agent, Ending, ToolUse
from .errors import explain

FLAWS = {
    "length": "The reply was cut off at the model's length limit. Say “continue” for the rest.",
    "broken": "The reply was cut off: the model's server ended it early.",
    "refused": "The model refused to answer, or its content filter stopped the reply.",
    "empty": "The model's reply was empty. Try again, or use other words.",
}
# A command, or the shutdown, speaks once for all that it ends.
ALREADY_SAID = ("requested", "shutdown")
MORE_MINUTES = 5
NO_ANSWER = "(No answer was given.)"
# The first word, without the punctuation after it. A path such as /etc/hosts is no command.
COMMAND = re.compile(r"/(\w*)[^\w\s/]*(\s.*)?", re.DOTALL)


class Chat:
    def __init__(self, socket: WebSocket, supervisor: Supervisor, agent: Agent) -> None:
        self.socket = socket
        self.supervisor = supervisor
        self.agent = agent
        self.session = uuid.uuid4().hex
        self.history: list[Message] = []
        self.tasks: set[asyncio.Task[None]] = set()
        # By their numbers, which the page counts too. The first is being answered; the rest wait.
        self.unanswered: dict[int, str] = {}
        self.notice: Event | None = None  # The latest about the answer that is under way.
        self.model_note = ""  # For the model: how the last turn in the history was cut short.

    @property
    def waiting(self) -> list[str]:
        return list(self.unanswered.values())[1:]

    async def serve(self) -> None:
        try:
            for number in itertools.count():
                if (text := (await self.socket.receive()).get("text")) is None:
                    break
                await self.on_message(number, text.strip())
                await self.send_status()
        finally:
            for task in self.tasks:
                task.cancel()  # Nobody is listening. Cancelling a handler cancels its run.

    async def on_message(self, number: int, text: str) -> None:
        """A command is finished before the next message is read, so the two never race."""
        found = COMMAND.fullmatch(text.lower())  # A phone capitalises the first letter.
        command = found and f"/{found[1]}"
        if command == "/status":
            lines = [f"Answer: {run.summary}" for run in self.supervisor.runs(self.session)]
            lines += [f"Waiting: {excerpt(message)}" for message in self.waiting]
            await self.send("notice", "\n".join(lines) or "Nothing is running.")
        elif command == "/wait":
            await self.send("notice", self.extend() or "Nothing is running.")
        elif command == "/stop":
            await self.send("notice", await self.stop() or "Nothing is running.")
        elif command == "/reset":
            stopped = await self.stop()
            self.history, self.model_note = [], ""
            await self.send("notice", f"{stopped} The history is cleared.".lstrip())
        elif found and not found[2]:
            await self.send("notice", "The commands are /status, /wait, /stop and /reset.")
        elif text:
            self.spawn(self.take_turn(number, text))  # In a task, so that /stop is still heard.
            await asyncio.sleep(0)  # It asks for the lock now, so the next /stop cannot miss it.

    def extend(self) -> str:
        """Hold off the answer's limits. Gives the words for that, if there is an answer."""
        if not any(run.extend(60 * MORE_MINUTES) for run in self.supervisor.runs(self.session)):
            return ""
        self.notice = None  # A warning's deadline is no longer true.
        return f"The agent has {MORE_MINUTES} more minutes. /stop ends it sooner."

    async def stop(self) -> str:
        """End the answer and drop the waiting messages. Gives the words for that, if any."""
        dropped = len(self.waiting)
        if not await self.supervisor.cancel(self.session):
            return ""
        if self.tasks:
            await asyncio.wait(self.tasks)  # The stopped turn is saved, and its last words sent.
        return f"Stopped, and dropped {count(dropped)}." if dropped else "Stopped."

    async def take_turn(self, number: int, text: str) -> None:
        self.unanswered[number] = text
        if self.waiting:
            self.spawn(self.mark(number, "queued"))  # Nothing is awaited before the lock.
        try:
            # The lock covers reading the history, the run and the save, so a message that had to
            # wait sees the answer before it.
            async with self.supervisor.lock(self.session) as lease:
                await self.mark(number, "begun")
                await self.answer(number, text, lease)
        except SessionBusy as busy:
            await self.mark(number, "dropped")
            if busy.reason not in ALREADY_SAID:
                await self.send("notice", str(busy))
        finally:
            del self.unanswered[number]
        await self.send_status()

    async def answer(self, number: int, text: str, lease: Lease) -> None:
        noted = f"[{self.model_note}]\n\n{text}" if self.model_note else text
        question: Message = {"role": "user", "content": noted}
        ending = Ending([], None)
        async with self.supervisor.stream(
            self.agent.reply, [*self.history, question], session=lease, notify=self.on_notice
        ) as stream:
            async for item in stream:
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
            self.save(outcome, question, *ending.messages)
        elif outcome.partial and outcome.partial.strip():
            self.save(outcome, question, {"role": "assistant", "content": outcome.partial})
        elif outcome.state in ("cancelled", "timed_out"):
            self.save(outcome, question)

        if outcome.ok and ending.flaw:
            await self.send("flawed", FLAWS[ending.flaw])
        elif outcome.reason in ALREADY_SAID and outcome.liveness == "exited":
            await self.mark(number, "stopped")
            await self.send(outcome.state, "")
        elif outcome.state == "failed":
            await self.send(outcome.state, explain(outcome.error) or outcome.message)
        else:
            await self.send(outcome.state, outcome.message)

    def save(self, outcome: Outcome[str], *turn: Message) -> None:
        """A strict server refuses a history in which a turn does not end with an answer."""
        self.history += turn
        self.model_note = outcome.model_note
        if turn[-1]["role"] != "assistant":
            self.history.append({"role": "assistant", "content": NO_ANSWER})

    async def on_notice(self, notice: Event) -> None:
        """A warning stays until `resumed` lifts it, or the agent has stopped repeating itself."""
        shown = self.notice and self.notice.kind
        is_repeating = shown == "repeat_warning" and notice.activity.repeats
        is_warned = shown == "idle_warning" or is_repeating
        if notice.kind != "still_working" or not is_warned:
            self.notice = None if notice.kind == "resumed" else notice
            await self.send_status()

    async def send_status(self) -> None:
        """Each status replaces the one before it, and an empty one clears the line."""
        status = self.notice.message if self.notice else "Working…"
        if self.notice and self.notice.kind == "idle_warning":
            status += " Send /wait to give it more time."
        if self.waiting:
            status += f" {count(len(self.waiting))} will be answered next."
        await self.send("status", status if self.unanswered else "")

    async def mark(self, number: int, state: str) -> None:
        """Tell the page what has become of one of the person's messages."""
        await self.send("mark", state, number=number)

    async def send(self, kind: str, text: str, **more: object) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # The socket has just closed.
            await self.socket.send_text(json.dumps({"kind": kind, "text": text, **more}))

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


def count(waiting: int) -> str:
    return "1 waiting message" if waiting == 1 else f"{waiting} waiting messages"


def excerpt(text: str) -> str:
    line = " ".join(text[:60].split())
    return f"“{line}…”" if len(text) > 60 else f"“{line}”"
