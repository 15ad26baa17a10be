"""No key reaches the log, the chat or a record, and the gateway still gets the whole error."""

import json
import subprocess

import pytest

from stallwatch import Command, Isolated, Limits, current
from tests.support import hang, logged, started, until
from tests.workers.process.support import Output, python

KEY = "made-up-" + "value"
URL = f"https://me:{KEY}@host/v1?key={KEY}#{KEY}"
ARGV = ["sh", "-c", "exit 3", f"--key={KEY}"]


@pytest.fixture
def gateway(make, tmp_path):
    return make(store=str(tmp_path / "store.db"), terminate_grace=0)


def failure(argv=ARGV, **options):
    try:
        subprocess.run(argv, check=True, **options)
    except subprocess.SubprocessError as error:
        return error


def caused_by(cause, text="the tool failed"):
    error = RuntimeError(text)
    error.__cause__ = cause
    return error


def noted(error, note):
    error.add_note(note)
    return error


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: ValueError(f"429 for url '{URL}'"),
        lambda: noted(ValueError("refused"), URL),
        lambda: ValueError("x" * 970 + f"https://{KEY}@host"),
        failure,
        lambda: failure(f"true\nexec sleep 30 # {KEY}", shell=True, timeout=0.01),
        lambda: ExceptionGroup("tools", [caused_by(failure(f"true\nfalse {KEY}", shell=True))]),
        lambda: noted(failure(), f"while running {' '.join(ARGV)}"),
        lambda: caused_by(failure(), f"{KEY} was refused"),
        lambda: RuntimeError(f"the tool said {failure()}"),
        lambda: RuntimeError(f"the tool said {failure()!r}"),
    ],
    ids=[
        "url",
        "note",
        "long",
        "argv",
        "shell",
        "group",
        "argv-in-a-note",
        "argument-in-another",
        "text",
        "repr",
    ],
)
async def test_an_agents_error_is_logged_without_its_key(supervisor, logs, make_error):
    async def agent():
        raise error

    error = make_error()
    before = str(error), dict(vars(error))
    assert (await supervisor.run(agent)).error is error
    assert KEY[:8] not in logged(logs, "failed")[0]["exception"]
    assert (str(error), vars(error)) == before


async def test_the_log_still_says_which_program_failed_and_how(supervisor, logs):
    await supervisor.run(lambda: subprocess.run(ARGV, check=True))
    last_line = logged(logs, "failed")[0]["exception"].splitlines()[-1]
    assert last_line.endswith("Error: Command 'sh ***' returned non-zero exit status 3.")


async def test_an_isolated_functions_traceback_is_logged_without_its_key(make, logs):
    def agent(argv):
        try:
            subprocess.run(argv, check=True)
        except subprocess.CalledProcessError as error:
            raise RuntimeError("the tool failed") from error

    await make(real_time=True).run(Isolated(agent), [*ARGV, "x" * 2000])
    exception = logged(logs, "failed")[0]["exception"]
    assert "Command 'sh ***" in exception
    assert KEY not in exception


async def test_a_secret_of_the_gateways_own_is_not_logged(supervisor, logs, monkeypatch):
    async def agent():
        raise ValueError(f"Illegal header value b'Bearer {KEY}'")

    monkeypatch.setenv("MODEL_API_KEY", KEY)
    await supervisor.run(agent)
    assert logged(logs, "failed")[0]["exception"].endswith("b'Bearer ***'")


@pytest.mark.parametrize("report", ["touch", "tool", "waiting"])
async def test_what_an_agent_reports_is_shown_without_its_key(gateway, clock, logs, events, report):
    async def agent():
        if report == "touch":
            current().touch(URL)
            await hang()
        with getattr(current(), report)(URL):
            await hang()

    run = gateway.start(agent, session="a")
    await clock.advance(1)
    summary = run.summary
    await clock.advance("1 day")
    message, record = (await run.wait()).message, await gateway.record("a")
    assert "host/v1" in message
    assert KEY not in repr([summary, [event.message for event in events], logs, record])


async def test_the_gateway_gets_an_agents_report_as_it_was(supervisor):
    run, agent = await started(supervisor)
    agent.tracker.touch(URL)
    assert run.activity.last_activity_desc == URL


