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
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from examples.model_server import ModelServer

from .faulty import FAULTS, Fault
from .peers import PEERS

PATIENCE = 8.0
SUSPENSION = 6.0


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


def describe(fault: Fault, verdicts: list[tuple[str, float]], left: int) -> str:
    ours, after = verdicts[: fault.runs], verdicts[fault.runs :]
    if fault.signal == "SIGKILL":
        return f"{left} left" if left else "nothing left"
    if not ours:
        text = f"no verdict in {PATIENCE:.0f} s"
    elif fault.runs == 1:
        text = f"{ours[0][0]} at {ours[0][1]:.1f} s"
    else:
        counts = Counter(verdict for verdict, _ in ours).most_common()
        text = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        text += f" by {max(seconds for _, seconds in ours):.1f} s"
    if left:
        text += f"; {left} left"
    if fault.then_a_healthy_run:
        text += f"; next run {after[0][0] if after else 'stuck'}"
    return text


async def clear_up(gateway: asyncio.subprocess.Process, folder: str) -> None:
    for pid in {gateway.pid, *still_at_work(folder)}:
        if pid != gateway.pid or gateway.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    await gateway.wait()


async def observe(peer: str, name: str, url: str, starting: asyncio.Lock) -> str:
    fault, verdicts = FAULTS[name], []
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        async with starting:  # Imports are heavy, and would disturb the cells under way.
            argv = ["-m", "benchmarks.faulty", peer, name, folder, url]
            gateway = await asyncio.create_subprocess_exec(
                sys.executable, *argv, stdout=asyncio.subprocess.PIPE
            )
            stack.push_async_callback(clear_up, gateway, folder)
            assert gateway.stdout is not None
            applies = json.loads(await gateway.stdout.readline())
            if applies and fault.signal:
                names, count = fault.under_way
                async with asyncio.timeout(PATIENCE):
                    while len(still_at_work(folder, names)) < count:
                        await asyncio.sleep(0.02)
                await asyncio.sleep(0.05)
                gateway.send_signal(signal.Signals[fault.signal])
        if not applies:
            return "does not apply"
        if fault.signal == "SIGSTOP":
            await asyncio.sleep(SUSPENSION)
            gateway.send_signal(signal.SIGCONT)
        with suppress(TimeoutError):
            for _ in range(
                0 if fault.signal == "SIGKILL" else fault.runs + fault.then_a_healthy_run
            ):
                line = await asyncio.wait_for(gateway.stdout.readline(), PATIENCE)
                verdicts.append(json.loads(line))
        await asyncio.sleep(2 if fault.signal == "SIGKILL" else 0.5)
        return describe(fault, verdicts, len(still_at_work(folder)))


async def matrix() -> dict[str, list[str]]:
    starting = asyncio.Lock()
    with ModelServer() as server:
        rows = [
            asyncio.gather(*(observe(peer, fault, server.base_url, starting) for peer in PEERS))
            for fault in FAULTS
        ]
        return dict(zip(FAULTS, await asyncio.gather(*rows), strict=True))
