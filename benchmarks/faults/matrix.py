"""The fault matrix: each peer against each fault, in a gateway process of its own.

The gateway reports its verdicts. What is left running is counted from outside.
"""

import asyncio
import fcntl
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from examples.model_server import ModelServer

from .rows import COLUMNS, CONFIGURED, FAULTS, Fault

PATIENCE = 8.0
PATIENCE_ALONE = 60.0
SUSPENSION = 6.0
SHORTEST_FREEZE = 0.5
_NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


class Verdict(NamedTuple):
    text: str
    seconds: float
    longest_freeze: float


def still_at_work(folder: str, names: str = "*") -> list[int]:
    """The pid behind each lock that is still held."""
    pids = []
    for path in Path(folder).glob(names):
        with suppress(FileNotFoundError), path.open() as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pids.append(int(path.suffix[1:]))
    return pids


def describe(fault: Fault, verdicts: list[Verdict], left: int) -> str:
    ours, after = verdicts[: fault.runs], verdicts[fault.runs :]
    if fault.signal == "SIGKILL":
        return f"{left} left" if left else "nothing left"
    if not ours:
        text = f"no verdict in {PATIENCE:.0f} s"
    elif fault.runs == 1:
        text = f"{ours[0].text} at {ours[0].seconds:.1f} s"
    else:
        counts = Counter(each.text for each in ours).most_common()
        text = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        text += f" by {max(each.seconds for each in ours):.1f} s"
    if fault.can_freeze and not ours:
        text += "; frozen"
    elif fault.can_freeze and ours[0].longest_freeze >= SHORTEST_FREEZE:
        text += f"; frozen for {ours[0].longest_freeze:.1f} s"
    if left:
        text += f"; {left} left"
    if fault.then_a_healthy_run:
        text += f"; next run {after[0].text if after else 'stuck'}"
    return text


async def clear_up(gateway: asyncio.subprocess.Process, folder: str) -> None:
    for pid in {gateway.pid, *still_at_work(folder)}:
        if pid != gateway.pid or gateway.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    await gateway.wait()


def runs_alone(name: str, column: str) -> bool:
    """So many interpreters at once would take the CPU from every other cell."""
    fault = FAULTS[name]
    return fault.runs > 1 and "isolated" in fault.options.get(column, {})


async def observe(name: str, column: str, url: str, starting: asyncio.Lock) -> str:
    fault, verdicts = FAULTS[name], []
    if column == CONFIGURED and column not in fault.options:
        return "as by default"
    patience = PATIENCE_ALONE if runs_alone(name, column) else PATIENCE
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        async with starting:  # Imports are heavy, and would disturb the cells under way.
            argv = ["-m", "benchmarks.faults.gateway", column, name, folder, url]
            gateway = await asyncio.create_subprocess_exec(
                sys.executable, *argv, stdout=asyncio.subprocess.PIPE, env=os.environ | _NO_TRACING
            )
            stack.push_async_callback(clear_up, gateway, folder)
            assert gateway.stdout is not None
            if not await gateway.stdout.readline():
                raise RuntimeError(f"the gateway of {column} did not start, in the row: {name}")
            if fault.signal:
                names, count = fault.under_way
                async with asyncio.timeout(PATIENCE):
                    while len(still_at_work(folder, names)) < count:
                        await asyncio.sleep(0.02)
                await asyncio.sleep(0.05)
                gateway.send_signal(signal.Signals[fault.signal])
        if fault.signal == "SIGSTOP":
            await asyncio.sleep(SUSPENSION)
            gateway.send_signal(signal.SIGCONT)
        with suppress(TimeoutError):
            for _ in range(
                0 if fault.signal == "SIGKILL" else fault.runs + fault.then_a_healthy_run
            ):
                line = await asyncio.wait_for(gateway.stdout.readline(), patience)
                verdicts.append(Verdict(*json.loads(line)))
        await asyncio.sleep(2 if fault.signal == "SIGKILL" else 0.5)
        return describe(fault, verdicts, len(still_at_work(folder)))


async def matrix(names: Sequence[str]) -> list[list[str]]:
    """The rows of those faults, each with its name first."""
    starting, places = asyncio.Lock(), [(name, column) for name in names for column in COLUMNS]
    with ModelServer() as server:
        url, together = server.base_url, [place for place in places if not runs_alone(*place)]
        texts = await asyncio.gather(*(observe(*place, url, starting) for place in together))
        cells = dict(zip(together, texts, strict=True))
        for place in places:
            if place not in cells:
                cells[place] = await observe(*place, url, starting)
    return [[name, *(cells[name, column] for column in COLUMNS)] for name in names]
