"""`python -m benchmarks [--fault TEXT] [PART ...]` prints Markdown tables."""

import argparse
import asyncio
import os
import platform
import shutil
import time
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from . import costs, crowds, hedging, stores
from .faults.matrix import matrix
from .faults.rows import COLUMNS, FAULTS
from .peers import filter_logging

PARTS = ("costs", "crowds", "hedging", "stores", "faults")
BASELINE = "the fixed poll loop"
UNITS = {"ns": 1e9, "µs": 1e6, "ms": 1e3, "% of a core": 100, "KB": 1e-3}


class Ratio(NamedTuple):
    measure: str
    against: str
    target: float | None
    unit: str
    figures: Sequence[float]

    @property
    def value(self) -> float:
        return self.figures[0] / self.figures[1]

    def cells(self) -> list[str]:
        ours, theirs = (f"{digits(each * UNITS[self.unit])} {self.unit}" for each in self.figures)
        ratio = digits(self.value) + (" (missed)" if self.value > (self.target or inf) else "")
        budget = f"≤ {self.target:g}" if self.target else ""
        return [self.measure, ours, self.against, theirs, ratio, budget]


def digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}" if number >= 1 else f"{number:.2g}"


def heading(title: str) -> None:
    """The section of docs/benchmarks.md that the next tables belong in."""
    print(f"\n## {title}")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(row), "|", flush=True)


def cost_ratios() -> list[Ratio]:
    touch, isolated = asyncio.run(costs.touch()), asyncio.run(costs.isolated_run())
    task, rival = asyncio.run(costs.task_run()), "`Timeout.reschedule()`"
    thread, turn = asyncio.run(costs.thread_run()), asyncio.run(costs.turn())
    return [
        Ratio("`touch()`", rival, 0.2, "ns", touch),
        Ratio("CPU of a no-op task run", "`wait_for(create_task())`", 4, "µs", task),
        Ratio("CPU of a no-op thread run", BASELINE, 3, "µs", thread),
        Ratio("CPU of a turn of the openai SDK", "the bare SDK", 1.1, "ms", turn[::2]),
        Ratio("The same with `repeat_limit`", "the bare SDK", 1.3, "ms", turn[1:]),
        Ratio("Time of a no-op `Isolated` run", "a bare interpreter", 3, "ms", isolated),
    ]


def crowd_ratios() -> list[Ratio]:
    got = crowds.measure(crowds.memory, rounds=1)
    got |= crowds.measure(crowds.looks, rounds=1)
    got |= crowds.measure(crowds.waiting)
    idle = [quiet + looks for quiet, looks in zip(got["idle"], got["looks"], strict=True)]
    return [
        Ratio("Idle CPU, 10,000 waiting runs", BASELINE, 0.03, "% of a core", idle),
        Ratio("Memory for each waiting run", BASELINE, 1.5, "KB", got["memory"]),
        Ratio("p99 verdict lateness among 10,000 runs", BASELINE, 0.01, "ms", got["lateness"]),
    ]


def hedging_rows() -> list[list[str]]:
    return [
        [way, *map(str, counts), "never" if p99 == inf else f"{p99:.1f} s", f"{extra:.1%}"]
        for way, (*counts, p99, extra) in asyncio.run(hedging.each_way()).items()
    ]


def store_rows() -> list[list[str]]:
    rates = asyncio.run(stores.runs_each_second())
    return [[store, *(f"{rate:,.0f}" for rate in each)] for store, each in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--fault", default="", help="only the faults with this text in their name")
    options, began = parser.parse_args(), time.monotonic()
    if not set(parts := options.parts or PARTS) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if not (faults := [name for name in FAULTS if options.fault.lower() in name.lower()]):
        parser.error(f"the faults are: {'; '.join(FAULTS)}")
    if "stores" in parts and not shutil.which("redis-server"):
        parser.error("the part stores needs redis-server")
    filter_logging()
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")

    ratios = cost_ratios() if "costs" in parts else []
    ratios += crowd_ratios() if "crowds" in parts else []
    head = ["Measure", "stallwatch", "Against", "Its figure", "Ratio", "Budget"]
    if ratios:
        heading("Costs")
        table(head, [ratio.cells() for ratio in ratios])
    if "hedging" in parts:
        heading("Hedging")
        columns = ("Answered", "Slow turns lost", "Lost though a second try would answer")
        table(["", *columns, "p99 to the first token", "Extra requests"], hedging_rows())
    if "stores" in parts:
        heading("Stores")
        table(["Runs each second", "One at a time", f"{stores.MANY} at once"], store_rows())
    if "faults" in parts:
        heading("Faults")
        table(["Fault", *COLUMNS], asyncio.run(matrix(faults)))
    print(f"\nMeasured in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
