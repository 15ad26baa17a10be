"""Reporting a program's activity for it, from the events of its protocol."""

from contextlib import suppress
from typing import cast

from stallwatch._core.errors import Interrupted
from stallwatch._formats.protocols import events as said
from stallwatch._tracking.spans import Span, SpanContext
from stallwatch._tracking.tracker import Tracker


class Reporter:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._spans: dict[str | None, SpanContext] = {}
        self._doing = ""

    def wrote(self) -> None:
        """Output is a sign of life, whatever it turns out to mean."""
        self.tracker.keepalive(self._doing)

    def report(self, event: said.Event) -> None:
        tracker = self.tracker
        match event:
            case said.Text(is_progress=True):
                self._doing = "writing output"
                tracker.touch(self._doing)
            case said.Progress(description):
                self._doing = description
                tracker.touch(description)
            case said.Alive(description):
                self._doing = description
                tracker.keepalive(description)
            case said.Ready():
                tracker.ready()
            case said.Opened(key, name, hidden):
                span = tracker.api_call() if key is None else tracker.tool(name)
                cast(Span, span).is_hidden = hidden
                with suppress(Interrupted):  # Another thread has just cancelled the run.
                    span.__enter__()
                    self._spans[key], self._doing = span, ""  # The tracker names an open span.
            case said.Closed(key, failed) if key in self._spans:
                self._spans.pop(key).__exit__(RuntimeError if failed else None, None, None)
