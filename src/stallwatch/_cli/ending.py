"""From a run's outcome to an exit status, and to words where the status does not say enough.

`Outcome.message` is not used: it is written for a chat, and hides what an operator needs.
"""

import errno
import math
import signal
from dataclasses import dataclass

from stallwatch._cli import exits
from stallwatch._cli.arguments import flag
from stallwatch._cli.context import Context
from stallwatch._cli.relay import Relay
from stallwatch._cli.text import exact_duration, quoted, tool_durations
from stallwatch._cli.verdicts import Sources, reached
from stallwatch._core.deadlines import Verdict
from stallwatch._core.durations import format_duration
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Limits
from stallwatch._core.messages import STORE
from stallwatch._core.outcome import Outcome
from stallwatch._core.redaction import redacted, redacted_text
from stallwatch._core.text import one_line
from stallwatch._workers.process.command import CommandResult

_NO_STORE = "after {} of waiting for the store to answer"
_TAKEN_AWAY = {
    Reason.BUSY: "Session {} is in use.",
    Reason.OVERLOADED: "Session {} could not be locked, as the store cannot be reached.",
    Reason.EVICTED: "Stopped, as the lock on session {} could not be renewed.",
}


@dataclass(frozen=True)
class Ending:
    context: Context
    relay: Relay
    outcome: Outcome[CommandResult]
    limits: Limits
    sources: Sources
    verdict: Verdict | None

    def report(self) -> int:
        """Gives the exit status."""
        if self.outcome.ok:
            status = 0
        elif self.outcome.state is State.FAILED:
            status = self._failed()
        elif self.outcome.state is State.TIMED_OUT:
            status = self._timed_out()
        else:
            status = self._cancelled()
        if self.outcome.liveness is not Liveness.EXITED:
            self._say("Its processes could not be confirmed as stopped, and may still run.")
        return status

    def _failed(self) -> int:
        error, result = self.outcome.error, self.outcome.partial
        if self.relay.worker.agent is None:
            return self._not_started(error)
        code = result.exit_code if result and self.outcome.reason is Reason.EXITED else 0
        if not self.relay.is_plain or code is None:
            assert error is not None
            self._say(redacted_text(error))
        elif code < 0 and -code not in (signal.SIGINT, signal.SIGPIPE):  # As a shell would.
            self._say(f"{self._program}: {signal.strsignal(-code) or f'Signal {-code}'}")
        if code is None:
            return exits.OWN_FAILURE
        return exits.signalled(-code) if code < 0 else code or exits.FAILED

    def _not_started(self, error: BaseException | None) -> int:
        if isinstance(error, OSError) and error.filename == self.relay.worker.command.argv[0]:
            self._say(f"Cannot run {self._program}: {error.strerror}.")
            return exits.NOT_FOUND if error.errno == errno.ENOENT else exits.CANNOT_EXECUTE
        self._say(f"Cannot start {self._program}: {error}")
        return exits.OWN_FAILURE

    def _timed_out(self) -> int:
        assert self.verdict is not None
        reason, limit = self.verdict.reason, self.verdict.limit
        field = self.verdict.field or f"{reason}_timeout"
        if reason is Reason.REPETITION:
            return self._repeated(int(limit), self.verdict.clues.repeated_tools)
        for_store = reason is Reason.QUEUE and self.verdict.subject == STORE
        when = _NO_STORE.format(exact_duration(limit)) if for_store else reached(reason, limit)
        self._say(f"Timed out {when} ({self.sources.of(field)}).")
        if reason is not Reason.QUEUE:
            self._say_whereabouts()
            self._suggest("To continue")
            self._suggest("With more time", flag(field), self._raised(field, limit))
        return exits.TIMED_OUT

    def _repeated(self, limit: int, tools: tuple[str, ...]) -> int:
        tools = tuple(map(redacted, tools))
        named, source = ", ".join(map(quoted, tools)), self.sources.of("repeat_limit")
        self._say(f"Stopped for repeating earlier steps with {named}, {limit} in a row ({source}).")
        self._suggest("To continue")
        exempt = ",".join((*self.limits.repeat_exempt, *tools))
        self._suggest("If it is polling", flag("repeat_exempt"), exempt)
        return exits.TIMED_OUT

    def _raised(self, field: str, limit: float) -> str:
        if field != "quiet_tools":
            return _twice(limit)
        hidden = self.verdict and self.verdict.clues.hidden_tool
        tools = {**({hidden: limit} if hidden else {}), **(self.limits.quiet_tools or {})}.items()
        return tool_durations({name: time * 2 if time == limit else time for name, time in tools})

    def _cancelled(self) -> int:
        reason, signals = self.outcome.reason, self.context.signals
        if reason in _TAKEN_AWAY:
            self._say(_TAKEN_AWAY[reason].format(quoted(self.outcome.session or "")))
            status = exits.OWN_FAILURE
        elif signals.received:
            self._say(f"Stopped by {signal.Signals(signals.received).name}.")
            status = signals.status
        else:
            replaced = reason is Reason.SUPERSEDED
            self._say("Replaced by a newer run." if replaced else "Cancelled by another process.")
            status = exits.signalled(signal.SIGTERM)
        if self.relay.worker.agent is not None and reason is not Reason.SUPERSEDED:
            self._suggest("To continue")
        return status

    def _say_whereabouts(self) -> None:
        activity = self.outcome.activity
        ago = format_duration(activity.seconds_since_activity)
        if activity.current_tool is not None:
            tool = quoted(one_line(activity.current_tool, 60))
            self._say(f"It was in the tool {tool}, and last active {ago} ago.")
        elif not self.relay.is_plain and (doing := one_line(activity.last_activity_desc, 60)):
            self._say(f"Its last activity was {ago} ago: {doing}.")
        elif self.relay.is_plain and not activity.last_activity_desc:
            self._say("It wrote nothing.")
            if not self.relay.worker.command.terminal:
                self._say("If it buffers its output, try --terminal.")
            if not self.relay.worker.command.watch:
                self._say("If it works on files in silence, try --watch-path.")

    def _suggest(self, purpose: str, *options: str) -> None:
        if self.context.settings.store is not None:
            command = self.context.command("continue", *options, session=self.outcome.session)
            self._say(f"{purpose}: {command}")

    def _say(self, line: str) -> None:
        self.context.console.say(line)

    @property
    def _program(self) -> str:
        return quoted(self.relay.worker.command.argv[0])


def _twice(seconds: float) -> str:
    return format_duration(math.ceil(seconds * 2)).replace(" ", "").replace("min", "m")
