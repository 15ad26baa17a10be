"""Pi's RPC mode: `pi --mode rpc`.

`agent_end` is not the end, since a retry or a compaction may follow. `agent_settled` is, and it
comes after a failure too: the last assistant message says which it was.

A prompt that an extension has `handled` may start turns or none, before that reply or just after.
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
from stallwatch._formats.protocols.events import Alive, Event, Progress, Ready, Session

_NOTICES = frozenset({"notify", "setStatus", "setWidget", "setTitle", "set_editor_text"})


class Pi(JsonLines):
    handshake = True
    resume_flag = "--session"

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._prompted = False
        self._aborting = False
        self._streamed = False
        self._error: str | None = None
        self._handled = self._working = False
        self._in_command = prompt.startswith("/")

    @property
    def seems_done(self) -> bool:
        return self._handled and not self._working and not self.is_open(COMPACTION)

    def begin(self) -> list[Event]:
        return [send({"id": "s", "type": "get_state"})]

    def abort(self) -> list[Event]:
        self._aborting = True
        if not self._prompted or self.settled:
            return []
        # Pi goes on with queued messages after an abort.
        return [send({"type": "clear_queue"}), send({"type": "abort"})]

    def read(self, message: Message) -> Iterator[Event]:
        match text(message, "type"):
            case "response":
                yield from self._response(message)
            case "extension_ui_request" if text(message, "method") not in _NOTICES:
                request = text(message, "id")
                yield send({"type": "extension_ui_response", "id": request, "cancelled": True})
                yield Alive("declined a question")
            case _ if not self._prompted:
                pass
            case "agent_start":
                self._working = True
            case "turn_start":
                self._working = True
                yield from self.open(None)
            case "message_update":
                update = field(message, "assistantMessageEvent")
                if text(update, "type") == "text_delta" and text(update, "delta"):
                    self._streamed = True
                    yield from self.say(text(update, "delta"))
                elif field(update, "delta") != "":
                    yield Progress("receiving the model's response")
            case "message_end" if text(message, "message", "role") == "assistant":
                yield from self._answered(message["message"])
            case "tool_execution_start":
                name = label(message, "toolName") or "tool"
                yield from self.open(label(message, "toolCallId"), name)
                yield from self.tool_data(label(message, "toolCallId"), message, ["args"])
            case "tool_execution_update":
                if self.is_news(label(message, "toolCallId"), field(message, "partialResult")):
                    yield Progress(f"running {label(message, 'toolName') or 'tool'}")
            case "tool_execution_end":
                # The result's `structuredContent` says the same again, with the time that it took.
                call, result = label(message, "toolCallId"), field(message, "result")
                yield from self.tool_data(call, result, result=["content", "details"])
                yield from self.close(call)
            case "auto_retry_start":
                yield from retrying(field(message, "delayMs"))
            case "compaction_start":
                yield from self.open(COMPACTION, COMPACTION, hidden=True)
            case "compaction_end":
                yield from self.close(COMPACTION, failed=not field(message, "result"))
            case "agent_settled":
                aborted = "it was aborted" if field(message, "aborted") is True else None
                self._working = False
                if self._error or aborted or not self._in_command:
                    yield self.settle(self._error or aborted)

    def _response(self, message: Message) -> Iterator[Event]:
        request, command = text(message, "id"), text(message, "command")
        if request in ("s", "p") and field(message, "success") is False:
            yield self.settle(text(message, "error") or "it refused the request")
        elif request == "s" and not self._prompted and not self._aborting:
            self._prompted = True
            if session := label(message, "data", "sessionId"):
                yield Session(session)
            yield Ready()
            yield send({"id": "p", "type": "prompt", "message": self.prompt})
        elif request == "p":
            self._in_command = False
            self._handled = text(message, "data", "disposition") == "handled"
        elif command == "abort" and self._aborting and field(message, "success") is True:
            yield self.settle("it was aborted")  # Answered only once Pi is idle.

    def _answered(self, answer: object) -> Iterator[Event]:
        if not self._streamed:
            for block in items(answer, "content"):
                if text(block, "type") == "text":
                    yield from self.say(text(block, "text"))
        self._streamed = False
        self.new_paragraph()
        reason = text(answer, "stopReason")
        failed = reason in ("error", "aborted")
        self._error = (text(answer, "errorMessage") or reason) if failed else None
        yield from self.close(None, failed=failed)
