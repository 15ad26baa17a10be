"""Three real gateways meet twelve faults: alone, with only idle_timeout, and as recommended.

Each cell has a new process, in a network that holds only the scripted model. A host has its own
timeouts set to the limit, with stallwatch too. Only as recommended are the wall-clock timeouts of
its tools left as shipped, where tool_idle_timeout can take their place.
"""

import argparse
import asyncio
import itertools
import json
import shutil
import sys
from dataclasses import asdict

from benchmarks.gateways.chats import ROOT, opened
from benchmarks.gateways.report import COLUMNS, HOSTS, Results, describe, report
from benchmarks.gateways.trial import FAULTS, Result, applies, run_trial
from tests.agents import loopback

LIMIT = 10
SETTINGS: dict[str, dict[str, object] | None] = {
    "alone": None,
    "idle": {"idle_timeout": LIMIT},
    "recommended": {
        "idle_timeout": LIMIT,
        "call_idle_timeout": LIMIT,
        "tool_idle_timeout": LIMIT,
        "repeat_limit": 10,
    },
}
FILES = ROOT / ".agents" / "gateways" / "trials"


async def run_cell(host: str, fault: str, column: str) -> Result:
    home = FILES / f"{host}-{fault}-{column}"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    async with opened(host, LIMIT, SETTINGS[column], home) as chats:
        result = await run_trial(chats, fault, LIMIT)
    seen = {"result": asdict(result), "refusals": chats.model.refusals, "shown": chats.shown}
    (home / "seen.json").write_text(json.dumps(seen, indent=1))
    print(f"{home.name}: {describe(result, fault, LIMIT)}", file=sys.stderr)
    return result


async def run_all(cells: list[tuple[str, str, str]], at_once: int) -> Results:
    waiting, results = iter(cells), {}

    async def work() -> None:
        for cell in waiting:
            try:
                results[cell] = await run_cell(*cell)
            except RuntimeError as error:
                print(f"{'-'.join(cell)}: {error}", file=sys.stderr)

    await asyncio.gather(*(work() for _ in range(at_once)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateways", description=__doc__)
    for name, choices in (("hosts", HOSTS), ("faults", FAULTS), ("columns", COLUMNS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--at-once", type=int, default=4, help="cells; default: %(default)s")
    args = parser.parse_args()
    if not loopback.available():
        raise SystemExit("The hosts need a network of their own: `unshare --user --net` must work.")
    wanted = itertools.product(args.faults, args.columns, args.hosts)
    cells = [(host, fault, column) for fault, column, host in wanted if applies(host, fault)]
    results = asyncio.run(run_all(cells, max(args.at_once, 1)))
    print(f"The limit is {LIMIT} s.\n", *report(results, LIMIT), sep="\n")
    print(f"\nEach cell's log, and all that its chats saw, are in {FILES.relative_to(ROOT)}.")
    if missing := len(cells) - len(results):
        raise SystemExit(f"{missing} cells could not be run.")


if __name__ == "__main__":
    main()
