"""Codex's `app-server`: JSON-RPC without its version field, one message a line.

Three requests go out, one after another: `initialize`; one that starts or resumes a thread; and
`turn/start`. The notification `turn/completed` settles the run. A subagent is another thread,
whose notifications come the same way.
"""

from collections.abc import Iterator

from stallwatch._formats.protocols.base import (
    COMPACTION,
    METHOD_NOT_FOUND,
    JsonLines,
    Message,
    field,
    label,
    send,
    text,
)
from stallwatch._formats.protocols.events import Alive, Event, Progress, Ready, Send, Session

_INITIALIZE, _OPEN, _TURN, _INTERRUPT = 1, 2, 3, 4
_TOOLS = frozenset(
    {"commandExecution", "fileChange", "webSearch", "imageView", "imageGeneration", "sleep"}
    | {"mcpToolCall", "dynamicToolCall", "collabAgentToolCall"}
)
# What a tool was asked and what it gave. A sleep, or a wait for a subagent, has none of these.
_ARGUMENTS = ("command", "cwd", "changes", "server", "arguments", "query", "action", "path")
_RESULTS = ("aggregatedOutput", "exitCode", "result", "results", "error", "contentItems")
_REFUSALS: dict[str, Message] = {
    "item/commandExecution/requestApproval": {"decision": "decline"},
    "item/fileChange/requestApproval": {"decision": "decline"},
    "item/permissions/requestApproval": {"permissions": {}, "scope": "turn"},
    "item/tool/requestUserInput": {"answers": {}},
    "mcpServer/elicitation/request": {"action": "decline", "content": None, "_meta": None},
}


class Codex(JsonLines):
    handshake = True

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._awaited = _INITIALIZE
        self._thread = self._turn = ""
        self._streamed_id: str | None = None
        self._aborting = False

    def begin(self) -> list[Event]:
        client = {"name": "stallwatch", "version": "1"}
        return [self._request(_INITIALIZE, "initialize", {"clientInfo": client})]

    def abort(self) -> list[Event]:
        self._aborting = True
        if not self._turn or self.settled:
            return []
        params = {"threadId": self._thread, "turnId": self._turn}
        return [send({"id": _INTERRUPT, "method": "turn/interrupt", "params": params})]

    def read(self, message: Message) -> Iterator[Event]:
        method, number = text(message, "method"), field(message, "id")
        if not method:
            if number == self._awaited and ("result" in message or "error" in message):
                yield from self._reply(message)
        elif method in _REFUSALS and isinstance(number, str | int):
            yield send({"id": number, "result": _REFUSALS[method]})
            yield Alive("declined a question")
        elif isinstance(number, str | int):
            yield send({"id": number, "error": METHOD_NOT_FOUND})
        elif self._awaited == _TURN:
            yield from self._notified(method, field(message, "params"))

    def _request(self, number: int, method: str, params: Message) -> Send:
        self._awaited = number
        return send({"id": number, "method": method, "params": params})

    def _reply(self, message: Message) -> Iterator[Event]:
        if field(message, "error") is not None:
            yield self.settle(text(message, "error", "message") or "it refused the request")
        elif self._awaited == _TURN:
            self._turn = label(message, "result", "turn", "id")
        elif self._aborting:
            pass
        elif self._awaited == _INITIALIZE:
            yield send({"method": "initialized"})
            if self.resume:
                params = {"threadId": self.resume, "cwd": self.cwd, "excludeTurns": True}
                yield self._request(_OPEN, "thread/resume", params)
            else:
                yield self._request(_OPEN, "thread/start", {})
        elif thread := label(message, "result", "thread", "id"):
            self._thread = thread
            yield Session(thread)
            yield Ready()
            prompt = [{"type": "text", "text": self.prompt}]
            yield self._request(_TURN, "turn/start", {"threadId": thread, "input": prompt})
        else:
            yield self.settle("it opened no session")

    def _notified(self, method: str, params: object) -> Iterator[Event]:
        is_own = label(params, "threadId") == self._thread
        call, delta = label(params, "itemId"), text(params, "delta")
        match method:
            case "item/agentMessage/delta" if is_own:
                self._streamed_id = call
                yield from self.say(delta)
            case "item/started":
                yield from self._started(field(params, "item"))
            case "item/completed":
                yield from self._completed(field(params, "item"), is_own)
            case "item/mcpToolCall/progress" | "item/fileChange/patchUpdated":
                if self.is_news(call, field(params, "message") or field(params, "changes")):
                    yield Progress("running a tool")
            case _ if delta and method.startswith("item/"):
                doing = "running a tool" if self.is_open(call) else "receiving the model's response"
                yield Progress(doing if is_own else "a subagent is working")
            case "turn/plan/updated":
                yield Progress("planning")
            case "error" if field(params, "willRetry") is True:
                yield Alive("retrying a failed model call")
            case "turn/completed" if is_own:
                status = label(params, "turn", "status")
                error = text(params, "turn", "error", "message") or f"its turn ended as {status!r}"
                yield self.settle(None if status == "completed" else error)

    def _started(self, item: object) -> Iterator[Event]:
        kind = text(item, "type")
        if kind in _TOOLS:
            yield from self.open(label(item, "id"), label(item, "tool") or kind)
        elif kind == "contextCompaction":
            yield from self.open(label(item, "id"), COMPACTION, hidden=True)

    def _completed(self, item: object, is_own: bool) -> Iterator[Event]:
        if is_own and text(item, "type") == "agentMessage":
            if label(item, "id") != self._streamed_id:
                yield from self.say(text(item, "text"))
            self.new_paragraph()
        if self.is_open(call := label(item, "id")):
            yield from self.tool_data(call, item, _ARGUMENTS, _RESULTS)
        yield from self.close(call)
