"""The HTTP layers beside other instrumentation, after their undo, and when they have a fault."""

import contextlib
import importlib

import pytest

import stallwatch
from examples.model_server import REPLY
from stallwatch import _patching
from stallwatch._formats.model import ReplyReader
from stallwatch._hooks.http import exchange
from tests.support import logged, run_script

KINDS = ["httpx", "httpx-async", "requests", "urllib3", "aiohttp"]
INSTRUMENTORS = {
    "httpx": "HTTPXClientInstrumentor",
    "requests": "RequestsInstrumentor",
    "urllib3": "URLLib3Instrumentor",
    "aiohttp_client": "AioHttpClientInstrumentor",
}


@contextlib.contextmanager
def opentelemetry():
    """Gives a function that lists the finished spans."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with contextlib.ExitStack() as stack:
        for module, name in INSTRUMENTORS.items():
            module = importlib.import_module(f"opentelemetry.instrumentation.{module}")
            instrumentor = getattr(module, name)()
            instrumentor.instrument(tracer_provider=provider)
            stack.callback(instrumentor.uninstrument)
        yield exporter.get_finished_spans


@pytest.mark.parametrize("first", ["stallwatch", "opentelemetry"])
async def test_opentelemetry_works_beside_it_and_after_its_undo(bench, connect, closing, first):
    if first == "stallwatch":
        closing.callback(stallwatch.instrument())
    with opentelemetry() as spans:
        undo = closing.callback(stallwatch.instrument())
        clients = [connect(kind) for kind in KINDS]
        for count, client in enumerate(clients, 1):
            run = bench.start(client.ask, "model:silent")
            outcome = await bench.time_out(run, lambda count=count: bench.server.stalls == count)
            assert outcome.liveness == "exited"
            assert (await bench.run(client.ask, "hello")).activity.api_call_count == 1
        undo()
        before = len(spans())
        assert sum(span.attributes.get("http.status_code") == 200 for span in spans()) == len(KINDS)
        for client in clients:
            assert (await bench.run(client.ask, "hello")).activity.api_call_count == 0
        assert len(spans()) == before + len(KINDS)


async def test_it_outlasts_the_undo_of_opentelemetry(bench, connect, closing):
    with opentelemetry():
        closing.callback(stallwatch.instrument())
    for kind in KINDS:
        assert (await bench.run(connect(kind).ask, "hello")).activity.api_call_count == 1


@pytest.mark.parametrize("first", ["stallwatch", "sentry"])
def test_sentry_works_beside_it_and_after_its_undo(server, first):
    # In a process of its own, since Sentry cannot be undone. There the libraries come second, too.
    source = """
        def start_sentry():
            import sentry_sdk
            from sentry_sdk.integrations.aiohttp import AioHttpIntegration
            from sentry_sdk.integrations.httpx import HttpxIntegration
            from sentry_sdk.integrations.stdlib import StdlibIntegration

            class InMemory(sentry_sdk.Transport):
                def capture_envelope(self, envelope):
                    pass

            sentry_sdk.init(
                dsn="",
                transport=InMemory(),
                spotlight=False,
                default_integrations=False,
                auto_enabling_integrations=False,
                integrations=[AioHttpIntegration(), HttpxIntegration(), StdlibIntegration()],
                before_breadcrumb=lambda crumb, hint: crumbs.append(crumb["type"]),
            )

        async def with_aiohttp():
            async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
                await response.read()

        async def main():
            agents = [
                lambda: httpx.post(url, json=body),
                lambda: requests.post(url, json=body),
                with_aiohttp,
            ]
            async with Supervisor() as supervisor:
                calls = [(await supervisor.run(each)).activity.api_call_count for each in agents]
            print(calls, crumbs.count("http"))

        async def hang():
            silent = {"messages": [{"role": "user", "content": "model:silent"}]}
            async with Supervisor(Settings(idle_timeout=0.5, interrupt_grace=60)) as supervisor:
                posts = (partial(each.post, url, json=silent) for each in (httpx, requests))
                outcomes = await asyncio.gather(*map(supervisor.run, posts))
            print({(each.reason.value, each.liveness.value) for each in outcomes})

        url, body, crumbs = sys.argv[1] + "/v1/messages", {"messages": []}, []
        if sys.argv[2] == "stallwatch":
            instrument()
        start_sentry()
        undo = instrument()
        import aiohttp, httpx, requests, structlog
        from functools import partial
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        run(main())
        run(hang())
        del crumbs[3:]
        undo()
        run(main())
    """
    assert (
        run_script(source, server.url, first) == "[1, 1, 1] 3\n{('idle', 'exited')}\n[0, 0, 0] 6\n"
    )


def test_undo_restores_every_class_of_the_libraries():
    names = "aiohttp httpx httpx2 urllib3 urllib3.connection"
    modules = map(importlib.import_module, names.split())
    classes = {kind for each in modules for kind in vars(each).values() if isinstance(kind, type)}

    def members():
        return {(kind, name): id(value) for kind in classes for name, value in vars(kind).items()}

    before = members()
    undo = stallwatch.instrument()
    during = members()
    undo()
    assert during != before
    assert members() == before


@pytest.mark.usefixtures("instrumented")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (exchange, "read_request"),
        (exchange, "ReplyReader"),
        (ReplyReader, "feed"),
        (ReplyReader, "finish"),
    ],
)
async def test_a_fault_in_a_hook_is_logged_and_breaks_no_call(
    bench, connect, monkeypatch, logs, owner, name
):
    monkeypatch.setattr(_patching, "_logged", set())
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    for kind in KINDS:
        outcome = await bench.run(connect(kind).ask, "hello")
        assert outcome.value == REPLY
        assert "open for" not in "".join(outcome.activity.trail)
    assert {line["error_type"] for line in logged(logs, "hook_failed")} == {"ZeroDivisionError"}
