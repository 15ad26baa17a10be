"""The link from an agent's error back to the verdict that cut one of its steps."""

from collections.abc import Iterator

from stallwatch._core.catalogue import Catalogue
from stallwatch._core.deadlines import Verdict
from stallwatch._core.durations import format_duration
from stallwatch._core.errors import Stalled, chain_of
from stallwatch._core.lifecycle import Reason


def stalled_by(verdict: Verdict, words: Catalogue, what: str, tool: str | None) -> Stalled:
    """The error of a step that is cut. That of a tool is for the model to read."""
    if verdict.reason is not Reason.STALLED:
        error = Stalled(f"The {what} was stopped for {verdict.reason}.")
    elif tool is not None:
        error = Stalled(words("note_tool_cut", name=tool, limit=words.duration(verdict.limit)))
    else:
        limit = format_duration(verdict.limit)
        error = Stalled(f"The {what} stalled: it was stopped after {limit} with no progress.")
    vars(error)["_verdict"] = verdict._replace(scope=None)
    return error


def verdict_behind(
    error: BaseException | None, run_id: str, *, only_causes: bool
) -> Verdict | None:
    """The cut in this run that an error leads to, through causes, contexts and groups."""
    return next((each for each in _verdicts(error, only_causes) if each.run_id == run_id), None)


def comes_from_another_run(error: BaseException | None, run_id: str) -> bool:
    """A task that two runs await raises its `Stalled` in both, with the text of one of them."""
    return any(each.run_id != run_id for each in _verdicts(error, only_causes=False))


def _verdicts(error: BaseException | None, only_causes: bool) -> Iterator[Verdict]:
    for each in chain_of(error, only_causes=only_causes):
        if isinstance(each, Stalled) and "_verdict" in vars(each):
            yield vars(each)["_verdict"]
