"""Claude Code's stream-json, in both directions.

A `result` ends a turn, but a task in the background starts another when it is done. So the run
settles when the session says that it is idle, or falls silent after a result with no task left.
"""

from collections.abc import Iterator

from stallwatch._formats.protocols.base import (
    COMPACTION,
    JsonLines,
    Message,
    field,
    items,
    label,
    retrying,
    send,
    text,
)
from stallwatch._formats.protocols.events import Alive, Event, Progress, Ready, Send, Session

_INITIALIZE, _INTERRUPT = "stallwatch-initialize", "stallwatch-interrupt"
_CONTENT = ("thinking", "partial_json", "signature", "citation")
_RECEIVING = Progress("receiving the model's response")
_DELEGATING = Progress("a subagent is working")
_SUBAGENT_TASKS = ("local_agent", "local_workflow")
_ENDED = ("completed", "failed", "stopped", "killed")


class ClaudeActivity(JsonLines):
    """What the program is doing, turn after turn. This much only listens, and never settles."""

    def __init__(self, prompt: str = "", resume: str | None = None, cwd: str = "") -> None:
        super().__init__(prompt, resume, cwd)
        self.in_turn = False
        self._subagents: set[str] = set()
        self._streamed_id: str | None = None

    def abort(self) -> list[Event]:
        if self.settled or not (self.in_turn or self._subagents):
            return []
        return [_request(_INTERRUPT, "interrupt")]

    def read(self, message: Message) -> Iterator[Event]:
        is_own = not text(message, "parent_tool_use_id")
        match text(message, "type"):
            case "system":
                yield from self._system(message)
            case "stream_event" if is_own:
                yield from self._streamed(field(message, "event"))
            case "assistant":
                yield from self._answered(message, is_own)
            case "user":
                for block in items(message, "message", "content"):
                    if text(block, "type") == "tool_result":
                        call = label(block, "tool_use_id")
                        yield from self.tool_data(call, block, result=["content"])
                        yield from self.close(call)
            case "result":
                self.in_turn = False
                if not self._subagents:
                    yield from self.close_all()

    def _system(self, message: Message) -> Iterator[Event]:
        task, status = label(message, "task_id"), text(message, "status")
        match text(message, "subtype"):
            case "init":
                self.in_turn = True
                yield Alive("continuing")
            case "status" if status == "compacting":
                yield from self.open(COMPACTION, COMPACTION, hidden=True)
            case "status":
                if self.is_open(COMPACTION):
                    failed = text(message, "compact_result") == "failed"
                    yield from self.close(COMPACTION, failed=failed)
                if status == "requesting":
                    yield from self.open(None)
            case "thinking_tokens":
                yield _RECEIVING
            case "api_retry":
                yield from self.close(None, failed=True)
                yield from retrying(field(message, "retry_delay_ms"))
            case "task_started" if text(message, "task_type") in _SUBAGENT_TASKS:
                # A subagent sends no deltas, and in the background it outlasts its tool call.
                yield from self.open(task, "Agent", hidden=True)
                if self.is_open(task):
                    self._subagents.add(task)
            case "task_progress" if task in self._subagents:
                counts = [field(message, "usage", key) for key in ("total_tokens", "tool_uses")]
                if any(counts) and self.is_news(task, counts):
                    yield _DELEGATING
            case "task_progress" if self.is_news(task, text(message, "summary")):
                # This is the status of an MCP call that has moved to the background.
                yield Progress("running a tool")
            case "task_notification":
                yield from self._task_ended(task, status)
            case "task_updated" if (status := text(message, "patch", "status")) in _ENDED:
                yield from self._task_ended(task, status)  # The notification may never come.

    def _task_ended(self, task: str, status: str) -> Iterator[Event]:
        if task in self._subagents:
            self._subagents.remove(task)
            yield from self.close(task, failed=status != "completed")

    def _streamed(self, event: object) -> Iterator[Event]:
        match text(event, "type"):
            case "message_start":
                self._streamed_id = label(event, "message", "id")
                yield from self.open(None)
            case "content_block_delta" if text(event, "delta", "text"):
                yield from self.say(text(event, "delta", "text"))
            case "content_block_delta" if any(field(event, "delta", key) for key in _CONTENT):
                yield _RECEIVING
            case "message_stop":
                self.new_paragraph()
                yield from self.close(None)

    def _answered(self, message: Message, is_own: bool) -> Iterator[Event]:
        if field(message, "error"):  # Its text is the program's account of a failed call.
            if is_own:
                yield from self.close(None, failed=True)
            return
        is_new = is_own and label(message, "message", "id") != self._streamed_id
        if is_new:
            self.new_paragraph()
            yield from self.close(None)
        elif not is_own:
            yield _DELEGATING
        for block in items(message, "message", "content"):
            if text(block, "type") == "tool_use":
                yield from self.open(label(block, "id"), label(block, "name") or "tool")
                yield from self.tool_data(label(block, "id"), block, ["input"])
            elif is_new:
                yield from self.say(text(block, "text"))


class Claude(ClaudeActivity):
    handshake = True
    resume_flag = "--resume"
    environment = (("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS", "1"),)

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._prompted = self._aborting = self._has_result = self._has_tasks = False

    @property
    def seems_done(self) -> bool:
        return self._has_result and not (self.in_turn or self._has_tasks or self._subagents)

    def begin(self) -> list[Event]:
        return [_request(_INITIALIZE, "initialize")]

    def abort(self) -> list[Event]:
        self._aborting = True
        return super().abort()

    def read(self, message: Message) -> Iterator[Event]:
        yield from super().read(message)
        match text(message, "type"), text(message, "subtype"):
            case "control_response", _ if text(message, "response", "request_id") == _INITIALIZE:
                yield from self._initialized(field(message, "response"))
            case "control_request", _:
                yield _decline(message)
                yield Alive("declined a question")
            case "system", "init" if session := label(message, "session_id"):
                yield Session(session)
            case "system", "background_tasks_changed":
                self._has_tasks = bool(items(message, "tasks"))
            case "system", "session_state_changed" if text(message, "state") == "idle":
                if self._has_result:
                    yield self.settle()
            case "result", _ if field(message, "is_error") is True:
                errors = "; ".join(filter(None, map(text, items(message, "errors"))))
                yield self.settle(text(message, "result") or errors or "its turn failed")
            case "result", _:
                self._has_result = True

    def _initialized(self, response: object) -> Iterator[Event]:
        if text(response, "subtype") == "error":
            yield self.settle(text(response, "error") or "it refused the request")
        elif not self._prompted and not self._aborting:
            self._prompted = self.in_turn = True
            yield Ready()
            yield send({"type": "user", "message": {"role": "user", "content": self.prompt}})


def _request(request_id: str, subtype: str) -> Send:
    request = {"subtype": subtype}
    return send({"type": "control_request", "request_id": request_id, "request": request})


def _decline(message: Message) -> Send:
    reason = "Nobody is there to answer."
    response: Message = {"subtype": "error", "error": reason}
    if text(message, "request", "subtype") == "can_use_tool":
        response = {"subtype": "success", "response": {"behavior": "deny", "message": reason}}
    response["request_id"] = text(message, "request_id")
    return send({"type": "control_response", "response": response})
