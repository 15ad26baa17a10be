"""Any mix of what a gateway and its agents can do keeps the supervisor's promises."""

import asyncio
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from structlog.testing import capture_logs

from stallwatch import Limits, SessionBusy, Settings, Supervisor
from stallwatch.testing import ManualClock
from tests.inside import Inside
from tests.support import Puppet, new_loop, turns
from tests.trials import trial

SLOTS = 2
sessions = st.sampled_from(["a", "b"])
if_busy = st.sampled_from(["queue", "queue", "queue", "reject", "replace"])
picks = st.integers(0, 20)


class Gateway(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.exits = ExitStack()
        self.exits.enter_context(capture_logs())
        self.runner = self.exits.enter_context(asyncio.Runner(loop_factory=new_loop))
        self.errors = []
        self.runner.get_loop().set_exception_handler(lambda loop, error: self.errors.append(error))
        self.clock, self.events = ManualClock(), []
        self.supervisor = Supervisor(
            Settings(idle_timeout=100, max_concurrent=SLOTS, max_queued=6),
            on_event=self.events.append,
            clock=self.clock,
        )
        self.runs = []  # Each with its agent, and the line that it waits in.
        self.children, self.final = set(), {}
        self.tasks, self.leases, self.leavers = [], [], []

    def on_loop(self, action):
        async def step():
            action()
            await turns(12)

        self.runner.run(step())

    def spawn(self, coroutine):
        self.on_loop(lambda: self.tasks.append(asyncio.create_task(coroutine)))

    def pick(self, index):
        going = [entry for entry in self.runs if entry[0].liveness == "live"] or self.runs
        return going[index % len(going)]

    def submit(self, line, stubborn=False, **options):
        agent = Puppet(stubborn=stubborn)
        self.on_loop(
            lambda: self.runs.append(
                (self.supervisor.start(agent, session=line, **options), agent, line)
            )
        )

    @rule(session=st.none() | sessions, if_busy=if_busy, stubborn=st.booleans(), rush=st.booleans())
    def start(self, session, if_busy, stubborn, rush):
        self.submit(session, stubborn, if_busy=if_busy, limits=Limits(queue_timeout=30 * rush))

    @precondition(lambda self: self.leases)
    @rule(index=picks, if_busy=if_busy, stubborn=st.booleans())
    def start_on_a_lease(self, index, if_busy, stubborn):
        self.submit(self.leases[-1 - index % len(self.leases)], stubborn, if_busy=if_busy)

    @precondition(lambda self: self.runs)
    @rule(index=picks, session=st.none() | sessions)
    def start_a_child(self, index, session):
        if parent := self.pick(index)[1].tracker:
            self.submit(session, parent=parent)
            self.children.add(self.runs[-1][0].id)

    @precondition(lambda self: self.runs)
    @rule(index=picks, action=st.sampled_from(["touch", "finish", "fail", "cancel"]))
    def act(self, index, action):
        run, agent, _ = self.pick(index)
        actions = {
            "touch": lambda: agent.tracker and agent.tracker.touch(),
            "finish": agent.finish,
            "fail": lambda: agent.finish(KeyError()),
            "cancel": run.cancel,
        }
        self.on_loop(actions[action])

    @rule(session=sessions)
    def cancel_a_session(self, session):
        self.spawn(self.supervisor.cancel(session))

    @rule(session=sessions, if_busy=if_busy)
    def lock(self, session, if_busy):
        async def handler():
            with suppress(SessionBusy):
                async with self.supervisor.lock(session, if_busy=if_busy) as lease:
                    self.leases.append(lease)
                    await leave.wait()

        self.leavers.append(leave := asyncio.Event())
        self.spawn(handler())

    @precondition(lambda self: self.leavers)
    @rule(index=picks)
    def unlock(self, index):
        self.on_loop(self.leavers.pop(index % len(self.leavers)).set)

    @rule(seconds=st.sampled_from([1, 5, 30, 60, 100]))
    def advance(self, seconds):
        self.runner.run(self.clock.advance(seconds))

    @precondition(lambda self: len(self.runs) > 6)
    @rule(drain=st.sampled_from([0, 30]))
    def shutdown(self, drain):
        self.spawn(self.supervisor.shutdown(drain))

    @invariant()
    def a_final_state_never_changes(self):
        assert self.errors == []
        for run, _, _ in self.runs:
            if run.id in self.final or run.state not in ("queued", "running"):
                assert self.final.setdefault(run.id, run.state) == run.state

    @invariant()
    def sessions_and_slots_are_never_overbooked(self):
        executing = {}
        for event in self.events:
            if event.kind == "started":
                assert event.session is None or event.session not in executing.values()
                executing[event.run_id] = event.session
                assert len(executing.keys() - self.children) <= SLOTS
            elif event.kind == "finished":
                executing.pop(event.run_id, None)
        held = [lease for lease in self.leases if lease.held]
        assert len({lease.session for lease in held}) == len(held)
        for run, _, line in self.runs:
            if run.id in executing:
                assert all(lease is line for lease in held if lease.session == run.session)

    @invariant()
    def each_line_is_first_in_first_out(self):
        order = [event.run_id for event in self.events if event.kind == "started"]
        for line in {line for _, _, line in self.runs}:
            ids = [run.id for run, _, each in self.runs if each == line and run.id in order]
            ids = [each for each in ids if line is not None or each not in self.children]
            assert ids == sorted(ids, key=order.index)

    @invariant()
    def nothing_is_queued_for_no_reason(self):
        waiting = [run for run, _, _ in self.runs if run.state == "queued"]
        counts = Counter(event.kind for event in self.events if event.run_id in self.final)
        stopping = counts["finished"] < len(self.final)
        running = any(run.state == "running" for run, _, _ in self.runs)
        assert not waiting or running or stopping or any(lease.held for lease in self.leases)

    def teardown(self):
        with self.exits:
            self.spawn(self.supervisor.shutdown())
            for release in [agent.finish for _, agent, _ in self.runs]:
                self.on_loop(release)
            for leave in self.leavers:
                self.on_loop(leave.set)
            self.advance(20)
            assert [task.exception() for task in self.tasks] == [None] * len(self.tasks)
            finished = [event for event in self.events if event.kind == "finished"]
            assert sorted((event.run_id, event.outcome.state) for event in finished) == sorted(
                (run.id, run.state) for run, _, _ in self.runs
            )
            inside = Inside(pytest.MonkeyPatch())
            assert inside.waiters(self.supervisor) == []
            assert (self.supervisor.runs(), self.errors) == ([], [])
            assert not inside.has_timers(self.clock)


@trial("examples", short=25, long=120)
def test_any_mix_keeps_the_promises(examples):
    size = settings(max_examples=examples, stateful_step_count=40, database=None)
    run_state_machine_as_test(seed(2026)(Gateway), settings=size)
