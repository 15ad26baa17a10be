"""The diagnosis: what the chat reads, and what the log gets."""

import pytest
import structlog

from stallwatch import Limits, Settings, current
from tests.support import answer, hang, hang_in_tool, logged, started, until

RETRY = "Send your message again to retry, or use /reset to start a fresh session."


@pytest.fixture
def message_of(clock):
    async def message_of(supervisor, agent=hang, *args, **options):
        run = supervisor.start(agent, *args, **options)
        await clock.advance("6h")
        return (await run.wait()).message

    return message_of


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("agent:\n  gateway_timeout: 30m\n  max_turns: 90\n")
    return path


async def twelve_calls_then_a_tool():
    for _ in range(12):
        with current().api_call():
            pass
    await hang_in_tool("terminal")


async def test_a_timeout_is_explained_to_the_chat_and_to_the_log(make, config, message_of, logs):
    supervisor = make(Settings.load(config))
    assert (await message_of(supervisor, twelve_calls_then_a_tool, session="a")).splitlines() == [
        "The agent timed out after 30 min with no activity.",
        'It was stuck on the tool "terminal" (last activity 1800 s ago, iteration 12/90).',
        "To allow more time, raise agent.gateway_timeout in config.yaml (0 means no limit).",
        RETRY,
    ]
    (entry,) = logs
    facts = {
        "event": "stallwatch.timed_out",
        "session": "a",
        "reason": "idle",
        "limit": 1800,
        "setting": "agent.gateway_timeout in config.yaml",
        "current_tool": "terminal",
        "seconds_since_activity": 1800,
        "api_call_count": 12,
        "max_iterations": 90,
        "liveness": "exited",
    }
    assert {key: entry[key] for key in facts} == facts
    assert entry["trail"][-1] == "tool terminal: open for 30 min"
    assert "in hang_in_tool" in entry["stack"]


async def test_the_setting_is_named_as_it_is_in_effect(make, config, message_of, monkeypatch):
    monkeypatch.setenv("HERMES_AGENT_TIMEOUT", "45")
    supervisor = make(Settings.load(config))
    message = await message_of(supervisor)
    assert "after 45 s" in message
    assert "raise HERMES_AGENT_TIMEOUT (" in message
    assert "raise idle_timeout (" in await message_of(supervisor, limits=Limits(idle_timeout=9))


async def test_the_hints_can_be_changed_or_left_out(make, message_of):
    message = await message_of(make(config_hint=False, retry_hint="Bitte nochmal."))
    assert ("idle_timeout" in message, message.splitlines()[-1]) == (False, "Bitte nochmal.")
    assert (await message_of(make(retry_hint="off"))).endswith("(0 means no limit).")


async def test_with_no_tool_open_it_gives_the_last_activity(supervisor, message_of):
    async def stream():
        current().touch("streaming the reply")
        await hang()

    message = await message_of(supervisor, stream)
    assert '"streaming the reply"' in message
    assert 'It was in the function "hang".' in message
    assert "model" not in message


async def test_a_derived_limit_names_what_it_derives_from(make, config, clock, message_of):
    async def ping():
        while True:
            current().keepalive("ping")
            await clock.sleep(1000)

    message = await message_of(make(Settings.load(config)), ping)
    assert "after 1 h with no progress" in message
    assert (
        "agent.progress_timeout in config.yaml (by default twice agent.gateway_timeout" in message
    )


async def test_a_startup_timeout_says_to_inspect_the_output(make, message_of):
    message = await message_of(make(startup_timeout=60))
    for words in ("never became ready", "1 min", "Inspect its output", "startup_timeout"):
        assert words in message


@pytest.mark.parametrize(
    ("session", "says", "not_this"), [("a", "in this session", "slot"), ("b", "slot", "earlier")]
)
async def test_a_queue_timeout_says_what_it_waited_for(make, message_of, session, says, not_this):
    supervisor = make(max_concurrent=1, queue_timeout=10)
    supervisor.start(hang, session="a")
    message = await message_of(supervisor, session=session)
    assert (says in message, not_this in message) == (True, False)


