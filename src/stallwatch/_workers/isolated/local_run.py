"""In the child, what a run does for its agent: callbacks, followed agents, cuts, the stop."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf
from types import FrameType
from typing import Any

from stallwatch._core.errors import Interrupted, Stalled, chain_of
from stallwatch._core.hedges import Hedge, SlowModels
from stallwatch._core.pauses import Pauses
from stallwatch._system.log import log
from stallwatch._system.process_table import pid_of, was_reaped
from stallwatch._system.stacks import format_frames, task_stack, thread_frames
from stallwatch._system.threads import is_own, on_loop, post, start_thread
from stallwatch._system.waits import awaited_frames
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.sources import FollowedAgent, Seen
from stallwatch._tracking.tree import Tree
from stallwatch._workers.isolated.forwarding import ForwardingJournal
from stallwatch._workers.isolated.looks import Looks
from stallwatch._workers.isolated.wire import Setup

_HEAD_START = 0.1
"""How long the cancellation waits for a followed agent's `interrupt` to return."""
_MOST_THREADS = 8
_JUDGING = 5.0
"""How long a reply that repeats itself is held up for the gateway's verdict, at most."""
_NUMBER = "_cut_number"


class LocalRun:
    """The `Owner` of the child's journal, whose lock guards what it keeps."""

    def __init__(self, journal: ForwardingJournal, setup: Setup, slow_models: SlowModels) -> None:
        self._journal, self._setup, self._slow_models = journal, setup, slow_models
        self.looks = Looks(journal, self._stack)
        self._being_judged: dict[int, threading.Event] = {}
        self._context = copy_context()  # With no tracker, as a callback has in the gateway.
        self._task: asyncio.Task[Any] | None = None
        self._callback_threads: list[threading.Thread] = []
        self._callback_tasks: list[asyncio.Future[Any]] = []
        self._reason = ""
        self._has_returned = False

    def call_agent(self, function: Any, args: list[Any], then: Callable[..., None]) -> None:
        """Call `then` with its value, or with an `error`. Then wait for the callbacks."""
        try:
            if self._journal.is_interrupted:
                raise Interrupted
            value = function(*args)
        except BaseException as error:
            then(error=error)
        else:
            asyncio.run(self._await(value, then)) if inspect.isawaitable(value) else then(value)
        self._has_returned = True
        for thread in self._callback_threads:
            thread.join()

    async def _await(self, awaitable: Awaitable[Any], then: Callable[..., None]) -> None:
        with self._journal.lock:
            self._task = asyncio.current_task()
            if self._journal.is_interrupted:
                self._cancel()
        try:
            value = await awaitable
        except BaseException as error:
            then(error=error)
        else:
            then(value)
        with self._journal.lock:
            self._task = None
        await asyncio.sleep(0)  # The callbacks that were posted to this loop begin.
        await asyncio.gather(*self._callback_tasks)

    def interrupt(self, reason: str) -> None:
        """Tell the gateway where the function is, and then tell the function to stop."""
        with self._journal.lock:
            self._journal.send("stack", self._stack())
            self._reason = reason
            for callback in self._journal.cut(self._journal.tree.root, Interrupted):
                if self._has_returned:
                    break
                if callback.loop is None or callback.is_quick:
                    self._in_thread(callback.function)
                else:
                    post(callback.loop, self._call, callback.function)
            first = [
                self._in_thread(partial(f.agent.interrupt, reason)) for f in self._journal.followed
            ]
        for thread in first:
            thread.join(_HEAD_START / len(first))
        with self._journal.lock:
            if self._task is not None:
                post(self._task.get_loop(), self._cancel)

    def cut(self, key: int, number: int, text: str) -> None:
        """Cut a step on the gateway's verdict, unless it has ended meanwhile."""
        journal, error = self._journal, Stalled(text)
        vars(error)[_NUMBER] = number
        with journal.lock:
            if (scope := journal.spans.get(key)) is None or scope.cut is not None:
                return
            callbacks = journal.cut(scope, error)
            journal.send_places(each for each in journal.tree.spans if scope in each.lineage())
        for callback in callbacks:
            self.call_back(callback)

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _stack(self) -> str:
        main, task = threading.main_thread(), self._task
        if task is not None and asyncio.current_task(task.get_loop()) is None:
            stacks = [task_stack(task, _count_ours(awaited_frames(task.get_coro())))]
        else:
            frames = thread_frames(main.ident or 0)
            stacks = [format_frames(frames[_count_ours(frames) :])]
        others = [t for t in threading.enumerate() if t is not main and not is_own(t)]
        for thread in others[:_MOST_THREADS]:
            stacks.append(
                f"  In another thread:\n{format_frames(thread_frames(thread.ident or 0))}"
            )
        return "\n".join(stacks)

    def _in_thread(self, callback: Callable[[], object]) -> threading.Thread:
        self._callback_threads.append(thread := start_thread("callback", self._call, callback))
        return thread

    def _call(self, callback: Callable[[], object]) -> None:
        try:
            result = self._context.copy().run(callback)
        except BaseException as error:
            self._callback_failed(error)
            return
        if not inspect.isawaitable(result):
            return
        with self._journal.lock:
            if asyncio._get_running_loop() is not None:
                self._start_callback(result)
            elif self._task is not None:
                post(self._task.get_loop(), self._start_callback, result)
            else:
                self._in_thread(lambda: asyncio.run(self._await_callback(result)))

    def _start_callback(self, awaitable: Awaitable[object]) -> None:
        self._callback_tasks.append(asyncio.ensure_future(self._await_callback(awaitable)))

    async def _await_callback(self, awaitable: Awaitable[object]) -> None:
        try:
            await awaitable
        except (Exception, Interrupted) as error:
            self._callback_failed(error)

    def _callback_failed(self, error: BaseException) -> None:
        if not isinstance(error, Interrupted):
            log("error", "callback_failed", run_id=self._setup.run_id, error=error)

    def on_loop(self) -> bool:
        task = self._task
        return task is not None and on_loop(task.get_loop())

    def runners(self) -> list[object]:
        return [self._task or threading.main_thread()]

    def is_alone(self) -> bool:
        return True

    def call_back(self, callback: Callback) -> None:
        function, loop, is_quick = callback
        if is_quick or (loop is not None and on_loop(loop)):
            self._call(function)
        elif loop is None or not post(loop, self._call, function):
            self._in_thread(function)

    def look_by(self, when: float, limit: float = inf) -> None:
        self.looks.look_by(when)

    def judge_step(self, scope: Scope) -> None:
        """The caller waits for the verdict, or it would read on to the end of the reply."""
        journal, judged = self._journal, threading.Event()
        with journal.lock:
            if not scope.is_open:
                return
            self._being_judged[key := journal.key_of(scope)] = judged
            journal.send_places([scope])
            journal.send("ran_away", key)
        judged.wait(_JUDGING)

    def judged(self, key: int) -> None:
        if judged := self._being_judged.pop(key, None):
            judged.set()

    def time_to_answer(self, model: str) -> float:
        return self._slow_models.took(model, self._journal.now())

    def hedged(self, hedge: Hedge) -> None:
        self._slow_models.learn(hedge, self._journal.now())
        self._journal.send("hedged", *hedge)

    def pauses(self) -> Pauses:
        return Pauses()

    def announce_soon(self, kind: str) -> None:
        """Only the gateway has events."""

    def follow(self, followed: FollowedAgent) -> None:
        with self._journal.lock:
            is_late = self._journal.is_interrupted
            if not self._journal.follow(followed):
                return
        if is_late:
            self._call(partial(followed.agent.interrupt, self._reason))
        else:
            self._journal.send("followed", id(followed), followed.is_progress, *Seen())
            start_thread("summary", self._read_summaries, followed)

    def _read_summaries(self, followed: FollowedAgent) -> None:
        sent, period = Seen(), self._setup.period
        while True:
            followed.read(
                self._journal.now, partial(self._journal.summarised, followed), self._setup.run_id
            )
            seen = followed.seen
            # A summary gives an age, so the moment that follows from it wavers a little.
            is_new = seen.active_at > sent.active_at + period
            if is_new or seen[1:] != sent[1:]:
                sent = seen if is_new else seen._replace(active_at=sent.active_at)
                relative = min(seen.active_at - self._journal.now() + 3 * period, 0.0)
                active = relative if is_new else Seen().active_at
                self._journal.send(
                    "followed", id(followed), followed.is_progress, active, *seen[1:]
                )
            time.sleep(2 * period)

    def adopt(self, process: object, scope: Scope, within: Scope | None) -> Callable[[], None]:
        pid_of(process)  # It raises for what is no process.
        scope.on_cut = Callback(partial(_terminate, process, self._setup.terminate_grace))
        if not self._journal.await_cut(scope, within):
            self.call_back(scope.on_cut)
        return partial(self._journal.close, scope)

    def trace(self, pid: int) -> None:
        """No descendant gets away from the keeper."""

    def thread_left(self) -> None:
        """A job ends with the process."""


