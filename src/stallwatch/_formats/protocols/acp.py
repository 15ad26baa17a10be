"""The Agent Client Protocol, version 1: JSON-RPC, one message a line.

Three requests go out, one after another: `initialize`; one that opens or reopens a session; and
`session/prompt`, whose reply settles the run.
"""

from collections.abc import Iterator

from stallwatch._formats.protocols.base import JsonLines, Message, field, items, label, send, text
from stallwatch._formats.protocols.events import Alive, Event, Progress, Ready, Send, Session

_VERSION = 1
_INITIALIZE, _OPEN, _PROMPT = 1, 2, 3
_METHOD_NOT_FOUND = -32601


class Acp(JsonLines):
    handshake = True

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._awaited = _INITIALIZE
        self._session = ""
        self._aborting = False

    def begin(self) -> list[Event]:
        offered = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
        params = {"protocolVersion": _VERSION, "clientCapabilities": offered}
        return [self._request(_INITIALIZE, "initialize", params)]

    def abort(self) -> list[Event]:
        self._aborting = True
        if self._awaited != _PROMPT or self.settled:
            return []
        return [_rpc(method="session/cancel", params={"sessionId": self._session})]

    def read(self, message: Message) -> Iterator[Event]:
        method, number = text(message, "method"), field(message, "id")
        if not method:
            if number == self._awaited and ("result" in message or "error" in message):
                yield from self._reply(message)
        elif isinstance(number, str | int):
            yield from self._decline(number, method, field(message, "params"))
        elif method == "session/update" and self._awaited == _PROMPT:
            # Updates before the prompt replay a resumed session's history.
            if label(message, "params", "sessionId") in ("", self._session):
                yield from self._update(field(message, "params", "update"))
            else:
                yield Progress("a subagent is working")

    def _request(self, number: int, method: str, params: Message) -> Send:
        self._awaited = number
        return _rpc(id=number, method=method, params=params)

    def _reply(self, message: Message) -> Iterator[Event]:
        result = field(message, "result")
        if field(message, "error") is not None:
            yield self.settle(text(message, "error", "message") or "it refused the request")
        elif self._awaited == _PROMPT:
            cancelled = text(result, "stopReason") == "cancelled"
            yield self.settle("it cancelled the turn" if cancelled else None)
        elif self._aborting:
            pass
        elif self._awaited == _INITIALIZE:
            yield self._open_session(result)
        elif session := self.resume or label(result, "sessionId"):
            self._session = session
            yield Session(session)
            yield Ready()
            prompt = [{"type": "text", "text": self.prompt}]
            yield self._request(_PROMPT, "session/prompt", {"sessionId": session, "prompt": prompt})
        else:
            yield self.settle("it opened no session")

    def _open_session(self, agent: object) -> Event:
        if field(agent, "protocolVersion") not in (None, _VERSION):
            return self.settle(f"it does not speak version {_VERSION} of ACP")
        params: Message = {"cwd": self.cwd, "mcpServers": []}
        if not self.resume:
            return self._request(_OPEN, "session/new", params)
        params["sessionId"] = self.resume
        if field(agent, "agentCapabilities", "sessionCapabilities", "resume") is not None:
            return self._request(_OPEN, "session/resume", params)
        if field(agent, "agentCapabilities", "loadSession"):
            return self._request(_OPEN, "session/load", params)
        return self.settle("it cannot resume a session")

    def _decline(self, number: str | int, method: str, params: object) -> Iterator[Event]:
        if method != "session/request_permission":
            yield _rpc(id=number, error={"code": _METHOD_NOT_FOUND, "message": "Method not found"})
            return
        outcome = {"outcome": "cancelled"}
        # Never `reject_always`, which the agent would remember as its user's choice.
        for option in items(params, "options"):
            if text(option, "kind") == "reject_once" and not self._aborting:
                outcome = {"outcome": "selected", "optionId": text(option, "optionId")}
                break
        yield _rpc(id=number, result={"outcome": outcome})
        yield Alive("declined a permission request")

    def _update(self, update: object) -> Iterator[Event]:
        match text(update, "sessionUpdate"):
            case "agent_message_chunk" if text(update, "content", "text"):
                yield from self.say(text(update, "content", "text"))
            case "agent_message_chunk" | "agent_thought_chunk":
                yield Progress("receiving the model's response")
            case "plan":
                yield Progress("planning")
            case "tool_call" | "tool_call_update" as kind:
                self.new_paragraph()
                call = label(update, "toolCallId")
                if text(update, "status") in ("completed", "failed"):
                    yield from self.close(call)
                elif kind == "tool_call" and not self.is_open(call):
                    yield from self.open(call, _tool_name(update))
                else:
                    yield Progress("running a tool")


def _tool_name(call: object) -> str:
    """A title often holds the tool's arguments, which must not reach the chat."""
    title = label(call, "title")
    if title.replace("-", "_").isidentifier():
        return title
    return label(call, "kind") or "tool"


def _rpc(**message: object) -> Send:
    return send({"jsonrpc": "2.0", **message})