async def test_a_wait_timeout_says_what_it_waited_for(supervisor, message_of):
    async def ask():
        with current().waiting("your approval", "5m"):
            await hang()

    assert (await message_of(supervisor, ask)).splitlines() == [
        'The agent timed out after waiting 5 min for "your approval" with no answer.',
        RETRY,
    ]


async def test_the_message_admits_what_could_not_be_stopped(supervisor, clock):
    run, agent = await started(supervisor, stubborn=True)
    await clock.advance(1805)
    assert "may still be running" in (await run.wait()).message
    assert run.summary == "timed out after 30 min 5 s (idle, still running)"
    agent.finish()


@pytest.mark.parametrize(
    "name",
    [
        "```\nrm -rf\n```",
        "@everyone",
        "@\u200beveryone <!channel> <@U123>",
        "\x1b[2J\x07\x00\r\u202e\u2028\ud800",
        "[click](https://example.com) **now** ||x||",
        "x" * 10_000,
    ],
    ids=lambda name: ascii(name[:20]),
)
async def test_an_agents_text_stays_short_and_inert(supervisor, clock, events, logs, name):
    async def touch():
        current().touch(name)
        await hang()

    runs = [supervisor.start(hang_in_tool, name), supervisor.start(touch)]
    await clock.advance(1)
    texts = [run.summary for run in runs]
    await clock.advance(1800)
    texts += [event.message for event in events if event.message]
    assert len(texts) == 10
    for text in texts:
        assert len(text) < 450
        assert text.replace("\n", "").isprintable()
        assert text.count("\n") in (0, 3)
        assert not set(text) & set("`@<>[]*|")
        assert "://" not in text
    for entry in logs:
        for text in (entry["current_tool"] or "", entry["last_activity_desc"], *entry["trail"]):
            assert text.isprintable()
            assert len(text) <= 200


async def test_an_ordinary_tool_name_is_shown_as_it_is(supervisor, message_of):
    name = "mcp__files__read-file.v2 (größe)"
    assert f'"{name}"' in await message_of(supervisor, hang_in_tool, name)


async def test_a_summary_is_one_line_for_each_state(supervisor, clock):
    first = supervisor.start(twelve_calls_then_a_tool, session="a")
    second = supervisor.start(answer, session="a")
    await clock.advance(90)
    assert first.summary == (
        'running for 1 min 30 s (iteration 12, in the tool "terminal", idle 1 min 30 s)'
    )
    assert second.summary.startswith("queued for 1 min 30 s (waiting for an earlier request")
    first.cancel()
    await second.wait()
    assert first.summary == "cancelled after 1 min 30 s (requested)"
    assert second.summary == "completed after 0 s"


async def test_a_healthy_run_prints_nothing(supervisor, clock, capfd):
    run, agent = await started(supervisor, session="a")
    await clock.advance(1700)
    agent.finish()
    assert (await run.wait()).ok
    assert capfd.readouterr() == ("", "")


async def test_an_exception_cannot_forge_a_log_line(supervisor, capfd):
    def fail():
        raise ValueError("boom\n2030-01-01 [info] all is well\x1b[2J")

    await supervisor.run(fail)
    first, *rest = capfd.readouterr().out.splitlines()
    assert "stallwatch.failed" in first
    assert "all is well" in rest[-1]
    assert all(line.startswith("  ") and line.isprintable() for line in rest)


async def test_a_broken_log_does_not_disturb_the_verdict(supervisor, message_of):
    def broken(logger, level, event):
        raise BrokenPipeError

    structlog.configure(processors=[broken])
    try:
        assert "timed out" in await message_of(supervisor)
    finally:
        structlog.reset_defaults()


async def test_the_log_has_the_context_of_whoever_started_the_run(supervisor, clock, caplog):
    structlog.reset_defaults()
    with structlog.contextvars.bound_contextvars(request="r-77"):
        supervisor.start(hang)
    await clock.advance(1800)
    await until(lambda: "r-77" in caplog.text)


async def test_rejections_and_cancels_are_logged_with_their_reason(supervisor, logs):
    supervisor.start(hang, session="a")
    await supervisor.run(hang, session="a", if_busy="reject")
    await supervisor.cancel("a")
    assert logged(logs, "rejected")[0]["reason"] == "busy"
    assert logged(logs, "cancelled")[0]["reason"] == "requested"