def cut_behind(error: BaseException | None, tree: Tree) -> int | None:
    """The gateway's number for the cut that an error came of, if it came of one."""
    chain = chain_of(tree.cause_of(error), only_causes=tree.has_failed_since_cut)
    return next((vars(each)[_NUMBER] for each in chain if _NUMBER in vars(each)), None)


def _terminate(process: object, grace: float) -> None:
    """This frees a function that waits for it. What gets away ends with the whole tree."""
    import psutil

    def is_alive(each: psutil.Process) -> bool:
        with suppress(psutil.Error):  # Not by waiting, which would take the function's exit code.
            return each.is_running() and each.status() != psutil.STATUS_ZOMBIE
        return False

    family, kill_at = [], time.monotonic() + grace
    with suppress(psutil.Error):
        root = psutil.Process(pid_of(process))
        family = [] if was_reaped(process) else [root, *root.children(recursive=True)]
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for each in family:
            with suppress(psutil.Error):
                send(each)
        while (family := list(filter(is_alive, family))) and time.monotonic() < kill_at:
            time.sleep(0.02)


def _count_ours(frames: Iterable[FrameType]) -> int:
    """How many frames of a stack come before the function's own."""
    ours = (n for n, frame in enumerate(frames, 1) if frame.f_code.co_filename == __file__)
    return max(ours, default=0)
