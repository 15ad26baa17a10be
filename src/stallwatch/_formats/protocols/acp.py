"""The Agent Client Protocol, version 1: JSON-RPC, one message a line.

Three requests go out, one after another: `initialize`; one that opens or reopens a session; and
`session/prompt`, whose reply settles the run.
"""

from collections.abc import Iterator

from stallwatch._formats.fingerprints import fingerprint
from stallwatch._formats.protocols.base import (
    COMPACTION,
    METHOD_NOT_FOUND,
    JsonLines,
    Message,
    field,
    items,
    label,
    send,
    text,
)
from stallwatch._formats.protocols.events import Alive, Event, Progress, Ready, Send, Session

_CAPABILITIES = {
    "fs": {"readTextFile": False, "writeTextFile": False},
    "terminal": False,
    # Unless it is asked, an agent must keep quiet about these two kinds of work.
    "session": {"compaction": {}},
    "subagents": {},
}
_ARGUMENTS, _RESULTS = ("rawInput", "locations"), ("rawOutput", "content")
_VERSION = 1
_INITIALIZE, _OPEN, _PROMPT = 1, 2, 3
_ENDED = ("completed", "failed")
_CHUNKS = ("agent_message_chunk", "agent_thought_chunk", "compaction_summary_chunk")
_SUBAGENTS = ("task", "agent")
_TOOL_FIELDS = ("status", "content", "locations", "rawInput", "rawOutput")
_TERMINAL = ("terminal_output", "terminal_output_delta")  # An extension, for a command's output.


class Acp(JsonLines):
    handshake = True

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._awaited = _INITIALIZE
        self._session = ""
        self._aborting = False
        self._titles: dict[str, bytes] = {}

    def begin(self) -> list[Event]:
        params = {"protocolVersion": _VERSION, "clientCapabilities": _CAPABILITIES}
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
            elif self._shows_work(field(message, "params", "update")):
                yield Progress("a subagent is working")

    def _request(self, number: int, method: str, params: Message) -> Send:
        self._awaited = number
        return _rpc(id=number, method=method, params=params)

    def _reply(self, message: Message) -> Iterator[Event]:
        result = field(message, "result")
        if field(message, "error") is not None:
            words = (text(message, "error", "message"), text(message, "error", "data", "details"))
            yield self.settle(": ".join(filter(None, words)) or "it refused the request")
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
            yield _rpc(id=number, error=METHOD_NOT_FOUND)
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
        call, name = label(update, "toolCallId"), _tool_name(update)
        match text(update, "sessionUpdate"):
            case "agent_message_chunk" if text(update, "content", "text"):
                yield from self.say(text(update, "content", "text"))
            case chunk if chunk in _CHUNKS and self._shows_work(update):
                yield Progress("receiving the model's response")
            case "plan" if self._shows_work(update):
                yield Progress("planning")
            case "tool_call" | "tool_call_update" as kind:
                self.new_paragraph()
                shows_work = self._shows_work(update)
                if text(update, "status") in _ENDED:
                    yield from self._step(call, update)
                    self._titles.pop(call, None)
                    yield from self.close(call)
                elif kind == "tool_call" and not self.is_open(call):
                    # ACP has no kind for a subagent, and agents give theirs the kind "think".
                    hidden = name.lower() in _SUBAGENTS or text(update, "kind") == "think"
                    yield from self.open(call, name, hidden=hidden)
                elif shows_work:
                    yield Progress("running a tool")
                if self.is_open(call):
                    yield from self._step(call, update)
            case "compaction_update" if text(update, "status") == "in_progress":
                yield from self.open(COMPACTION, COMPACTION, hidden=True)
            case "compaction_update" if self.is_open(COMPACTION) and text(update, "status"):
                yield from self.close(COMPACTION, failed=text(update, "status") != "completed")
            case "subagent_update":
                child, state = label(update, "sessionId"), text(update, "state", "state")
                if state == "running":
                    yield from self.open(child, "Agent", hidden=True)
                elif state == "idle" and self.is_open(child):
                    yield from self.close(child)

    def _step(self, call: str, update: object) -> Iterator[Event]:
        """Gemini CLI gives a call's arguments only in its title.

        Calls that have a title such as "Reading a file" and nothing else cannot be told apart, so
        a title is passed on only with something more.
        """
        if self.is_open(call) and (title := text(update, "title")):
            self._titles[call] = fingerprint(title)
        if data := list(self.tool_data(call, update, _ARGUMENTS, _RESULTS)):
            yield from data
            yield from self.tool_data(call, {"title": self._titles.get(call)}, ["title"])

    def _shows_work(self, update: object) -> bool:
        match text(update, "sessionUpdate"):
            case chunk if chunk in _CHUNKS:
                kind = text(update, "content", "type")
                return bool(text(update, "content", "text")) or kind not in ("", "text")
            case "plan":
                return self.is_news("plan", items(update, "entries"))
            case "tool_call" | "tool_call_update":
                call = label(update, "toolCallId")
                news = [self.is_news(f"{key} {call}", field(update, key)) for key in _TOOL_FIELDS]
                return any(news) or any(text(update, "_meta", key, "data") for key in _TERMINAL)
        return False


def _tool_name(call: object) -> str:
    """A title often holds the tool's arguments, which must not reach the chat."""
    title = label(call, "title")
    plain_title = title if title.replace("-", "_").isidentifier() else ""
    return label(call, "name") or plain_title or label(call, "kind") or "tool"


def _rpc(**message: object) -> Send:
    return send({"jsonrpc": "2.0", **message})
