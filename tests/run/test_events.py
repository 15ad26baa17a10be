import asyncio
import threading

import pytest

from stallwatch import Settings, Supervisor, current
from tests.support import answer, hang, kinds, logged, started, turns


async def test_on_event_gets_all_and_notify_gets_the_notices(supervisor, clock, events):
    notices = []
    _, first = await started(supervisor, session="a")
    run = supervisor.start(hang, session="a", notify=notices.append)
    first.finish()
    await clock.advance(1800)
    mine = [event for event in events if event.run_id == run.id]
    assert kinds(notices) == ["still_working", "idle_warning", "still_working"]
    assert kinds(mine) == ["queued", "started", *kinds(notices), "finished"]
    assert {event.session for event in mine} == {"a"}
    assert mine[-1].outcome is await run.wait()
    assert [event.message for event in notices] == [
        "Still working after 10 min.",
        "The agent has shown no activity for 15 min. "
        "It will be stopped in 15 min unless it responds.",
        "Still waiting for the agent after 20 min.",
    ]


async def test_there_is_one_warning_for_each_silence(make, clock):
    heard = {"idle_warning": [], "resumed": []}
    supervisor = make(idle_warning=100, notify_interval=0)
    _, agent = await started(supervisor, notify=lambda e: heard[e.kind].append(clock.now()))
    for silence in (100, 550, 99, 1000):
        await clock.advance(silence)
        agent.tracker.touch()
    assert heard["idle_warning"] == [100, 200, 849]


async def test_a_quiet_tool_delays_the_warning_in_proportion(make, clock):
    warned = []
    _, agent = await started(make(notify_interval=0), notify=lambda e: warned.append(clock.now()))
    with agent.tracker.tool("build", quiet_for="2h"):
        await clock.advance(7000)
    assert warned == [3600]


async def test_notices_pause_while_the_agent_waits_for_a_person(make, clock):
    sent = []
    _, agent = await started(make(idle_warning=0), notify=lambda event: sent.append(clock.now()))
    await clock.advance(700)
    with agent.tracker.waiting("approval"):
        await clock.advance(5000)
    await clock.advance(1200)
    assert sent == [600, 6200, 6800]


async def test_a_notice_that_hangs_is_cancelled_before_the_outcome(supervisor, clock):
    order = []

    async def send(event):
        try:
            await hang()
        finally:
            order.append(event.kind)

    async def handler():
        order.append((await supervisor.run(hang, notify=send)).elapsed)

    task = asyncio.create_task(handler())
    await clock.advance(1800)
    await task
    assert order == ["still_working", "idle_warning", "still_working", 1800]


async def test_callbacks_that_raise_are_logged_and_delay_nothing(clock, logs):
    async def fail_later(event):
        raise KeyError

    async with Supervisor(Settings(), on_event=lambda event: 1 / 0, clock=clock) as supervisor:
        run = supervisor.start(hang, notify=fail_later)
        await clock.advance(1800)
        assert (await run.wait()).elapsed == 1800
    failures = [entry["error_type"] for entry in logged(logs, "callback_failed")]
    assert (failures.count("ZeroDivisionError"), failures.count("KeyError")) == (5, 3)


async def test_callbacks_have_no_current_tracker(clock):
    seen = set()

    async def delegate():
        await supervisor.run(hang, parent=current(), notify=lambda event: seen.add(current()))

    async with Supervisor(on_event=lambda event: seen.add(current()), clock=clock) as supervisor:
        supervisor.start(delegate)
        await clock.advance(1800)
    assert seen == {current()}


async def test_a_notice_may_cancel_its_own_run(supervisor, clock):
    def give_up(event):
        run.cancel()
        return hang()

    before = asyncio.all_tasks()
    run = supervisor.start(hang, notify=give_up)
    await clock.advance(1800)
    assert ((await run.wait()).elapsed, asyncio.all_tasks()) == (600, before)


async def test_shutdown_lets_event_handlers_finish_but_not_hang():
    saved = []

    async def on_event(event):
        await (turns(50) if event.kind == "finished" else hang())
        saved.append(event.kind)

    before = asyncio.all_tasks()
    async with Supervisor(on_event=on_event) as supervisor:
        await supervisor.run(answer)
    assert (saved, asyncio.all_tasks()) == (["finished"], before)


async def test_a_warning_does_not_promise_that_responding_lifts_the_total_limit(make, clock):
    notices = []
    make(total_timeout=1200, notify_interval=0).start(hang, notify=notices.append)
    await clock.advance(900)
    assert notices[0].message.endswith("stopped in 5 min at its total time limit.")


async def ping(tracker, clock, seconds):
    for _ in range(seconds // 60):
        await clock.advance(60)
        tracker.keepalive()


async def test_an_agent_that_only_pings_is_warned_once_before_its_timeout(make, clock):
    notices = []
    run, agent = await started(make(notify_interval=0), notify=notices.append)
    await ping(agent.tracker, clock, 3600)
    assert (await run.wait()).reason == "progress"
    assert kinds(notices) == ["idle_warning"]
    assert notices[0].message == (
        "The agent has made no progress for 30 min. "
        "It will be stopped in 30 min unless it makes progress."
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"idle_warning": 1500}, [3000]),
        ({"progress_timeout": 600}, [300]),
        ({"idle_timeout": 0, "progress_timeout": 600}, [300]),
        ({"idle_warning": 0}, []),
        ({"idle_timeout": 0, "idle_warning": 0, "progress_timeout": 600}, []),
    ],
)
async def test_the_warning_of_no_progress_comes_at_the_idle_warnings_share(
    make, clock, limits, expected
):
    warned, supervisor = [], make(notify_interval=0, **limits)
    _, agent = await started(supervisor, notify=lambda event: warned.append(clock.now()))
    await ping(agent.tracker, clock, 3600)
    assert warned == expected


