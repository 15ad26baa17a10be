"""The results as Markdown: a table for each host, and the sums."""

from collections.abc import Iterator, Mapping

from benchmarks.gateways.trial import FAULTS, Got, Result

HOSTS = {"nanobot": "nanobot-ai", "hermes": "hermes-agent", "langgraph": "FastAPI and LangGraph"}
COLUMNS = {"alone": "Host alone", "idle": "Only `idle_timeout`", "recommended": "Recommended"}
WORDS = {
    Got.NOTHING: "Nothing by {} s",
    Got.TOLD: "Told at {} s",
    Got.NO_TOOL: "Answered without the tool at {} s",
    Got.ANSWERED: "Answered at {} s",
    Got.STOPPED: "Stopped in {} s",
}

Results = Mapping[tuple[str, str, str], Result]
"""By host, fault and column."""


def compare(ours: Result, alone: Result, limit: int) -> str:
    """Worse in any one way is "worse". Times that differ by under half the limit are the same."""
    margin = limit / 2
    gains = [
        ours.got - alone.got,
        bool(alone.next_fails) - bool(ours.next_fails),
        bool(alone.harm) - bool(ours.harm),
        int((alone.neighbour_waited - ours.neighbour_waited) / margin),
    ]
    if ours.got == alone.got != Got.NOTHING:
        gains.append(int((alone.seconds - ours.seconds) / margin))
    return "worse" if min(gains) < 0 else "better" if max(gains) > 0 else "same"


def describe(result: Result, fault: str, limit: int) -> str:
    parts = [WORDS[result.got].format(round(result.seconds))]
    if fault in ("loop", "slow"):
        parts.append(f"model calls: {result.model_calls}")
    if result.next_fails:
        parts.append(f"**then: {result.next_fails}**")
    if result.harm:
        parts.append(f"**other chat: {result.harm}**")
    elif result.neighbour_waited > limit / 2:
        parts.append(f"other chat waited {result.neighbour_waited:.0f} s")
    return "; ".join(parts)


def report(results: Results, limit: int) -> Iterator[str]:
    verdicts = {
        (host, fault, column): compare(result, results[host, fault, "alone"], limit)
        for (host, fault, column), result in results.items()
        if column != "alone" and (host, fault, "alone") in results
    }

    def cell(key: tuple[str, str, str]) -> str:
        text = describe(results[key], key[1], limit) if key in results else "-"
        return f"{text} ({verdicts[key]})" if key in verdicts else text

    for host in HOSTS:
        faults = [f for f in FAULTS if any((host, f, column) in results for column in COLUMNS)]
        if faults:
            yield from _heading(HOSTS[host])
            for fault in faults:
                yield _row(FAULTS[fault], *(cell((host, fault, column)) for column in COLUMNS))
            yield ""

    sums = {
        "Cells": lambda key: True,
        "Better than the host alone": lambda key: verdicts.get(key) == "better",
        "The same": lambda key: verdicts.get(key) == "same",
        "Worse": lambda key: verdicts.get(key) == "worse",
        "The person got nothing": lambda key: results[key].got == Got.NOTHING,
        "The next message failed": lambda key: bool(results[key].next_fails),
        "Another chat was hurt": lambda key: bool(results[key].harm),
    }
    yield from _heading("All hosts")
    for name, counts in sums.items():
        totals = (sum(counts(key) for key in results if key[2] == column) for column in COLUMNS)
        yield _row(name, *map(str, totals))


def _heading(title: str) -> list[str]:
    return [_row(title, *COLUMNS.values()), _row(*["---"] * (1 + len(COLUMNS)))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
