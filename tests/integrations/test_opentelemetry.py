"""Metrics and span events as the real SDK collects them."""

import asyncio
import threading
from contextlib import suppress

import pytest

from stallwatch import BlockingSupervisor, Settings, Stalled, Supervisor, current
from stallwatch.testing import ManualClock
from tests.integrations.driving import until
from tests.support import answer, hang_in_tool


class Meters:
    def __init__(self):
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.clock = ManualClock()

    def supervisor(self, **settings):
        from stallwatch.integrations.opentelemetry import instrument

        settings = Settings(idle_timeout=60, interrupt_grace=0, **settings)
        return Supervisor(settings, clock=self.clock, on_event=instrument(self.provider))

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [metric for metric in scope.metrics if metric.name == f"stallwatch.{name}"]
        return {tuple(point.attributes.values()): point for point in metric.data.data_points}

    def gauges(self):
        return [self.points(f"runs.{n}")[()].value for n in ("queued", "running", "abandoned")]


@pytest.fixture
def meters():
    return Meters()


async def hang():
    await asyncio.Event().wait()


async def test_runs_are_counted_and_timed_by_state_and_reason_alone(meters):
    async with meters.supervisor() as supervisor:
        for session in ("alice", "bob"):
            supervisor.start(meters.clock.sleep, 20, session=session)
        supervisor.start(hang, session="carol")
        await supervisor.run(hang, session="carol", if_busy="reject")
        await meters.clock.advance(100)
    counts = {labels: point.value for labels, point in meters.points("runs.finished").items()}
    assert counts == {("completed",): 2, ("timed_out", "idle"): 1, ("rejected", "busy"): 1}
    seconds = {labels: point.sum for labels, point in meters.points("run.duration").items()}
    assert seconds == {("completed",): 40, ("timed_out", "idle"): 60}


async def test_the_gauges_follow_a_run_from_the_queue_to_its_late_exit(meters):
    release = threading.Event()
    async with meters.supervisor() as supervisor:
        assert meters.gauges() == [0, 0, 0]
        supervisor.start(release.wait, 60, session="a")
        supervisor.start(hang, session="a")
        dropped = supervisor.start(hang, session="a")
        await meters.clock.advance(1)
        assert meters.gauges() == [2, 1, 0]
        dropped.cancel()
        await meters.clock.advance(61)
        assert meters.gauges() == [0, 1, 1]
        release.set()
        await until(lambda: meters.gauges() == [0, 1, 0])
    await until(lambda: meters.gauges() == [0, 0, 0])


async def test_supervisors_that_share_a_provider_add_up(meters):
    async with meters.supervisor() as one, meters.supervisor() as other:
        one.start(hang)
        other.start(hang)
        await meters.clock.advance(1)
        assert meters.gauges() == [0, 2, 0]


async def test_longest_silences_are_recorded_by_state_for_the_runs_that_started(meters):
    async def work():
        for seconds in (5, 30, 10):
            await meters.clock.sleep(seconds)
            current().touch()

    async with meters.supervisor() as supervisor:
        supervisor.start(work)
        supervisor.start(hang, session="a")
        await supervisor.run(hang, session="a", if_busy="reject")
        await meters.clock.advance(100)
    seconds = {labels: point.sum for labels, point in meters.points("run.longest_silence").items()}
    assert seconds == {("completed",): 30, ("timed_out",): 60}


async def test_cut_steps_are_counted_by_reason_and_not_by_tool(meters):
    async def work():
        for name in ("search", "build"):
            with suppress(Stalled):
                await hang_in_tool(name)

    async with meters.supervisor(tool_idle_timeout=10) as supervisor:
        supervisor.start(work)
        await meters.clock.advance(30)
    counts = {labels: point.value for labels, point in meters.points("steps.cut").items()}
    assert counts == {("stalled",): 2}


async def test_withheld_verdicts_are_counted_by_reason(meters):
    async with meters.supervisor(observe_only=True, tool_idle_timeout=10) as supervisor:
        for agent in (hang, hang, hang_in_tool):
            supervisor.start(agent)
        await meters.clock.advance(100)
    counts = {labels: point.value for labels, point in meters.points("verdicts.withheld").items()}
    assert counts == {("idle",): 2, ("stalled",): 1}


@pytest.fixture
def tracer():
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider(shutdown_on_exit=False).get_tracer("gateway")


@pytest.fixture
def hasty(meters):
    """The arguments of a supervisor in real time."""
    from stallwatch.integrations.opentelemetry import instrument

    return {"settings": Settings(idle_timeout=0.05), "on_event": instrument(meters.provider)}


def timeouts(span):
    """The SDK drops an event that comes after the span's end."""
    return [
        (each.name, each.attributes["reason"], each.attributes.get("tool")) for each in span.events
    ]


IN_TOOL = [("stallwatch.timed_out", "idle", "terminal")]


async def stream_that_hangs():
    yield await hang_in_tool()


@pytest.mark.parametrize("way", ["run", "start", "stream"])
@pytest.mark.parametrize("has_store", [False, True])
async def test_a_timeout_is_an_event_on_the_callers_span(tracer, hasty, tmp_path, way, has_store):
    if has_store:
        hasty["settings"] = Settings(idle_timeout=0.05, store=tmp_path / "store.db")
    async with Supervisor(**hasty) as supervisor:
        with tracer.start_as_current_span("request") as span:
            if way == "run":
                await supervisor.run(hang_in_tool)
            elif way == "start":
                await supervisor.start(hang_in_tool).wait()
            else:
                async with supervisor.stream(stream_that_hangs) as stream:
                    await anext(stream, None)
    assert timeouts(span) == IN_TOOL


@pytest.mark.parametrize("way", ["run", "stream"])
def test_a_timeout_is_an_event_on_the_span_of_a_caller_with_no_loop(tracer, hasty, way):
    with BlockingSupervisor(**hasty) as supervisor, tracer.start_as_current_span("request") as span:
        if way == "run":
            supervisor.run(hang_in_tool)
        else:
            with supervisor.stream(stream_that_hangs) as stream:
                next(stream, None)
    assert timeouts(span) == IN_TOOL


async def test_each_span_has_only_its_own_runs_timeout(tracer, hasty):
    async def request(agent):
        with tracer.start_as_current_span("request") as span:
            await supervisor.run(agent, session="a")
        return timeouts(span)

    async with Supervisor(**hasty) as supervisor:
        events = await asyncio.gather(*map(request, (hang_in_tool, answer, hang)))
    assert events == [IN_TOOL, [], [("stallwatch.timed_out", "idle", None)]]


async def test_a_span_that_ended_before_its_run_is_left_alone(tracer, hasty, caplog):
    async with Supervisor(**hasty) as supervisor:
        with tracer.start_as_current_span("request"):
            run = supervisor.start(hang)
        await run.wait()
    assert [each for each in caplog.records if each.name.startswith("opentelemetry")] == []


async def test_a_url_in_a_tools_name_loses_its_query(tracer, hasty):
    async with Supervisor(**hasty) as supervisor:
        with tracer.start_as_current_span("request") as span:
            await supervisor.run(hang_in_tool, "https://host/v1?key=made-up")
    assert timeouts(span) == [("stallwatch.timed_out", "idle", "https://host/v1?***")]
