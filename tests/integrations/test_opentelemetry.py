"""Metrics as the real SDK collects them."""

import asyncio
import threading

import pytest

from stallwatch import Settings, Supervisor
from stallwatch.testing import ManualClock
from tests.integrations.driving import until


class Meters:
    def __init__(self):
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.clock = ManualClock()

    def supervisor(self):
        from stallwatch.integrations.opentelemetry import instrument

        settings = Settings(idle_timeout=60, interrupt_grace=0)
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
