"""The time and memory that `stallwatch suggest` takes over a large store, on SQLite and Redis.

    python -m benchmarks.suggest_cost [--records 100000]

Each record is a copy of a real command's, with a session and silences of its own. The figures are
of the whole process, its start included. For Redis it starts `redis-server`, as the tests do.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import structlog

from stallwatch import Command, Settings, Supervisor
from stallwatch._store import open_store
from tests.store.redis_server import RedisServer

BATCH = 1000


def fill(location, count):
    structlog.configure(processors=[_drop])
    asyncio.run(_fill(location, count))


async def _fill(location, count):
    settings, chance = Settings(store=location), random.Random(0)
    async with Supervisor(settings) as supervisor:
        await supervisor.run(Command(["true"], prompt="Fix the tests. " * 20), session="real")
    records = open_store(location, settings.store_prefix).records
    real = await records.latest("real")

    def copy(number):
        silence = chance.lognormvariate(3, 1)
        figures = {"longest_silence": silence, "longest_without_progress": silence}
        name = f"{number:032x}"
        return replace(real, run_id=name, session=name, details=real.details | figures)

    for first in range(1, count, BATCH):
        await records.write([copy(number) for number in range(first, min(first + BATCH, count))])
    await records.close()


def measure(location, folder):
    """The runs that it read, its seconds in all and of CPU, and its peak memory in MB."""
    argv = [sys.executable, "-m", "stallwatch", "suggest", "--json"]
    began, env = time.monotonic(), os.environ | {"STALLWATCH_STORE": location}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=env, cwd=folder) as process:
        runs = json.load(process.stdout)["runs"]
        _, _, usage = os.wait4(process.pid, 0)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return runs, time.monotonic() - began, usage.ru_utime + usage.ru_stime, megabytes


def server_cpu(server):
    with server.client() as client:
        used = client.info("cpu")
    return used["used_cpu_user"] + used["used_cpu_sys"]


def _drop(*_):
    raise structlog.DropEvent


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--records", type=int, default=100_000)
    args = parser.parse_args()
    print("| Store | Runs | Time | CPU | Server's CPU | Peak memory |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        for name, location in ("SQLite", f"{folder}/store.db"), ("Redis", server.url):
            # A child's peak memory starts at its parent's, so this process has to stay small.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(fill, location, args.records).result()
            before = server_cpu(server)
            runs, seconds, cpu, megabytes = measure(location, folder)
            times = (f"{each:.1f} s" for each in (seconds, cpu, server_cpu(server) - before))
            print(f"| {name} | {runs} | {' | '.join(times)} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
