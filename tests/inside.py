"""The one place where tests reach inside a supervisor, for what no public call can show or do."""

from types import SimpleNamespace

from stallwatch._run import execution, poll
from stallwatch._sharing import batch_writer, reaper, run_record, sharing
from stallwatch._system import clock, machine, process_table
from stallwatch._tracking.journal import Journal
from stallwatch._workers.process import child, launch, pipes

STORE_PATIENCE = batch_writer.PATIENCE


class Inside:
    def __init__(self, monkeypatch):
        self._patch = monkeypatch.setattr

    # Time.

    def at(self, manual, when, action):
        """Timers of one moment fire in the order they were set, which is what orders a race."""
        manual._time.call_at(when, action)

    def skip(self, manual, seconds):
        """Move a manual clock, and fire nothing."""
        manual._time._seconds += seconds

    def has_timers(self, manual):
        return manual._time.next_due() != float("inf")

    def add_pause(self, supervisor, start, end):
        supervisor._engine.services.monitor.pauses.add(start, end)

    def work_on_another_run(self, supervisor):
        """That shows the monitor that the gateway is not standing still."""
        supervisor._engine.services.monitor.now()

    def is_monitoring(self, supervisor):
        return supervisor._engine.services.monitor._timer is not None

    # Runs and sessions.

    def on_each_look(self, callback):
        """Call back with each assessment, between the reading and the claim of its verdict."""

        def assess(*args, real=poll.assess):
            callback(assessment := real(*args))
            return assessment

        self._patch(poll, "assess", assess)

    def before_notices(self, callback):
        """Call back between a look and the sending of the warning that it found due."""

        def send_notices(run, due, *args, real=poll.send_notices):
            if due.warn:
                callback()
            real(run, due, *args)

        self._patch(poll, "send_notices", send_notices)

    def when_a_span_has_changed(self, callback):
        """Call back once, when the next such change is told to the poll loop."""
        waiting = [callback]
        self._patch(execution.Execution, "look_by", lambda *_: waiting and waiting.pop()())

    def count_readings(self):
        """Gives a list that grows whenever all the open spans of a run are gone through."""
        readings = []

        def read(*args, real=Journal.read, **kwargs):
            readings.append(None)
            return real(*args, **kwargs)

        self._patch(Journal, "read", read)
        return readings

    def is_waiting_on_a_connection(self, run):
        """Whether a request is open, or a wait for a message has begun since the clock moved."""
        journal = run._run.journal
        scopes = [journal.tree.root]
        for scope in scopes:
            scopes += list(scope.children or ())
        return any(
            scope.kind == "request" and (not scope.is_passive or scope.began == journal.now())
            for scope in scopes
        )

    def ask_for_a_look(self, run):
        run._run.look_by(0)

    def time_out(self, run, reason):
        run._turn.record.overrule(reason)

    def has_withheld(self, run):
        return run._run.state.read().withheld.at > 0

    def is_in_review(self, run):
        return run._run.state.in_review

    def complete(self, run):
        run._run.end(None)

    def waiters(self, supervisor):
        """Whatever still has or awaits a session, a lock or a slot."""
        sessions = supervisor._engine.sessions
        slots = sessions.slots.holders if sessions.slots else []
        return [*sessions.lines, *sessions.room.waiters, *sessions.locks.granted, *slots]

    # Processes.

    def do_without(self, *features):
        """Act as on a system that has no "keeper", "procfs", "groups" or "selectable pipes"."""
        switches = {
            "keeper": (launch, "USE_KEEPER"),
            "procfs": (process_table, "PROCFS"),
            "groups": (process_table, "GROUPS"),
            "selectable pipes": (pipes, "SELECTABLE"),
        }
        for feature in features:
            self._patch(*switches[feature], False)

    def run_keepers_with(self, interpreter):
        self._patch(launch, "interpreter", lambda: interpreter)

    def around_each_launch(self, around):
        """`around` is given a function that launches the program, and gives what that gave."""
        self._patch(child, "launch", lambda program: around(lambda: launch.launch(program)))

    def launch_one_at_a_time(self, lapse=child._LAUNCHES.LAPSE):
        self._patch(child._LAUNCHES, "at_once", 1)
        self._patch(child._LAUNCHES, "LAPSE", lapse)

    # The store.

    def leases(self, supervisor):
        return supervisor._store.leases

    def owner(self, supervisor):
        return supervisor._engine.name

    async def row(self, supervisor, session):
        """The stored record, brought up to date."""
        await supervisor.record(session)
        return await supervisor._store.records.latest(session)

    def wait_for_the_store(self, seconds):
        for module in (run_record, sharing):
            self._patch(module, "PATIENCE", seconds)

    def write_records_every(self, seconds):
        self._patch(run_record, "_LONGEST_PERIOD", seconds)

    def retry_the_store_after(self, seconds):
        self._patch(batch_writer, "_RETRY_AFTER", seconds)

    def on_closing_the_store(self, supervisor, callback):
        """Call back with the time that is allowed for it. Gives a way to await its real end."""
        shared = supervisor._engine.sharing

        async def close(patience, real=shared.close):
            callback(patience)
            await real(patience)

        self._patch(shared, "close", close)
        return lambda: shared._closing

    # The reaper.

    def set_reapers_uptime(self, uptime):
        """`uptime` is given the real one. Owners in this process keep the real one."""

        def now():
            return (moment := machine.now())._replace(uptime=uptime(moment.uptime))

        self._patch(reaper, "machine", SimpleNamespace(**vars(machine) | {"now": now}))

    def instead_of_the_reapers_look_at_an_owner(self, act):
        self._patch(reaper, "is_local", lambda row: act())

    def instead_of_the_reapers_wait(self, act):
        self._patch(clock.LoopClock, "sleep", lambda *_: act())

    def around_the_reapers_stop(self, around):
        """`around` is given a function that stops the run's processes."""
        self._patch(reaper, "_stop", lambda row, real=reaper._stop: around(lambda: real(row)))
