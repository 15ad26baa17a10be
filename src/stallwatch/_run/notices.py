"""Putting into words the notices that a look has found due."""

from stallwatch._core import messages
from stallwatch._core.activity import Reading
from stallwatch._core.deadlines import Assessment
from stallwatch._core.lifecycle import Reason
from stallwatch._run.observers import Announcing


def send_notices(run: Announcing, due: Assessment, reading: Reading, now: float) -> None:
    """The caller holds the run's lock, so that no `resumed` comes before its warning."""
    words, log = run.plan.words, run.state.log
    if due.warn:
        log.warned(now, of_progress=due.warn is Reason.PROGRESS)
        coming = None if run.plan.limits.observe_only else due.coming
        text = messages.idle_warning(words, due.warn, log.snapshot(), coming, now)
        run.announce("idle_warning", text)
    if due.warn_of_repeats:
        length, tools, _ = reading.repeats
        run.announce("repeat_warning", messages.repeating(words, length, tools))
    if due.notice and due.sent:
        silent = due.sent.has_warned(reading)
        text = messages.still_working(words, now - reading.started, log.snapshot(), silent)
        run.announce("still_working", text)
