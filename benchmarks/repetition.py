"""Replays recorded runs under `repeat_limit`, and counts those that are warned or stopped.

    python -m benchmarks.repetition runs.jsonl.gz [--limit 10]

Each line of the file is a JSON object with `source`, `success` and `steps`. A step is a list that
begins with the tool, its arguments and its result, of which the last two may be hashes.
"""

import argparse
import asyncio
import gzip
import json
from collections import Counter, defaultdict

import structlog

from stallwatch import Reason, Settings, Supervisor, current
from stallwatch.testing import ManualClock


async def replay(supervisor, clock, steps):
    """The outcome of one recorded run, whether it was warned, and its longest streak."""
    notices, finished, longest = [], asyncio.Event(), 0
    trackers = asyncio.Queue()

    async def agent():
        trackers.put_nowait(current())
        await finished.wait()

    run = supervisor.start(agent, notify=notices.append)
    tracker = await trackers.get()
    for step in steps:
        tracker.tool_result(*step[:3])
        if repeats := tracker.snapshot().repeats:
            longest = max(longest, repeats)
            await clock.advance(0)
    finished.set()
    return await run.wait(), bool(notices), longest


async def measure(runs, limit):
    """Counts by source and success, of the runs with more steps than the limit."""
    clock, rows = ManualClock(), defaultdict(Counter)
    async with Supervisor(Settings(repeat_limit=limit), clock=clock) as supervisor:
        for run in runs:
            if len(run["steps"]) <= limit:
                continue
            outcome, warned, longest = await replay(supervisor, clock, run["steps"])
            for source in (run["source"], "all"):
                row = rows[source, "successful" if run["success"] else "failed"]
                row.update(runs=1, warned=warned, stopped=outcome.reason is Reason.REPETITION)
                row["longest"] = max(row["longest"], longest)
    return rows


def _drop(*_):
    raise structlog.DropEvent


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", help="a gzipped file with a run on each line")
    parser.add_argument("--limit", type=int, default=10)
    args = parser.parse_args()
    structlog.configure(processors=[_drop])
    with gzip.open(args.corpus, "rt") as lines:
        rows = asyncio.run(measure(map(json.loads, lines), args.limit))
    print("| Source | Result | Runs | Warned | Stopped | Longest streak |\n" + "| --- " * 6 + "|")
    for key, row in sorted(rows.items()):
        cells = (*key, *(int(row[name]) for name in ("runs", "warned", "stopped", "longest")))
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