async def test_a_silent_agent_gets_one_warning_although_both_limits_run(make, clock, events):
    make(notify_interval=0, progress_timeout=2000).start(hang)
    await clock.advance(1800)
    assert kinds(events) == ["started", "idle_warning", "finished"]


async def test_resumed_follows_a_warning_as_soon_as_that_silence_ends(make, clock, events):
    run, agent = await started(make(notify_interval=0))
    await clock.advance(800)
    agent.tracker.keepalive()
    await clock.advance(900)
    agent.tracker.keepalive()
    await turns()
    assert kinds(events) == ["started", "idle_warning", "resumed"]
    await ping(agent.tracker, clock, 600)
    assert kinds(events)[3:] == ["idle_warning"]
    agent.tracker.touch()
    agent.tracker.touch()
    agent.finish()
    await run.wait()
    assert kinds(events)[4:] == ["resumed", "finished"]


async def test_notify_hears_in_words_that_a_warning_no_longer_holds(make, clock):
    notices = []
    _, agent = await started(make(notify_interval=0), notify=notices.append)
    await clock.advance(900)
    agent.tracker.touch("searching")
    with agent.tracker.waiting("approval"):  # Its end lifts no warning.
        await turns()
    await turns()
    assert kinds(notices) == ["idle_warning", "resumed"]
    assert notices[1].message == 'Still working after 15 min (last reported "searching").'


async def test_a_ping_does_not_lift_a_warning_of_no_progress(make, clock):
    notices = []
    _, agent = await started(make(notify_interval=0), notify=notices.append)
    await ping(agent.tracker, clock, 1860)
    await clock.advance(900)
    agent.tracker.keepalive()
    await turns()
    assert kinds(notices) == ["idle_warning", "idle_warning"]
    agent.tracker.touch()
    await turns()
    assert kinds(notices)[2:] == ["resumed"]


async def test_notify_hears_of_no_resumed_when_it_was_spared_the_warning(make, clock):
    notices = []
    _, agent = await started(make(notify_interval=0, observe_only=True), notify=notices.append)
    await clock.advance(900)
    agent.tracker.touch()
    await turns()
    assert notices == []


async def test_a_resumed_that_is_still_being_sent_does_not_follow_the_answer(make, clock):
    async def send(event):
        sending.append(asyncio.current_task())
        await hang()

    sending = []
    run, agent = await started(make(notify_interval=0), notify=send)
    await clock.advance(900)
    agent.tracker.touch()
    await turns()
    agent.finish()
    await run.wait()
    await turns()
    assert [task.cancelled() for task in sending] == [True, True]


async def test_a_wait_ends_a_lack_of_progress_that_had_its_warning(make, clock, events):
    _, agent = await started(make(notify_interval=0))
    await ping(agent.tracker, clock, 1860)
    with agent.tracker.waiting("approval"):
        await turns()
        assert kinds(events) == ["started", "idle_warning", "resumed", "waiting"]


async def test_a_wait_that_is_interrupted_has_not_resumed(supervisor, clock, events):
    async def agent():
        with current().waiting("approval", 60):
            await hang()

    supervisor.start(agent)
    await clock.advance(60)
    assert kinds(events) == ["started", "waiting", "finished"]


async def test_waits_that_overlap_are_one_waiting_and_one_resumed(supervisor, events):
    def agent():
        with current().waiting("approval"), current().waiting("a second opinion"):
            pass

    notices = []
    await supervisor.run(agent, notify=notices.append)
    assert kinds(events) == ["started", "waiting", "resumed", "finished"]
    assert events[1].activity.last_activity_desc == "wait for approval"
    assert notices == []


async def test_a_wait_that_begins_as_another_ends_is_told_after_it(supervisor, events, inside):
    _, agent = await started(supervisor)
    with agent.tracker.waiting("approval"):
        inside.when_a_span_has_changed(agent.tracker.waiting("a second opinion").__enter__)
    await turns()
    assert kinds(events) == ["started", "waiting", "resumed", "waiting"]


async def test_resumed_never_overtakes_its_warning(make, clock, events, inside):
    _, agent = await started(make(notify_interval=0))
    thread = threading.Thread(target=agent.tracker.touch)
    inside.before_notices(lambda: (thread.start(), thread.join(0.1)))
    await clock.advance(900)
    thread.join()
    await turns()
    assert kinds(events) == ["started", "idle_warning", "resumed"]


async def test_every_event_has_the_metadata_and_the_parent(supervisor, events):
    async def parent():
        return await supervisor.run(answer, parent=current())

    outcome = await supervisor.run(parent, metadata={"user": 7})
    seen = [(event.kind, event.parent_id, event.metadata) for event in events]
    assert seen == [
        ("started", None, {"user": 7}),
        ("started", outcome.run_id, {}),
        ("finished", outcome.run_id, {}),
        ("finished", None, {"user": 7}),
    ]
    assert len(set(events)) == 4


async def test_the_last_event_has_the_outcomes_reason_and_stack(supervisor, clock, events):
    supervisor.start(hang)
    await clock.advance(1800)
    assert events[-1].reason == "idle"
    assert "in hang" in events[-1].stack
