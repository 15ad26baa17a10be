"""Suggests a limit from a few recorded runs, and counts how many of the rest it would stop.

    python -m benchmarks.suggested_limit runs.jsonl.gz [--source mini-swe] [--runs 20]

Each line of the file is a JSON object with `source`, `success` and `steps`. A step is a list whose
fifth item is its seconds, or null if they are not known. The whole of a step is taken for silence.
"""

import argparse
import gzip
import json
import random
import statistics

from stallwatch import Limits
from stallwatch._core.suggestion import FEWEST_RUNS, Gaps, count_stopped, suggest


def successful_runs(lines, source):
    for run in map(json.loads, lines):
        seconds = [step[4] for step in run["steps"] if step[4] is not None]
        if run["source"] == source and run["success"] and seconds:
            yield Gaps(max(seconds), max(seconds))


def trial(runs, size, seed):
    """The idle limit from one random sample, and the percentage of the rest that it stops."""
    shuffled = random.Random(seed).sample(runs, len(runs))
    limits, rest = suggest(shuffled[:size], Limits()).limits, shuffled[size:]
    return limits.idle_timeout, 100 * count_stopped(rest, limits) / len(rest)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", help="a gzipped file with a run on each line")
    parser.add_argument("--source", default="mini-swe")
    parser.add_argument("--runs", type=int, default=FEWEST_RUNS, help="the size of a sample")
    parser.add_argument("--samples", type=int, default=10_000)
    args = parser.parse_args()
    with gzip.open(args.corpus, "rt") as lines:
        runs = list(successful_runs(lines, args.source))
    if not FEWEST_RUNS <= args.runs < len(runs):
        parser.error(f"--runs must be at least {FEWEST_RUNS}, and below the {len(runs)} there are")
    trials = (trial(runs, args.runs, seed) for seed in range(args.samples))
    limits, stopped = zip(*trials, strict=True)
    print(f"{args.samples} samples of {args.runs} from {len(runs)} successful runs\n")
    print("| | Mean | Standard deviation | Least | Median | Most |\n" + "| --- " * 6 + "|")
    measures = statistics.mean, statistics.pstdev, min, statistics.median, max
    for name, values in ("Idle limit, s", limits), ("Rest stopped, %", stopped):
        print("|", name, "|", " | ".join(f"{measure(values):.2f}" for measure in measures), "|")
    print(f"\nSamples that stop under 1%: {sum(each < 1 for each in stopped) / len(stopped):.2%}")


if __name__ == "__main__":
    main()
