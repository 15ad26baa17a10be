"""The snippets of the integrations in docs/, as written. tests/agents runs the one for Hermes."""

import re
from pathlib import Path

import pytest

from examples.model_server import REPLY
from stallwatch import Limits
from tests.support import hang, hang_in_tool, logged, until

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"
METRICS_PAGE = PAGE.with_name("monitoring.md")


def run_snippet(module, marker="integrations.{} import", page=PAGE):
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    [code] = [code for code in snippets if marker.format(module) in code]
    names = {}
    exec(code, names)
    return names


@pytest.mark.parametrize("module", ["http", "langchain", "pydantic_ai", "openai_agents"])
async def test_an_agents_snippet_answers_and_is_watched(bench, closing, monkeypatch, module):
    from stallwatch.integrations import http

    monkeypatch.setenv("OPENAI_BASE_URL", bench.server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    names = run_snippet(module)
    outcome = await bench.run(names["reply"], "hello")
    assert (outcome.value, outcome.activity.api_call_count) == (REPLY, 1)

    if module == "langchain":
        client = names["model"].root_async_client
    else:
        client = names.get("client") or names["agent"].model.client
    (closing.callback if module == "http" else closing.push_async_callback)(client.close)
    http.instrument(client)
    outcome = await bench.keep_pinging(bench.start(names["reply"], "model:pings"))
    assert outcome.reason == "progress"


async def test_the_first_snippet_is_watched_with_no_integration(bench, closing, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", bench.server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    names = run_snippet("stallwatch", marker="= {}.instrument()")
    closing.callback(names["undo"])
    closing.push_async_callback(names["model"].root_async_client.close)
    outcome = await bench.work_slowly(bench.start(names["reply"], "model:slow=1"))
    assert outcome.value.endswith("9 done.")


async def test_the_opentelemetry_snippet_uses_the_global_provider(monkeypatch, logs):
    from opentelemetry.metrics import _internal
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(_internal, "_METER_PROVIDER", provider)  # the setter works only once
    async with run_snippet("opentelemetry", page=METRICS_PAGE)["supervisor"] as supervisor:
        await supervisor.run(hang_in_tool, limits=Limits(tool_idle_timeout=0.01))
        observed = supervisor.start(hang, limits=Limits(idle_timeout=0.01, observe_only=True))
        await until(lambda: logged(logs, "would_time_out"))
        observed.cancel()
        await observed.wait()
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    section = METRICS_PAGE.read_text(encoding="utf-8").partition("## OpenTelemetry")[2]
    documented = re.findall(r"^\| `(stallwatch\.[\w.]+)`", section, re.M)
    assert {metric.name for metric in scope.metrics} == set(documented)
