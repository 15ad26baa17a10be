"""opencode's one-shot mode: `opencode run --format json`.

It reports whole parts only, so a tool is first heard of when it has ended. A step that finishes
with "stop" is nearly always the last, but the step that compacts a long conversation finishes that
way too, and the work goes on at once. So it is the exit, or a short silence, that settles the run.
"""

from collections.abc import Iterator

from stallwatch._formats.protocols.base import JsonLines, Message, field, label, text
from stallwatch._formats.protocols.events import Alive, Event, Finishing, Progress, Ready, Session


class Opencode(JsonLines):
    resume_flag = "--session"

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._ready = False
        self._session = ""
        self._used_tool = self._finished_after_tool = False
        self._finish = ""
        self._error: str | None = None

    @property
    def _finishing(self) -> bool:
        # Some providers say "stop" for a step that called a tool, and opencode goes on.
        return self._finish == "stop" and not self._finished_after_tool

    def end(self, exit_code: int | None) -> list[Event]:
        events = super().end(exit_code)
        if self._error is not None:
            events.append(self.settle(self._error))
        elif self._finishing or (self._finish in ("stop", "length") and exit_code == 0):
            events.append(self.settle())
        return events

    def read(self, message: Message) -> Iterator[Event]:
        if not self._ready:
            self._ready = True
            yield Ready()
        if not self._session and (session := label(message, "sessionID")):
            self._session = session
            yield Session(session)
        part = field(message, "part")
        match text(message, "type"):
            case "step_start":
                self._used_tool, self._finish = False, ""
                yield from self.close(None, failed=True)  # A retry starts a step anew.
                yield from self.open(None)
            case "text" if field(part, "synthetic") is True:
                self._finish = ""
                yield Progress("continuing")
            case "text":
                self.new_paragraph()
                yield from self.say(text(part, "text"))
            case "reasoning":
                yield Progress("receiving the model's response")
            case "tool_use":
                self._used_tool = True
                call = label(part, "callID")
                yield from self.open(call, label(part, "tool") or "tool")
                yield from self.tool_data(
                    call, field(part, "state"), ["input"], ["output", "error"]
                )
                yield from self.close(call)
            case "step_finish":
                self._finish, self._error = label(part, "reason"), None
                self._finished_after_tool, self._used_tool = self._used_tool, False
                yield from self.close(None)
                if self._finishing:
                    yield Finishing()
            case "error":
                error = field(message, "error")
                self._error = text(error, "data", "message") or text(error, "name") or "an error"
                yield from self.close(None, failed=True)
                yield Alive("reported an error")
