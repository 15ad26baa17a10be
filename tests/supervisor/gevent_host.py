"""A host under gevent, which serves many chats at once and prints what became of each.

Its argument says when gevent patches it: "first", or "late" as under `gunicorn --preload`.
"""

# ruff: noqa: E402

import sys

if sys.argv[1] == "first":
    from gevent import monkey

    monkey.patch_all()

import asyncio
import concurrent.futures
import json
import os
import socket
import subprocess
import threading
import time

import structlog

from stallwatch import BlockingSupervisor, Command, Isolated, Limits, current, instrument
from stallwatch._system.threads import start_thread

log = structlog.testing.LogCapture()
structlog.configure(processors=[log])
instrument()
supervisor = BlockingSupervisor()

import gevent
from gevent import monkey

if sys.argv[1] == "late":
    monkey.patch_all()

import greenlet
import urllib3

mute_server = socket.create_server(("127.0.0.1", 0))
SHORT = Limits(idle_timeout=0.3)


def in_thread():
    time.sleep(0.01)
    return asyncio._get_running_loop() is None


async def in_task():
    await asyncio.sleep(0.01)
    return await asyncio.to_thread(in_thread)


def with_own_loop():
    return asyncio.run(in_task())


async def with_own_greenlet():
    """As SQLAlchemy has."""

    def inside():
        time.sleep(0.01)
        return asyncio.get_running_loop()

    return greenlet.greenlet(inside).switch() is asyncio.get_running_loop()


async def never_waits():
    other = gevent.spawn(time.sleep, 0.01)
    while not other.dead:
        await asyncio.sleep(0)
    return True


def sleeps():
    current().sleep_blocking(60)


def reads():
    urllib3.request("GET", f"http://127.0.0.1:{mute_server.getsockname()[1]}", retries=False)


def reads_in_a_pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(reads).result()


def runs_a_program():
    subprocess.run(["sleep", "60"])


def spawns():
    tracker = current()

    def sleep():
        with tracker.tool("nap"):
            tracker.sleep_blocking(60)

    gevent.spawn(gevent.util.wrap_errors(BaseException, sleep)).join()


def hung(agent):
    outcome = supervisor.run(agent, limits=SHORT)
    return [outcome.state, outcome.liveness, f"in {agent.__name__}" in outcome.stack]


def notified():
    heard, limits = threading.Event(), Limits(notify_interval=0.01)
    caller, callers = gevent.getcurrent(), []

    def notify(event):
        callers.append(gevent.getcurrent())
        heard.set()

    return supervisor.run(heard.wait, notify=notify, limits=limits).ok and callers[0] is caller


def streamed():
    def count():
        yield from range(3)

    with supervisor.lock("chat") as lease, supervisor.stream(count, session=lease) as stream:
        return list(stream)


def forked():
    """The child inherits the greenlet of a loop that has a timer set."""
    ticks = []

    async def tick():
        while True:
            ticks.append(os.getpid())
            await asyncio.sleep(0.001)

    waiting = gevent.spawn(supervisor.run, tick, session="ticks")
    start_thread("brief", time.sleep, 0.03)  # As the log's writer is, after a burst of lines.
    while not ticks:
        time.sleep(0.001)
    if (pid := os.fork()) == 0:
        is_ok = supervisor.run(time.sleep, 0.05).ok
        os._exit(not is_ok or os.getpid() in ticks)
    status = os.waitpid(pid, 0)[1]
    supervisor.cancel("ticks")
    return [status, waiting.get().state]


chats = {
    agent.__name__: gevent.spawn(lambda agent: supervisor.run(agent).value, agent)
    for agent in (in_thread, in_task, with_own_loop, with_own_greenlet, never_waits)
}
chats |= {
    agent.__name__: gevent.spawn(hung, agent)
    for agent in (sleeps, reads, reads_in_a_pool, runs_a_program, spawns)
}
chats |= {chat.__name__: gevent.spawn(chat) for chat in (notified, streamed)}
chats["command"] = gevent.spawn(lambda: supervisor.run(Command(["echo", "hi"])).value.text.strip())
chats["isolated"] = gevent.spawn(lambda: supervisor.run(Isolated(len), bytes(10**6)).value)
results = {name: chat.get() for name, chat in chats.items()}
results["forked"] = forked()
supervisor.shutdown()
results["loops"] = [each.name for each in threading.enumerate() if each.name.endswith("loop")]
told = [line["event"].removeprefix("stallwatch.") for line in log.entries]
results["logged"] = sorted(each for each in told if each not in ("paused", "loop_blocked"))
print(json.dumps(results))