@pytest.mark.parametrize("inherited", [False, True])
async def test_a_commands_stack_has_no_secret_of_its_environment(
    gateway, clock, logs, monkeypatch, inherited
):
    if inherited:
        monkeypatch.setenv("API_KEY", KEY)
    env, output = None if inherited else {"API_KEY": KEY}, Output()
    script = 'true "Bearer $API_KEY"; echo; exec sleep 30'
    run = gateway.start(Command(["/bin/sh", "-xc", script], env=env, on_output=output))
    await output.line()
    await clock.advance("30m")
    outcome = await run.wait()
    assert "Bearer ***" in outcome.stack
    assert KEY not in repr(logs)
    assert KEY in outcome.partial.stderr_tail


@pytest.mark.parametrize(
    "written",
    ["key", "'x' * 188 + key + 'x' * 50", "key + ' ' * (65536 - 10) + '.'"],
    ids=["whole", "cut at its end", "cut at its start"],
)
async def test_a_commands_last_words_are_logged_without_its_secret(gateway, logs, written):
    code = f"key = os.environ['API_KEY']; sys.stderr.write({written}); sys.exit(3)"
    error = (await gateway.run(python(code, env={"API_KEY": KEY}))).error
    exception = logged(logs, "failed")[0]["exception"]
    assert "exited with status 3" in exception
    assert [part for part in (KEY[:7], KEY[-7:]) if part in exception] == []
    assert KEY[:7] in str(error) or KEY[-7:] in str(error)


@pytest.mark.parametrize("arguments", [["--token", KEY], [f"--api-key={KEY}"]])
async def test_a_key_that_a_command_quotes_from_its_arguments_is_not_logged(
    gateway, logs, arguments
):
    await gateway.run(python("sys.exit(f'unknown option: {sys.argv[1:]}')", *arguments))
    assert "unknown option" in logged(logs, "failed")[0]["exception"]
    assert KEY not in repr(logs)


async def test_a_commands_error_keeps_its_secret_out_of_a_parents_line_too(gateway, logs):
    async def parent():
        command = python(f"sys.exit(os.environ['API_KEY'] + ' {URL}')", env={"API_KEY": KEY})
        return (await gateway.run(command, parent=current())).value

    outcome = await gateway.run(parent)
    assert str(outcome.error.__cause__).endswith(f": {KEY} {URL}")
    assert len(logged(logs, "failed")) == 2
    assert KEY not in repr(logs)


def pi_that_says(message, **env):
    """An agent that sends one message, with its password in place of `%s`, and then hangs."""
    code = f"""
        import json
        for _ in range(2):
            reply = {{"type": "response", "id": json.loads(input())["id"], "success": True}}
            print(json.dumps(reply))
        print({json.dumps(message)!r}.replace("%s", os.environ["PASSWORD"]))
        input()
    """
    return python(code, protocol="pi", env={"PASSWORD": KEY} | env)


def tool(name):
    return {"type": "tool_execution_start", "toolCallId": "c", "toolName": name}


async def test_a_commands_activity_has_no_secret_of_its_environment(gateway, clock, logs):
    run = gateway.start(pi_that_says(tool("login %s")), session="a")
    await until(lambda: run.activity.current_tool)
    await clock.advance("30m")
    message, record = (await run.wait()).message, await gateway.record("a")
    assert "login" in record.last_activity_desc
    assert KEY not in repr([message, logs, record])


async def test_a_password_that_is_a_word_does_not_cost_a_tool_its_limit(gateway, clock):
    command = pi_that_says(tool("query_postgres"), PASSWORD="postgres")
    run = gateway.start(command, limits=Limits(quiet_tools={"query_postgres": "2h"}))
    await until(lambda: run.activity.current_tool)
    await clock.advance("1h")
    assert run.state == "running"


async def test_a_failure_that_a_command_reports_is_logged_without_its_secret(gateway, logs):
    code = """
        import json
        request, error = json.loads(input()), "bad key " + os.environ["API_KEY"]
        print(json.dumps({"id": request["id"], "error": {"message": error}}))
        input()
    """
    outcome = await gateway.run(python(code, protocol="acp", env={"API_KEY": KEY}))
    assert KEY in str(outcome.error)
    assert "bad key ***" in logged(logs, "failed")[0]["exception"]
