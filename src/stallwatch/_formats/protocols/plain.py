"""Any program: the prompt is its input, output is progress, and status 0 is completion."""

import codecs

from stallwatch._formats.protocols.base import Parser
from stallwatch._formats.protocols.events import Event, Settled, Text
from stallwatch._formats.redraws import Redraws


class Plain(Parser):
    resumes = False
    stderr_is_progress = True

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> list[Event]:
        text = self._decoder.decode(data)
        return [Text(text)] if text else []

    def end(self, exit_code: int | None) -> list[Event]:
        rest = self._decoder.decode(b"", final=True)
        events: list[Event] = [Text(rest)] if rest else []
        return [*events, Settled()] if exit_code == 0 else events


class PlainOnTerminal(Plain):
    """Output that only turns a spinner or counts the time is not progress."""

    def __init__(self, prompt: str, resume: str | None, cwd: str) -> None:
        super().__init__(prompt, resume, cwd)
        self._redraws = Redraws()

    def feed(self, data: bytes) -> list[Event]:
        text = self._decoder.decode(data)
        return [Text(text, is_progress=self._redraws.feed(text))] if text else []
