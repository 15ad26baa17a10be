"""The code of docs/recipes.md, as written. Each library is imported by the tests that need it."""

import asyncio
import functools
import gc
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

import stallwatch
from examples.model_server import REPLY, ModelServer
from tests.examples.bot_api import BotAPI
from tests.support import ROOT, ending, turns, until

pytestmark = pytest.mark.xdist_group("examples")  # so that one worker imports their libraries

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
START, FASTAPI, LANGGRAPH, TELEGRAM, FLASK, STOPPED_TURN, RELOADING = BLOCKS
(GUNICORN,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
NOTE = "Your previous turn was stopped before it finished."
BEFORE_THE_HANG = "Hello from the "


@pytest.fixture
def model(monkeypatch, tmp_path):
    """The model server, and the folder and variables that the recipes expect."""
    (tmp_path / "config.yaml").write_text("agent:\n  idle_timeout: 5m\n")
    monkeypatch.chdir(tmp_path)
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("LANGSMITH_TRACING", "false")
        monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "false")
        yield server


class Module:
    """The globals of the file that the blocks are pasted into."""

    def paste(self, block):
        exec(block, vars(self))


@pytest.fixture
async def page(model, clock, monkeypatch):
    """A file that holds the page's first block, with its supervisor on the manual clock."""
    undo = stallwatch.instrument()
    on_the_clock = functools.partial(stallwatch.Supervisor, clock=clock)
    monkeypatch.setattr(stallwatch, "Supervisor", on_the_clock)
    page = Module()
    page.paste(START)
    yield page
    await page.supervisor.shutdown()
    await page.client.close()
    undo()


async def read(stream):
    async with stream:
        return "".join([delta async for delta in stream])


async def next_words(lines, count):
    words = []
    while len(words) < count:
        if line := await anext(lines):
            words.append(json.loads(line.removeprefix("data: ")))
    return "".join(words)


async def last_event(lines):
    *_, name, data = [line async for line in lines if line]
    assert name == "event: end"
    return json.loads(data.removeprefix("data: "))


def web_client(listener):
    import httpx

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return httpx.AsyncClient(base_url=url, timeout=100, trust_env=False, verify=False)


