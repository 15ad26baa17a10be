"""OpenTelemetry metrics and span events from a supervisor's events."""

from collections.abc import Callable

from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.outcome import Event, Outcome
from stallwatch._core.text import one_line
from stallwatch._patching import needs_extra

with needs_extra("opentelemetry", "opentelemetry-api"):
    from opentelemetry.metrics import MeterProvider, UpDownCounter, get_meter
    from opentelemetry.trace import get_current_span

__all__ = ["instrument"]

# The default buckets are made for milliseconds. A run takes from a moment to a day.
_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)


def instrument(meter_provider: MeterProvider | None = None) -> Callable[[Event], None]:
    """An event handler that records metrics: `Supervisor(settings, on_event=instrument())`.

    Without `meter_provider` it uses the global one. The metrics' only attributes are the state and
    the reason, so the number of series stays small however many sessions there are.

    A timeout is also a `stallwatch.timed_out` event, with its reason and tool, on the span that was
    current where the run was submitted, if that span is still open.
    """
    return _Metrics(meter_provider)


class _Metrics:
    def __init__(self, meter_provider: MeterProvider | None) -> None:
        meter = get_meter("stallwatch", meter_provider=meter_provider)
        self._finished = meter.create_counter(
            "stallwatch.runs.finished", "{run}", "Runs that have ended, by state and reason."
        )
        self._duration = meter.create_histogram(
            "stallwatch.run.duration",
            "s",
            "From the start of execution to the end of the stop.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._silence = meter.create_histogram(
            "stallwatch.run.longest_silence",
            "s",
            "A run's longest time between two signs of life, by state.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._counters = {
            "stalled": meter.create_counter(
                "stallwatch.steps.cut", "{step}", "Model calls and tools that were cut, by reason."
            ),
            "would_time_out": meter.create_counter(
                "stallwatch.verdicts.withheld",
                "{verdict}",
                "Timeouts and cuts that observe_only did not act on, by reason.",
            ),
        }
        self._hedged = meter.create_counter(
            "stallwatch.calls.hedged", "{call}", "Model calls that were sent twice, by the winner."
        )
        # Up-down counters are the gauges that add up, when several supervisors share a provider.
        self._queued = meter.create_up_down_counter(
            "stallwatch.runs.queued", "{run}", "Runs waiting for their session or a slot."
        )
        self._running = meter.create_up_down_counter(
            "stallwatch.runs.running", "{run}", "Runs executing now."
        )
        self._abandoned = meter.create_up_down_counter(
            "stallwatch.runs.abandoned", "{run}", "Ended runs whose worker was not seen to exit."
        )
        for gauge in (self._queued, self._running, self._abandoned):
            gauge.add(0)
        self._counted_in: dict[object, UpDownCounter] = {}

    def __call__(self, event: Event) -> None:
        if event.kind == "queued":
            self._move(event.run_id, self._queued)
        elif event.kind == "started":
            self._move(event.run_id, self._running)
        elif event.kind == "finished" and event.outcome is not None:
            self._finish(event.outcome)
            _note_timeout_on_span(event.outcome)
        elif event.kind in self._counters:
            self._counters[event.kind].add(1, {"reason": str(event.reason)})
        elif event.kind == "hedged":
            self._hedged.add(1, {"winner": str(event.winner)})
        elif event.kind == "exited_late":
            self._move(event.run_id, None)

    def _finish(self, outcome: Outcome[object]) -> None:
        attributes = {"state": outcome.state.value}
        if outcome.reason is not None:
            attributes["reason"] = outcome.reason.value
        self._finished.add(1, attributes)
        if self._counted_in.get(outcome.run_id) is self._running:
            self._duration.record(outcome.elapsed, attributes)
            self._silence.record(outcome.activity.longest_silence, {"state": outcome.state.value})
        self._move(outcome.run_id, None if outcome.liveness is Liveness.EXITED else self._abandoned)

    def _move(self, run_id: object, gauge: UpDownCounter | None) -> None:
        if (previous := self._counted_in.pop(run_id, None)) is not None:
            previous.add(-1)
        if gauge is not None:
            self._counted_in[run_id] = gauge
            gauge.add(1)


def _note_timeout_on_span(outcome: Outcome[object]) -> None:
    """An event is handled in the context of its run's caller, before the caller has the outcome."""
    if outcome.state is State.TIMED_OUT and (span := get_current_span()).is_recording():
        attributes = {"reason": str(outcome.reason), "run_id": outcome.run_id}
        if outcome.activity.current_tool is not None:
            attributes["tool"] = one_line(outcome.activity.current_tool)
        span.add_event("stallwatch.timed_out", attributes)
