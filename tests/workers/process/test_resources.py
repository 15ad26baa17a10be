"""What commands cost the gateway. Each test has a process of its own to measure."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.trials import trial
from tests.workers.process.support import linux_only

PRELUDE = """
import asyncio, json, os, resource, sys, threading, time
import logging, psutil
from stallwatch import Command, Limits, Supervisor
logging.getLogger("stallwatch").addHandler(logging.NullHandler())
new_loop = __import__("uvloop" if os.getenv("TESTS_UVLOOP") else "asyncio").new_event_loop
me = psutil.Process()
"""


def measure(body):
    main = textwrap.indent(textwrap.dedent(body), "        ")
    code = f"{PRELUDE}async def main():\n    async with Supervisor() as supervisor:\n{main}"
    code += "\nwith asyncio.Runner(loop_factory=new_loop) as runner:"
    code += "\n    print(json.dumps(runner.run(main())))"
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout.splitlines()[-1])


@linux_only
@pytest.mark.parametrize(
    ("protocol", "line", "redirect"),
    [
        ("plain", "a line of a build log", ""),
        ("plain", "a line of a build log", ">&2"),
        ("opencode", json.dumps({"type": "text", "part": {"text": "word " * 4000}}), ""),
    ],
    ids=["stdout", "stderr", "protocol"],
)
@trial("size", short=150_000_000, long=400_000_000)
def test_a_flood_of_output_grows_the_gateway_by_under_100_megabytes(protocol, line, redirect, size):
    script = f'yes "$0" | head -c {size} {redirect}'
    grown, seen, exit_code = measure(f"""
        def peak():  # `ru_maxrss` would start at that of the process that ran this one.
            with open("/proc/self/status") as status:
                return next(int(l.split()[1]) for l in status if l.startswith("VmHWM")) * 1024
        before, sizes = me.memory_info().rss, []
        outcome = await supervisor.run(Command(
            ["sh", "-c", {script!r}, {line!r}],
            protocol={protocol!r},
            on_output=lambda text: sizes.append(len(text)),
        ))
        result = outcome.value if outcome.ok else outcome.partial
        return peak() - before, sum(sizes), result.exit_code
    """)
    print(f"grew by {grown / 1e6:.0f} MB")
    assert exit_code == 0
    assert redirect or seen > 0.975 * size
    assert grown < 100e6


@linux_only
@trial("commands", short=20, long=200)
def test_commands_in_a_row_leak_no_descriptor_thread_or_zombie(commands):
    before, after, states = measure(f"""
        async def count():
            for _ in range(500):  # A thread's last act is to report, so it ends just afterwards.
                if not any(t.name.endswith(("-child", "-log")) for t in threading.enumerate()):
                    break
                await asyncio.sleep(0.01)
            return me.num_fds(), threading.active_count(), len(me.children())

        await supervisor.run(Command(["true"]))
        before, states = await count(), []
        for _ in range({commands // 4}):
            for argv in ["cat"], ["false"], ["/nonexistent"], ["sleep", "45"]:
                run = supervisor.start(Command(argv, prompt="hello"))
                if argv[0] == "sleep":
                    await asyncio.sleep(0.01)
                    run.cancel()
                states.append((await run.wait()).state)
        return before, await count(), states
    """)
    assert states == ["completed", "failed", "failed", "cancelled"] * (commands // 4)
    assert after == before
    assert after[2] == 0


@linux_only
def test_a_gateway_with_no_descriptor_left_can_still_stop_a_command():
    assert measure("""
        up = asyncio.Event()
        argv = ["sh", "-c", "trap '' TERM; echo up; sleep 45"]
        limits = Limits(terminate_grace=0.1)
        run = supervisor.start(Command(argv, on_output=lambda _: up.set()), limits=limits)
        await up.wait()
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        refused = await supervisor.run(Command(["true"]))
        run.cancel()
        stopped = await run.wait()
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        return refused.error.strerror, stopped.liveness, stopped.partial.exit_code
    """) == ["Too many open files", "exited", -9]


def test_importing_starts_no_thread_and_needs_neither_psutil_nor_posix():
    code = """
        import os, select, signal, sys, threading
        import asyncio, pydantic_settings, structlog, subprocess
        del signal.SIGKILL, signal.SIGCONT, signal.SIGUSR1, os.fork, os.killpg, select.poll
        import stallwatch
        print(threading.active_count(), "psutil" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert output == "1 False\n"
