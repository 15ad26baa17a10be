"""Reporting a program's activity for it, from the events of its protocol."""

from typing import Literal

from stallwatch._formats.fingerprints import UNKNOWN, fingerprint, result_fingerprint
from stallwatch._formats.protocols import events as said
from stallwatch._tracking.span import Span
from stallwatch._tracking.tracker import Tracker


class Reporter:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._spans: dict[str | None, Span] = {}
        self._doing = ""
        self._steps: dict[str | None, tuple[str, dict[str, bytes]]] = {}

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
                kind: Literal["model", "tool"] = "model" if key is None else "tool"
                self._spans[key] = tracker.begin(kind, "" if key is None else name, hidden=hidden)
                self._doing = ""  # The tracker names an open span.
                if key is not None and tracker.counts_repeats:
                    self._steps[key] = (name, {})
            case said.RetryAfter(seconds):
                tracker.retry_after(seconds)
            case said.ToolData(key, parts, is_result) if key in self._steps:
                hash_of = result_fingerprint if is_result else fingerprint
                self._steps[key][1].update({part: hash_of(parts[part]) for part in parts})
            case said.Closed(key, failed) if key in self._spans:
                self._spans.pop(key).end(RuntimeError() if failed else None)
                if step := self._steps.pop(key, None):
                    tracker.tool_result(step[0], step[1] or UNKNOWN, failed)
