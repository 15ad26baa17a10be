import asyncio
import contextvars
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch import BlockingSupervisor, Command, Limits, SessionBusy, Settings, current
from tests.support import answer, ending, hang, kinds, logged, run_script

REQUEST = contextvars.ContextVar("request")
NOTICES = Limits(notify_interval=0.02)


@pytest.fixture
def blocking(events):
    with BlockingSupervisor(on_event=events.append) as blocking:
        yield blocking


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def loop_threads():
    return [thread for thread in threading.enumerate() if thread.name == "stallwatch-loop"]


def words():
    yield from ("a", None, "b")


async def word_then_hang():
    yield "a"
    await hang()


def test_it_runs_every_kind_of_agent(blocking):
    assert blocking.run(answer, 1).value == 1
    assert blocking.run(str.upper, "a").value == "A"
    assert blocking.run(Command(["echo", "hi"])).value.text == "hi\n"


def test_a_stuck_agent_times_out(blocking):
    assert ending(blocking.run(hang, limits=Limits(idle_timeout=0.05))) == ("timed_out", "idle")


def test_the_loop_starts_on_first_use_once_and_ends_with_the_shutdown(pool):
    with BlockingSupervisor() as blocking:
        assert loop_threads() == []
        values = pool.map(lambda n: blocking.run(answer, n, session="a").value, range(50))
        assert list(values) == list(range(50))
        assert len(loop_threads()) == 1
    eventually(lambda: not loop_threads())


def test_after_a_shutdown_calls_are_answered_as_ever(blocking):
    blocking.shutdown()
    assert ending(blocking.run(answer)) == ("rejected", "closed")
    with blocking.stream(words) as stream:
        assert list(stream) == []
    with pytest.raises(SessionBusy), blocking.lock("a"):
        pass
    eventually(lambda: not loop_threads())


def test_an_abandoned_run_is_followed_past_the_shutdown(events, pool):
    began, release = threading.Event(), threading.Event()
    with BlockingSupervisor(Settings(interrupt_grace=0.01), on_event=events.append) as blocking:
        call = pool.submit(blocking.run, lambda: (began.set(), release.wait(30)))
        began.wait(30)
    assert ending(call.result()) == ("cancelled", "shutdown")
    assert [run.liveness for run in blocking.runs()] == ["live"]
    release.set()
    eventually(lambda: not loop_threads())
    assert kinds(events)[-1] == "exited_late"


def test_another_thread_can_see_and_cancel_a_run(blocking, pool):
    call = pool.submit(blocking.run, hang, session="a")
    eventually(lambda: blocking.runs("a"))
    assert blocking.cancel("a")
    assert ending(call.result()) == ("cancelled", "requested")


def test_the_callers_context_variables_reach_the_agent(blocking):
    def agent():
        yield REQUEST.get()

    REQUEST.set("r1")
    assert blocking.run(REQUEST.get).value == "r1"
    with blocking.stream(agent) as stream:
        assert list(stream) == ["r1"]


@pytest.mark.parametrize("streams", [False, True])
def test_notify_is_called_in_the_callers_thread(blocking, streams):
    threads = []

    def notify(event):
        threads.append(threading.current_thread())
        blocking.cancel("a")

    if streams:
        with blocking.stream(word_then_hang, session="a", limits=NOTICES, notify=notify) as stream:
            list(stream)
    else:
        blocking.run(hang, session="a", limits=NOTICES, notify=notify)
    assert threads == [threading.current_thread()]


def test_a_slow_notify_delays_no_verdict_and_gets_no_stale_notice(blocking, events):
    notices = []

    def notify(event):
        notices.append(event)
        eventually(lambda: kinds(events).count("still_working") > 3)
        assert blocking.run(hang, limits=Limits(idle_timeout=0.05)).reason == "idle"
        blocking.cancel("a")

    blocking.run(hang, session="a", limits=NOTICES, notify=notify)
    assert len(notices) == 1


def test_a_slow_notify_ends_on_the_warning_that_still_holds(blocking, events):
    notices = []

    def agent():
        for count in (1, 2):
            eventually(lambda count=count: kinds(events).count("idle_warning") >= count)
            eventually(lambda count=count: len(notices) >= count)
            current().touch()
        current().sleep_blocking(60)

    def notify(event):
        notices.append(event)
        if len(notices) == 2:  # Meanwhile come a warning, its end, and another warning.
            eventually(lambda: kinds(events).count("idle_warning") == 3)
        if len(notices) == 4:
            blocking.cancel("a")

    limits = Limits(idle_warning=0.02, progress_timeout=0)
    blocking.run(agent, session="a", limits=limits, notify=notify)
    assert kinds(notices) == ["idle_warning", "resumed", "resumed", "idle_warning"]


