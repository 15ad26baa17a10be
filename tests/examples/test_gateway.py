"""The example gateway: over a WebSocket, as a program, and in a browser."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
from subprocess import PIPE

import pytest

from examples.model_server import REPLY, Handler, ModelServer
from stallwatch import Settings, instrument
from tests.support import ROOT, kinds, until

pytestmark = pytest.mark.xdist_group("examples")  # so that one worker imports their libraries

PATIENCE = 30
UNLOGGED = ("delta", "status", "mark")
NO_ANSWER = "(No answer was given.)"
STOPPED = "[Your previous turn was stopped before it finished.]\n\n"
STUCK_TOOL = 'model:tool=sleep {"seconds": 900}'


class Client:
    def __init__(self, websocket):
        self.websocket = websocket
        self.say = websocket.send
        self.frames = []

    async def hear(self, kind):
        """Read on to the next frame of this kind, and give its text."""
        async with asyncio.timeout(PATIENCE):
            while True:
                frame = json.loads(await self.websocket.recv())
                self.frames.append(frame)
                if frame["kind"] == kind:
                    return frame["text"]
                assert frame["kind"] != "failed"

    def heard(self, kind):
        return [frame["text"] for frame in self.frames if frame["kind"] == kind]

    async def ask(self, text, kind="completed"):
        await self.say(text)
        return await self.hear(kind)

    async def hear_status(self, words):
        while words not in (status := await self.hear("status")):
            pass
        return status

    async def queue(self, text):
        await self.say(text)
        return await self.hear_status("waiting message")

    def words(self):
        """All that the page would add to its log, apart from the answers."""
        frames = (frame for frame in self.frames if frame["kind"] not in UNLOGGED)
        return [frame["text"] for frame in frames if frame["text"]]

    def marks(self, number):
        return [frame["text"] for frame in self.frames if frame.get("number") == number]

    async def hang(self):
        """Start a reply that hangs, and read all that it will send."""
        await self.say("model:hang")
        for _ in range(3):
            await self.hear("delta")

    async def close_code(self):
        from websockets.exceptions import ConnectionClosed

        with pytest.raises(ConnectionClosed) as closed:
            await self.hear("nothing more")
        return closed.value.rcvd.code


@pytest.fixture(autouse=True)
def _none_of_the_developers_models(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("GATEWAY_", "OPENAI_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture
def model():
    class Recording(Handler):
        def do_POST(self):
            keys.append(self.headers["Authorization"])
            super().do_POST()

        def stream(self, reply, words, script):
            if replies:
                events = "".join(reply.event(*event) for event in replies.pop(0))
                self.begin(200, "text/event-stream")
                self.end(events + "data: [DONE]\n\n")
            else:
                super().stream(reply, words, script)

    with ModelServer(handler=Recording) as server:
        server.keys = keys = []
        server.replies = replies = []  # Sent before any script: lists of (delta, finish reason).
        yield server


@pytest.fixture
def instrumented():
    undo = instrument()
    yield
    undo()


@pytest.fixture
async def gateway(make, model, instrumented):
    """With its own config.yaml, on the manual clock."""
    import openai

    from examples.gateway.__main__ import CONFIG
    from examples.gateway.agent import Agent
    from examples.gateway.server import Gateway

    settings = Settings.load(CONFIG)
    client = openai.AsyncOpenAI(base_url=model.base_url, api_key="unused", max_retries=0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        gateway = Gateway(make(settings), Agent(client, "scripted", 3), [url], drain=2)
        gateway.url = url
        serving = asyncio.create_task(gateway.serve([listener]))
        await until(lambda: gateway.started)
        yield gateway
        gateway.drain, gateway.should_exit = 0, True
        await serving


@pytest.fixture
async def open_chat():
    from websockets.asyncio.client import connect

    async with contextlib.AsyncExitStack() as stack:

        async def open_chat(url, **options):
            websocket = connect(url.replace("http", "ws") + "/chat", **options)
            return Client(await stack.enter_async_context(websocket))

        yield open_chat


@pytest.fixture
async def chat(gateway, open_chat):
    return await open_chat(gateway.url, origin=gateway.url)


def last_history(model):
    return [message["content"] for message in model.requests[-1].body["messages"]]


async def test_an_answer_streams_and_is_remembered_in_its_own_chat(gateway, chat, open_chat, model):
    await chat.ask("one")
    assert chat.heard("delta") == re.findall(r"\S+\s*", REPLY)
    await chat.ask("two")
    assert last_history(model) == ["one", REPLY, "two"]
    await (await open_chat(gateway.url)).ask("three")
    assert last_history(model) == ["three"]


async def test_a_message_that_waited_sees_the_answer_before_it(chat, model):
    await chat.say("model:slow=0.3")
    await chat.ask("next")
    await chat.hear("completed")
    assert last_history(model) == ["model:slow=0.3", "1 2 done.", "next"]
    assert chat.marks(1) == ["queued", "begun"]


async def test_the_model_gets_a_tools_result_or_what_was_wrong_with_its_call(chat, model):
    await chat.ask('model:tool=sleep {"seconds": 0.01} model:tool=sleep {"seconds": "soon"}')
    assert chat.heard("tool") == ['sleep {"seconds": 0.01}', 'sleep {"seconds": "soon"}']
    _, call, result, _, mistake = model.requests[-1].body["messages"]
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]
    assert result["content"] == "Slept for 0.01 s."
    assert mistake["content"].startswith("Error")
    assert "".join(chat.heard("delta")) == REPLY


async def test_an_agent_that_keeps_calling_tools_ends_at_max_iterations(chat, model):
    await chat.ask("model:tool=other " * 5, "failed")
    assert len(model.requests) == 3


async def test_a_stuck_tool_is_warned_about_named_and_kept_in_the_history(
    gateway, chat, clock, model
):
    await chat.ask(STUCK_TOOL, "tool")
    await clock.advance(3)
    assert "sleep" in await chat.hear_status("no activity for 3 s")
    await clock.advance(3)
    message = await chat.hear("timed_out")
    assert 'stuck on the tool "sleep"' in message
    assert "agent.idle_timeout in config.yaml" in message
    await chat.ask("hello")
    *earlier, noted = last_history(model)
    assert earlier == [STUCK_TOOL, NO_ANSWER]
    assert re.fullmatch(r'\[.*may have taken effect: "?sleep.*\]\n\nhello', noted)
    await chat.ask("again")
    assert last_history(model)[-1] == "again"


async def test_wait_gives_a_warned_agent_more_time_but_not_for_ever(gateway, chat, clock):
    assert await chat.ask("/wait", "notice") == "Nothing is running."
    await chat.ask(STUCK_TOOL, "tool")
    await clock.advance(3)
    await chat.hear_status("Send /wait")
    assert "5 more minutes" in await chat.ask("/wait", "notice")
    assert await chat.hear("status") == "Working…"
    await clock.advance(299)
    assert [run.state for run in gateway.supervisor.runs()] == ["running"]
    await clock.advance(1)
    assert "sleep" in await chat.hear("timed_out")


async def test_a_stream_that_works_outlives_the_idle_limit_with_a_notice(gateway, chat, clock):
    await chat.ask("model:slow=600", "delta")
    [run] = gateway.supervisor.runs()
    for _ in range(4):
        await clock.advance(2)
        await until(lambda: run.activity.seconds_since_progress == 0)
    assert "Still working after 8 s" in await chat.hear_status("after")
    assert run.state == "running"


async def test_a_models_error_says_whether_to_try_again_without_its_text(chat):
    advice = {401: "will not help", 404: "will not help", 400: "/reset"}
    advice |= {429: "Try again", 503: "Try again"}
    for status, words in advice.items():
        assert words in await chat.ask(f"model:error={status}", "failed")
    assert len(set(chat.heard("failed"))) == len(advice)
    assert "example model" not in json.dumps(chat.frames)


async def test_a_server_that_is_down_is_worth_another_try(gateway, chat):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gateway.agent.client.base_url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot be reached.\nTry again" in await chat.ask("hello", "failed")


async def test_a_turn_that_is_stopped_before_any_text_leaves_the_roles_in_turn(chat, model):
    await chat.say("model:silent")
    await until(lambda: model.stalls)
    await chat.ask("/stop", "notice")
    await chat.ask("hello")
    roles = [message["role"] for message in model.requests[-1].body["messages"]]
    assert roles == ["user", "assistant", "user"]


async def test_status_and_stop_act_on_their_own_chat_while_it_runs(gateway, chat, open_chat, model):
    await chat.hang()
    other = await open_chat(gateway.url)
    for command in ("/status", "/stop"):
        assert await other.ask(command, "notice") == "Nothing is running."
    assert "iteration 1/10" in await chat.ask("/status", "notice")
    await chat.queue("queued")

    await chat.ask("/stop", "cancelled")
    assert await chat.hear("notice") == "Stopped, and dropped 1 waiting message."
    assert await chat.ask("/status", "notice") == "Nothing is running."
    assert len(model.requests) == 1


async def test_reset_stops_the_run_and_clears_the_history(chat, model):
    await chat.ask("one")
    await chat.hang()
    await chat.ask("/reset", "cancelled")
    await chat.ask("two")
    assert chat.heard("notice") == ["Stopped. The history is cleared."]
    assert last_history(model) == ["two"]


async def test_a_stopped_turn_is_kept_with_its_partial_answer(chat, model):
    await chat.hang()
    await chat.ask("/stop", "cancelled")
    await chat.ask("continue")
    assert last_history(model) == ["model:hang", "Hello from the ", f"{STOPPED}continue"]


async def test_a_waiting_message_is_told_that_it_will_be_answered(chat):
    await chat.hang()
    assert await chat.queue("next") == "Working… 1 waiting message will be answered next."


async def test_status_lists_the_waiting_messages_in_order_on_a_line_each(chat):
    await chat.hang()
    await chat.say("two\nlines")
    await chat.say("x" * 1000)
    running, *waiting = (await chat.ask("/status", "notice")).splitlines()
    assert running.startswith("Answer: running for")
    assert waiting == ["Waiting: “two lines”", f"Waiting: “{'x' * 60}…”"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("/stop", "Stopped, and dropped 2 waiting messages."),
        ("/reset", "Stopped, and dropped 2 waiting messages. The history is cleared."),
    ],
)
async def test_a_command_answers_once_for_all_that_it_ends(chat, command, words):
    await chat.hang()
    for text in ("two", "three", command):
        await chat.say(text)
    await chat.ask("hello")
    assert chat.words() == [words]
    assert chat.marks(0) == ["begun", "stopped"]
    assert chat.marks(1) == chat.marks(2) == ["queued", "dropped"]


async def test_a_message_right_behind_a_stop_sees_the_stopped_turn(chat, model):
    await chat.hang()
    await chat.say("/stop")
    await chat.ask("continue")
    assert last_history(model) == ["model:hang", "Hello from the ", f"{STOPPED}continue"]


async def test_a_stop_right_behind_a_message_stops_it(chat):
    await chat.say("model:silent")
    assert await chat.ask("/stop", "notice") == "Stopped."


async def test_a_warning_leaves_the_status_when_the_agent_responds(chat, clock, monkeypatch):
    async def call_tool(name, arguments):
        await released.wait()
        return "Done."

    released = asyncio.Event()
    monkeypatch.setattr("examples.gateway.agent.call_tool", call_tool)
    await chat.ask("model:tool=sleep model:silent", "tool")  # So no text shows that it goes on.
    await clock.advance(3)
    await chat.hear_status("will be stopped")
    released.set()
    assert await chat.hear("status") == "Working…"


async def test_a_routine_notice_leaves_a_warning_that_still_holds(gateway, chat, clock, events):
    await chat.say("model:pings")
    [run] = await until(gateway.supervisor.runs)
    for _ in range(4):  # The warning of no progress comes at 6 s, and the notice at 8 s.
        await clock.advance(2)
        await until(lambda: run.activity.seconds_since_activity == 0)
    await until(lambda: "still_working" in kinds(events))
    assert "no progress" in await chat.queue("next")


HALF = {"role": "assistant", "content": "Half"}
HALF_A_CALL = {"index": 0, "id": "1", "type": "function", "function": {"name": "sleep"}}


@pytest.mark.parametrize(
    ("reply", "mark", "kept"),
    [
        ([(HALF, None), ({}, "length")], "length limit", ["Half"]),
        ([(HALF | {"tool_calls": [HALF_A_CALL]}, None), ({}, "length")], "length limit", ["Half"]),
        ([(HALF, None)], "ended it early", ["Half"]),
        ([(HALF, None), ({}, "content_filter")], "content filter", ["Half"]),
        ([({"role": "assistant", "refusal": "No."}, None), ({}, "stop")], "refused", ["No."]),
        ([({"role": "assistant", "content": "\n"}, "stop")], "empty", []),
        ([], "empty", []),
    ],
)
async def test_a_reply_that_is_cut_off_refused_or_empty_is_marked(chat, model, reply, mark, kept):
    model.replies.append(reply)
    assert mark in await chat.ask("one", "flawed")
    assert "".join(chat.heard("delta")).split() == kept
    await chat.ask("continue")
    assert last_history(model) == ["one", *(kept or [NO_ANSWER]), "continue"]


async def test_a_failed_turn_is_kept_only_if_some_of_its_answer_was_shown(chat, model):
    await chat.ask("model:error=400", "failed")
    call = HALF_A_CALL | {"function": {"name": "other", "arguments": "{}"}}
    model.replies += [[(HALF | {"tool_calls": [call]}, "tool_calls")]] * 3
    await chat.ask("one", "failed")  # At max_iterations.
    await chat.ask("continue")
    assert last_history(model) == ["one", "Half" * 3, f"{STOPPED}continue"]


async def test_a_command_is_understood_in_any_case_and_with_anything_after_it(chat, model):
    for text in ("/Stop", "/stop now", "/stop.", "/STOP!!\nplease", "/stop。", "/status?"):
        assert await chat.ask(text, "notice") == "Nothing is running."
    assert model.requests == []


async def test_status_gives_the_idle_time_in_whole_seconds(chat, clock):
    await chat.hang()
    await clock.advance(0.051)
    assert re.search(r"for 0.1 s .*idle 0 s", await chat.ask("/status", "notice"))


async def test_a_message_that_starts_with_a_path_is_no_command(chat, model):
    for text in ("/etc/hosts is what?", "/tmp is full", "/stop.sh fails", "/status/200"):
        await chat.ask(text)
        assert last_history(model)[-1] == text


async def test_only_a_message_reaches_the_model(chat, model):
    await chat.say(" \n")
    assert "/status" in await chat.ask("/stpo", "notice")
    await chat.ask(" héllo 🙂 ")
    assert [request.prompt for request in model.requests] == ["héllo 🙂"]


async def test_leaving_cancels_what_is_running_and_queued(gateway, chat, model, events):
    await chat.hang()
    await chat.queue("queued")
    await chat.websocket.close()
    [outcome] = await until(lambda: [event.outcome for event in events if event.outcome])
    assert (outcome.state, outcome.liveness) == ("cancelled", "exited")
    assert (gateway.supervisor.runs(), gateway.chats, len(model.requests)) == ([], set(), 1)


async def test_other_origins_are_refused_even_if_their_name_leads_here(gateway, open_chat):
    from websockets.exceptions import InvalidStatus

    port = int(gateway.url.rpartition(":")[2])
    for origin in ("null", "http://127.0.0.1", f"{gateway.url}0", f"http://other.test:{port}"):
        with pytest.raises(InvalidStatus, match="403"):
            await open_chat(gateway.url, origin=origin)
    rebound = f"http://other.test:{port}"
    with pytest.raises(InvalidStatus, match="403"):
        await open_chat(rebound, origin=rebound, sock=socket.create_connection(("127.0.0.1", port)))


async def test_shutdown_lets_an_answer_finish_and_tells_every_chat(gateway, open_chat, clock):
    idle, working, hung = [await open_chat(gateway.url) for _ in range(3)]
    await hung.hang()
    await hung.queue("one")
    await hung.queue("two")
    await working.ask("model:slow=0.6", "delta")
    gateway.should_exit = True
    assert await idle.hear("notice") == "The gateway is shutting down."
    assert "no new requests" in await idle.ask("too late", "notice")
    await working.hear("completed")

    await clock.advance(2)
    assert [await chat.close_code() for chat in (idle, working, hung)] == [1012] * 3
    assert hung.words() == ["The gateway is shutting down."]
    assert [hung.marks(number)[-1] for number in range(3)] == ["stopped", "dropped", "dropped"]


@contextlib.asynccontextmanager
async def program(*flags, stop_with, **variables):
    """Gives the address of `python -m examples.gateway`, and a call that signals it to stop."""
    command = [sys.executable, "-W", "error", "-m", "examples.gateway", "--port=0", "--drain=0"]
    env = os.environ | {"STALLWATCH_IDLE_TIMEOUT": "1h"} | variables
    process = await asyncio.create_subprocess_exec(
        *command, *flags, cwd=ROOT, env=env, stdout=PIPE, stderr=PIPE
    )

    async def stop():
        process.send_signal(stop_with)
        _, errors = await asyncio.wait_for(process.communicate(), PATIENCE)
        # Standard error has the log, which warns that the variable hides the file's limit.
        return process.returncode, re.sub(
            r".* stallwatch\.config\.hidden_value.*\n", "", errors.decode()
        )

    try:
        greeting = (await process.stdout.readuntil(b"Ctrl-C ends.")).decode()
        yield re.search(r"http://127\.0\.0\.1:\d+", greeting)[0], stop
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
async def test_it_starts_with_the_scripted_model_and_ends_cleanly_on_ctrl_c(open_chat):
    async with program(stop_with=signal.SIGINT) as (url, stop):
        chat = await open_chat(url, origin=url.replace("127.0.0.1", "localhost"))
        await chat.hang()
        assert "iteration 1/10" in await chat.ask("/status", "notice")  # Its request was heard.
        assert await stop() == (0, "")
    assert "shutting down" in await chat.hear("notice")


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
async def test_it_takes_another_model_and_origin_and_ends_cleanly_on_sigterm(open_chat, model):
    flags = ("--base-url", model.base_url, "--origin", "https://chat.test/")
    variables = {"GATEWAY_MODEL": "large", "GATEWAY_API_KEY": "ours", "OPENAI_API_KEY": "other"}
    async with program(*flags, stop_with=signal.SIGTERM, **variables) as (url, stop):
        chat = await open_chat(url, origin="https://chat.test")
        await chat.ask("hello")
        assert await stop() == (0, "")
    assert (model.requests[0].body["model"], model.keys) == ("large", ["Bearer ours"])
    assert await chat.close_code() == 1012
    assert chat.heard("notice")[-1] == "The gateway is shutting down."


@pytest.mark.parametrize(
    ("flags", "explanation"),
    [
        ([], "Try another --port"),
        (["--config=missing.yaml"], "missing.yaml"),
        (["--model=large"], "go together"),
        (["--model=large", "--base-url=127.0.0.1/v1"], "must start with http"),
        (["--drain=nan"], "--drain must be"),
    ],
)
def test_a_mistake_at_start_up_is_explained(flags, explanation, monkeypatch, capsys):
    from examples.gateway.__main__ import main

    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(sys, "argv", ["gateway", f"--port={taken.getsockname()[1]}", *flags])
        with pytest.raises(SystemExit) as ended:
            main()
    assert explanation in f"{ended.value} {capsys.readouterr().err}"


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright, expect

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update"]
        browser = await playwright.chromium.launch(executable_path=path, args=flags)
        yield await browser.new_page()
        await browser.close()


async def type_in(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def test_the_page_shows_each_ending_as_text_and_works_only_at_its_own_origin(
    page, gateway, clock, model
):
    """One visit for many facts, since starting a browser costs more than all the rest."""
    from playwright.async_api import expect

    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    await page.goto(model.url)  # Another origin: the same host on another port.
    opens = """url => new Promise(done => Object.assign(new WebSocket(url),
        {onopen: () => done(true), onerror: () => done(false)}))"""
    socket_url = gateway.url.replace("http", "ws") + "/chat"
    assert await page.evaluate(opens, socket_url) is False
    response = await page.goto(gateway.url)
    assert await page.evaluate(opens, socket_url) is True
    assert response.headers["content-security-policy"] == "frame-ancestors 'none'"

    markup = "<img src=x><b>bold</b>"
    await page.get_by_label("Message").fill(f'model:tool=sleep {{"seconds": "{markup}"}}')
    await page.keyboard.press("Enter")
    await expect(page.locator(".answer:not(.streaming)")).to_have_text(REPLY)
    await expect(page.locator(".you, .tool")).to_contain_text([markup, markup])
    assert await page.locator("#log > * > *").count() == 0

    await page.get_by_text("model:hang").click()
    await expect(page.locator(".streaming")).to_have_text("Hello from the")
    await page.get_by_text("/status").click()
    await expect(page.locator(".notice")).to_contain_text("running for")
    await clock.advance(3)
    await expect(page.get_by_role("status")).to_contain_text("no activity for 3 s")
    await expect(page.locator(".streaming")).to_have_count(1)
    await clock.advance(3)
    await expect(page.locator(".timed_out")).to_contain_text("waiting for the model")
    await expect(page.locator(".streaming")).to_have_count(0)
    await expect(page.locator(".unfinished")).to_have_text("Hello from the")

    model.replies.append([({"role": "assistant", "content": markup}, "length")])
    await type_in(page, "more")
    await expect(page.locator(".flawed")).to_contain_text("cut off")
    await expect(page.locator(".unfinished").last).to_have_text(markup)

    await type_in(page, STUCK_TOOL)
    await type_in(page, markup)
    await page.get_by_role("button", name="/status").click()
    await expect(page.locator(".notice").last).to_contain_text(f"Waiting: “{markup}”")
    assert await page.locator("#log > * > *, #status > *").count() == 0
    await expect(page.locator(".queued")).to_have_text(markup)
    await page.get_by_role("button", name="/stop").click()
    await expect(page.locator(".dropped")).to_have_text(markup)
    await expect(page.locator(".stopped")).to_have_text(STUCK_TOOL)
    await expect(page.locator(".notice").last).to_contain_text("Stopped")

    gateway.should_exit = True
    await expect(page.locator(".closed")).to_be_visible()
    await expect(page.locator(".notice").last).to_have_text("The gateway is shutting down.")
    await expect(page.get_by_label("Message")).to_be_disabled()
    assert errors == []


async def test_one_status_line_shows_from_sending_updates_in_place_and_clears(page, gateway, clock):
    from playwright.async_api import expect

    await page.goto(gateway.url)
    status = page.get_by_role("status")
    await page.get_by_label("Message").fill("model:hang")
    # This reads the line before any frame from the gateway can be handled.
    send = """line => (document.querySelector("form").requestSubmit(), line.textContent)"""
    assert await status.evaluate(send) == "Sending…"
    await expect(page.locator(".streaming")).to_have_text("Hello from the")
    await expect(status).to_have_text("Working…")
    await clock.advance(3)
    await type_in(page, "next")
    await expect(status).to_have_text(re.compile("no activity for 3 s.*will be answered next"))
    await clock.advance(3)
    await expect(page.locator("#log > *").last).to_have_text(REPLY)
    await expect(status).to_be_empty()
    await expect(page.locator(".notice")).to_have_count(0)

    await type_in(page, "/status")
    await expect(page.locator(".notice")).to_have_text("Nothing is running.")
    await expect(status).to_be_empty()
    await expect(page.locator(".queued")).to_have_count(0)

    field = page.get_by_label("Message")
    one_line = (await field.bounding_box())["height"]
    for key in ("a", "Shift+Enter", "b"):
        await field.press(key)
    assert (await field.bounding_box())["height"] > one_line
    await field.press("Enter")
    assert await page.locator(".you").last.text_content() == "a\nb"
    assert (await field.bounding_box())["height"] == one_line


ANSWERS_END_IS_IN_SIGHT = """() => {
    const box = (selector) => document.querySelector(selector).getBoundingClientRect();
    const end = box(".streaming").bottom;
    return box("#log").top < end && end <= box("#log").bottom;
}"""


async def test_on_a_phone_the_commands_and_the_end_of_the_log_stay_in_sight(page, gateway):
    from playwright.async_api import expect

    await page.goto(gateway.url)
    await type_in(page, "many words " * 300)
    last = page.locator("#log > *").last
    await expect(last).to_have_text(REPLY)
    for height in (844, 400):  # The second is with the keyboard open.
        await page.set_viewport_size({"width": 390, "height": height})
        await expect(last).to_be_in_viewport(ratio=0.9)
        for name in ("/status", "/wait", "/stop", "/reset", "Send"):
            await expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)

    await type_in(page, "model:slow=600")
    await expect(page.locator(".streaming")).to_be_in_viewport()
    # A reader who scrolls up is left there while the answer grows.
    log = page.get_by_role("log")
    await log.evaluate("log => { log.scrollTop = 0; log.dispatchEvent(new Event('scroll')) }")
    await expect(last).not_to_have_text(await last.text_content())
    assert await log.evaluate("log => log.scrollTop") == 0
    # One who comes back near its end, which keeps moving, is taken along again.
    await log.evaluate("log => { log.scrollTop = log.scrollHeight - log.clientHeight - 40 }")
    await page.wait_for_function(ANSWERS_END_IS_IN_SIGHT)
    await type_in(page, "a long question " * 100)
    await expect(page.locator(".queued")).to_have_count(1)
    await page.wait_for_function(ANSWERS_END_IS_IN_SIGHT)