@pytest.fixture
async def fastapi(page):
    import uvicorn

    page.paste(FASTAPI)
    server = uvicorn.Server(uvicorn.Config(page.app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with web_client(listener) as web:
            serving = asyncio.create_task(server.serve([listener]))
            yield web
        server.should_exit = True
        await serving


async def test_fastapi_sends_the_partial_answer_and_then_the_verdict(fastapi, clock):
    async with fastapi.stream("POST", "/chats/1", json={"text": "model:hang"}) as response:
        lines = response.aiter_lines()
        assert await next_words(lines, 3) == BEFORE_THE_HANG
        await clock.advance("5m")
        end = await last_event(lines)
    assert end["state"] == "timed_out"
    assert "5 min with no activity" in end["message"]


async def test_a_client_that_leaves_fastapi_cancels_its_run(fastapi, page, model):
    async with fastapi.stream("POST", "/chats/1", json={"text": "model:hang"}):
        await until(lambda: model.stalls)
        (run,) = page.supervisor.runs("1")
    assert ending(await run.wait()) == ("cancelled", "requested")


@pytest.fixture
def graph(page, model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    async def search(hang: bool = False):
        """Search the web."""
        if hang:
            await asyncio.Event().wait()
        return "The tool's result."

    client = {"base_url": model.base_url, "http_async_client": page.client._client}
    page.graph = create_agent(ChatOpenAI(model="example", **client), tools=[search])
    page.paste(LANGGRAPH)


@pytest.mark.usefixtures("graph")
async def test_a_graph_streams_the_models_words_and_not_a_tools_result(page):
    stream = page.supervisor.stream(page.graph_agent, "model:tool=search")
    assert await read(stream) == REPLY
    assert stream.outcome.value == REPLY


@pytest.mark.usefixtures("graph")
async def test_a_graphs_timeout_names_the_tool_that_hung(page, clock):
    text = 'model:tool=search {"hang": true}'
    async with page.supervisor.stream(page.graph_agent, text) as stream:
        await until(lambda: stream.run.activity.current_tool)
        await clock.advance("5m")
        assert 'stuck on the tool "search"' in (await stream.run.wait()).message


@pytest.fixture
async def telegram(page, monkeypatch):
    gc.disable()  # aiogram builds hundreds of models, and the collector would walk every SDK.
    try:
        from aiogram.client.telegram import TelegramAPIServer
        from aiohttp import web
    finally:
        gc.enable()

    async def handle(request):
        reply = await api.call(request.path.rpartition("/")[2], await request.post())
        return web.json_response(
            {"ok": "result" in reply, **reply}, status=reply.get("error_code", 200)
        )

    api = BotAPI()
    server = web.ServerRunner(web.Server(handle, handler_cancellation=True))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    monkeypatch.setenv("BOT_TOKEN", "1:unused")
    page.paste(TELEGRAM)
    page.PACE = 0.01
    page.bot.session.api = TelegramAPIServer.from_base(f"http://127.0.0.1:{server.addresses[0][1]}")
    polling = asyncio.create_task(page.dispatcher.start_polling(page.bot, handle_signals=False))
    yield api
    await page.supervisor.shutdown()
    if not polling.done():
        await page.dispatcher.stop_polling()
    await polling
    await server.cleanup()
    assert api.refused == []


async def test_the_bots_typing_hides_no_hang(telegram, page, clock, monkeypatch):
    often = functools.partial(page.ChatActionSender.typing, interval=0.02)
    monkeypatch.setattr(page.ChatActionSender, "typing", often)
    telegram.say("model:hang")
    await until(lambda: telegram.messages == [BEFORE_THE_HANG.strip()])
    await clock.advance("4m")
    enough = telegram.typing + 3
    await until(lambda: telegram.typing >= enough)
    await clock.advance("1m")
    await until(lambda: "5 min with no activity" in telegram.messages[0])
    assert telegram.messages[0].startswith(BEFORE_THE_HANG)


async def test_the_bot_hears_stop_while_it_answers(telegram):
    telegram.say("model:hang")
    await until(lambda: telegram.messages)
    telegram.say("/stop")
    await until(lambda: "cancelled" in telegram.messages[0])
    telegram.say("/stop")
    await until(lambda: telegram.messages[1:] == ["Nothing is running."])


async def test_the_bot_tells_the_chat_before_it_shuts_down(telegram, page, clock):
    telegram.say("model:hang")
    await until(lambda: telegram.messages == [BEFORE_THE_HANG.strip()])
    telegram.floods = 1  # So that the last edit takes a while.
    stopping = asyncio.create_task(page.dispatcher.stop_polling())
    while not stopping.done():
        await clock.advance(5)
        await asyncio.sleep(0.02)
    assert "shutting down" in telegram.messages[0]


async def test_a_long_answer_arrives_whole_despite_telegrams_limits(telegram, monkeypatch):
    long = "🙂" * 5000 + "."
    monkeypatch.setattr("examples.model_server.REPLY", long)
    telegram.floods = 1
    telegram.say("Smile.")
    await until(lambda: "".join(telegram.messages) == long)


@pytest.fixture
async def flask(model, tmp_path):
    (tmp_path / "app.py").write_text(FLASK)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", *shlex.split(GUNICORN), "--no-control-socket"]
        command += ["--bind", f"fd://{listener.fileno()}"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as gunicorn:
            async with web_client(listener) as web:
                yield web
            gunicorn.terminate()


async def test_flask_streams_and_stops_a_run_in_a_session_that_all_processes_share(flask, make):
    elsewhere = make(store="sessions.db", real_time=True)
    async with flask.stream("POST", "/chats/1", json={"text": "model:hang"}) as response:
        lines = response.aiter_lines()
        assert await next_words(lines, 3) == BEFORE_THE_HANG
        intruder = await elsewhere.run(turns, session="1", if_busy="reject")
        assert ending(intruder) == ("rejected", "busy")
        assert (await flask.post("/chats/1/stop")).json() == {"stopped": True}
        assert (await last_event(lines))["state"] == "cancelled"


@pytest.mark.parametrize(
    ("how", "kept"), [("stop", ["model:hang", f"{BEFORE_THE_HANG}[{NOTE}]"]), ("reset", [])]
)
async def test_the_next_turn_sees_a_stopped_answer_but_not_a_reset_one(page, model, how, kept):
    histories, seen = {}, asyncio.Queue()

    async def load(chat):
        return histories.get(chat, [])

    async def save(chat, history):
        await turns()
        histories[chat] = history

    page.load, page.save = load, save
    page.paste(STOPPED_TURN)
    first = asyncio.create_task(page.take_turn("1", "model:hang", seen.put))
    await until(lambda: seen.qsize() == 3)
    if how == "stop":
        await page.supervisor.cancel("1")
    else:
        await page.reset("1")
    await page.take_turn("1", "continue", seen.put)
    await first
    asked = [message["content"] for message in model.requests[-1].body["messages"]]
    assert asked == [*kept, "continue"]


@pytest.mark.parametrize(
    ("line", "limit"), [("idle_timeout: 1m", 60), ("", 300), ("idle_timeout: soon", 120)]
)
async def test_a_reload_gives_new_runs_the_files_limits_unless_it_is_broken(
    page, tmp_path, line, limit
):
    config = tmp_path / "config.yaml"
    config.write_text("agent:\n  idle_timeout: 2m\n")
    page.paste(RELOADING)
    reloaded, reload_limits = asyncio.Event(), page.reload_limits
    page.reload_limits = lambda: (reload_limits(), reloaded.set())
    await page.on_start()
    async with page.stream_reply("1", "model:hang") as before:
        config.write_text(f"agent:\n  max_iterations: 9\n  {line}\n")
        os.kill(os.getpid(), signal.SIGHUP)
        await reloaded.wait()
        asyncio.get_running_loop().remove_signal_handler(signal.SIGHUP)
        after = page.stream_reply("2", "Hello")
        await read(after)
        assert before.run.limits.idle_timeout == 120
        assert after.run.limits.idle_timeout == limit
