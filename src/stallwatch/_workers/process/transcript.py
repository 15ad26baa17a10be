"""What is kept of an agent's output, in bounded memory, and the reports that quote it."""

import os
import re
import signal
from collections.abc import Mapping
from functools import cached_property

from stallwatch._core.redaction import redacted, secrets_in, with_redacted_text, without_secrets
from stallwatch._core.text import one_line, unredacted_line
from stallwatch._formats.protocols import events as said
from stallwatch._system.process_table import Identity

MAX_TEXT = 8 * 1024 * 1024
MAX_STDERR = 64 * 1024
_CONTINUATIONS = range(0x80, 0xC0)
_TOOL = re.compile(r"[\w.-]+")


class Tail:
    """The last `limit` bytes of some UTF-8."""

    __slots__ = ("_data", "_limit", "total")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.total = 0
        """How many bytes have been added, whether they are kept or not."""

    @property
    def is_shortened(self) -> bool:
        return self.total > self._limit

    def add(self, data: bytes) -> None:
        self.total += len(data)
        self._data += data[-self._limit - 1 :]
        cut = len(self._data) - self._limit
        if cut > 0:
            latest = min(cut + 3, len(self._data))
            while cut < latest and self._data[cut] in _CONTINUATIONS:
                cut += 1
            del self._data[:cut]

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def marked_text(self) -> str:
        """If it has been shortened, its first line says so."""
        if not self.is_shortened:
            return self.text()
        kept = f"these are the last {self._limit >> 20} MB of {self.total:,} bytes"
        return f"[Shortened by stallwatch: {kept}.]\n{self.text()}"


class Transcript:
    """A program can print its environment, so no report quotes the secrets of that."""

    def __init__(self, program: str, environment: Mapping[str, str] = os.environ) -> None:
        self.answer, self.stderr = Tail(MAX_TEXT), Tail(MAX_STDERR)
        self._name = one_line(os.path.basename(program))
        self._environment = environment

    @cached_property
    def _secrets(self) -> set[str]:
        return secrets_in(self._environment)

    def without_secrets(self, event: said.Event) -> said.Event:
        """The event as it may be reported, since its words reach the log, the chat and a record."""
        match event:
            case said.Progress(description) | said.Alive(description):
                return type(event)(without_secrets(description, self._secrets))
            case said.Opened(key, name, hidden):
                # Limits go by a tool's name, which a password such as "postgres" must not change.
                secrets = [s for s in self._secrets if not (s.isalpha() and _TOOL.fullmatch(name))]
                return said.Opened(key, without_secrets(name, secrets), hidden)
        return event

    def take_answer(self) -> str:
        """The result has it from now on, and megabytes are not kept twice."""
        answer, self.answer = self.answer, Tail(MAX_TEXT)
        return answer.marked_text()

    def whereabouts(self, agent: Identity | None) -> str:
        if agent is None:
            return f"{self._name} has not started yet"
        lines = [one_line(line) for line in self._redacted_stderr().splitlines()[-10:]]
        heading = f"{self._name} (pid {agent.pid})"
        return "\n".join([f"{heading}, whose standard error ends:", *lines]) if lines else heading

    def failure(self, why: str) -> Exception:
        what = f"{self._name} failed"
        error = RuntimeError(f"{what}: {unredacted_line(why, 1000)}")
        shown = one_line(without_secrets(why, self._secrets), 1000)
        return with_redacted_text(error, f"{what}: {shown}")

    def early_exit(self, exit_code: int | None) -> Exception:
        what = f"{self._name} {_describe(exit_code)} before finishing its work"
        error = ChildProcessError(_with_last_line(what, self.stderr.text()))
        return with_redacted_text(error, _with_last_line(what, self._redacted_stderr()))

    def _redacted_stderr(self) -> str:
        text = self.stderr.text()
        if self.stderr.is_shortened:  # Its first word may be what is left of a secret.
            text = re.sub(r"^\S+", "...", text)
        return redacted(text, self._secrets)


def _with_last_line(what: str, stderr: str) -> str:
    last_words = unredacted_line(stderr.rstrip().rpartition("\n")[2])
    return f"{what}: {last_words}" if last_words else what


def _describe(exit_code: int | None) -> str:
    if exit_code is None:
        return "ended with an unknown status"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was ended by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was ended by signal {-exit_code}"