def test_a_notify_that_raises_is_logged_and_the_run_goes_on(blocking, logs):
    def agent():
        return bool(eventually(lambda: logged(logs, "callback_failed")))

    assert blocking.run(agent, limits=NOTICES, notify=lambda event: 1 / 0).value


def test_a_stream_gives_its_items_and_its_outcome(blocking):
    with blocking.stream(words) as stream:
        assert list(stream) == ["a", None, "b"]
    assert stream.outcome.value == "ab"


def test_closing_a_response_generator_stops_its_run(blocking, events):
    def response():
        with blocking.stream(word_then_hang, session="a") as stream:
            yield from stream

    body = response()
    assert next(body) == "a"
    (run,) = blocking.runs()
    body.close()
    assert (run.state, run.liveness) == ("cancelled", "exited")


def test_a_thread_that_stops_reading_is_blamed(blocking):
    with blocking.stream(word_then_hang, limits=Limits(idle_timeout=0.3)) as stream:
        eventually(lambda: stream.run.state == "timed_out")
        assert list(stream) == ["a"]
    assert stream.outcome.reason == "wait"


def test_a_misused_stream_says_how_to_use_it(blocking):
    stream = blocking.stream(words)
    with pytest.raises(RuntimeError, match="use `with"):
        list(stream)
    with stream, pytest.raises(RuntimeError, match="only once"), stream:
        pass
    with pytest.raises(RuntimeError, match="block has ended"):
        list(stream)


def test_a_lock_keeps_other_threads_waiting(blocking, pool):
    with blocking.lock("a") as lease:
        call = pool.submit(blocking.run, answer, session="a")
        eventually(lambda: blocking.runs("a"))
        assert blocking.run(answer, session=lease).ok
        assert not call.done()
    assert call.result().ok
    assert not lease.held


def test_a_thread_cannot_wait_for_its_own_lock(blocking):
    with blocking.lock("a"):
        with pytest.raises(RuntimeError, match="session=lease"):
            blocking.run(answer, session="a")
        with pytest.raises(RuntimeError, match="session=lease"), blocking.lock("a"):
            pass
        with (
            pytest.raises(RuntimeError, match="session=lease"),
            blocking.stream(words, session="a"),
        ):
            pass


def test_a_shutdown_does_not_drain_the_callers_own_lock(blocking):
    with blocking.lock("a") as lease:
        blocking.run(answer, session=lease)
        blocking.shutdown("1h")
        assert not lease.held


def test_an_agent_can_run_a_child_but_not_wait_for_its_own_session(blocking):
    assert blocking.run(lambda: blocking.run(answer, parent=current()).value).value == "done"
    outcome = blocking.run(lambda: blocking.run(answer, session="a"), session="a")
    assert "would never end" in str(outcome.error)


def test_a_call_from_its_own_loop_is_refused(blocking):
    async def agent():
        blocking.run(answer)

    assert "its own event loop" in str(blocking.run(agent).error)


def test_the_loop_survives_a_callback_that_exits(blocking):
    async def agent():
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.sleep(0.01)

    assert blocking.run(agent).ok


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda b: BlockingSupervisor("config.yaml"), "must be a Settings"),
        (lambda b: b.run(answer, notify=answer), "cannot be async"),
        (lambda b: b.run(answer, notify=1), "must be callable"),
        (lambda b: b.run(answer, sesion="a"), "unexpected keyword argument 'sesion'"),
        (lambda b: b.run(words), r"stream\(\)"),
    ],
)
def test_a_wrong_argument_is_named(blocking, call, text):
    with pytest.raises(TypeError, match=text):
        call(blocking)


def test_with_a_store_it_reads_records_and_reaps(tmp_path):
    with BlockingSupervisor(Settings(store=str(tmp_path / "runs.db"))) as blocking:
        blocking.run(answer, session="a")
        assert blocking.reap() == []
    assert blocking.record("a").session == "a"


def test_ctrl_c_cancels_the_callers_run_and_a_hung_agent_does_not_hold_up_the_exit():
    source = """
        import signal, structlog
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        blocking = BlockingSupervisor(Settings(interrupt_grace="1h"))

        def agent():
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(1000)

        def stream():
            with blocking.stream(agent) as stream:
                list(stream)

        for call in lambda: blocking.run(agent), stream:
            try:
                call()
            except KeyboardInterrupt:
                blocking.cancel("a round trip to the loop")
                blocking.cancel("and another")
                print(blocking.runs()[-1].state)
    """
    assert run_script(source) == "cancelled\ncancelled\n"


def test_files_are_found_when_it_is_made_and_not_at_the_first_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (words := tmp_path / "words.yaml").write_text("ended_error: Kaputt.\nretry_hint: Nochmal.")
    supervisor = BlockingSupervisor(Settings(store="a.db", message_file="words.yaml"))
    words.unlink()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with supervisor:
        assert supervisor.run(lambda: 1 / 0, session="a").message == "Kaputt.\nNochmal."
    assert (tmp_path / "a.db").exists()
