"""The snippet for OpenTelemetry in docs/, as written."""

import re
from pathlib import Path

import pytest

from stallwatch import Limits, current
from tests.support import hang, hang_in_tool, logged, until

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

METRICS_PAGE = Path(__file__).parents[2] / "docs" / "monitoring.md"


async def hedged():
    current().begin("model").hedged("second")


def run_snippet():
    snippets = re.findall(r"```python\n(.*?)```", METRICS_PAGE.read_text("utf-8"), re.DOTALL)
    exec(snippets[-1], names := {})
    return names


async def test_the_opentelemetry_snippet_uses_the_global_provider(monkeypatch, logs):
    from opentelemetry.metrics import _internal
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(_internal, "_METER_PROVIDER", provider)  # the setter works only once
    async with run_snippet()["supervisor"] as supervisor:
        await supervisor.run(hang_in_tool, limits=Limits(tool_idle_timeout=0.01))
        observed = supervisor.start(hang, limits=Limits(idle_timeout=0.01, observe_only=True))
        await until(lambda: logged(logs, "would_time_out"))
        observed.cancel()
        await observed.wait()
        await supervisor.run(hedged)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    section = METRICS_PAGE.read_text(encoding="utf-8").partition("## OpenTelemetry")[2]
    documented = re.findall(r"^\| `(stallwatch\.[\w.]+)`", section, re.M)
    assert {metric.name for metric in scope.metrics} == set(documented)
