"""With a translation, no English reaches the chat."""

import ast
import asyncio
import itertools
import re

import pytest
import yaml

from stallwatch import (
    Activity,
    BlockingSupervisor,
    Limits,
    SessionBusy,
    Settings,
    Supervisor,
    current,
)
from stallwatch._core import messages
from stallwatch._core.activity import Clues
from stallwatch._core.catalogue import Catalogue
from stallwatch._core.deadlines import Verdict
from stallwatch._core.descriptions import own_activity, own_subject
from stallwatch._core.english import ENGLISH
from stallwatch._core.lifecycle import TRANSITIONS, Liveness, Reason, State
from stallwatch._core.limits import Origin, Plan
from stallwatch._formats.protocols.base import COMPACTION
from tests.support import ROOT, answer, hang, hang_in_tool, logged

FILE = ROOT / "examples/messages.de.yaml"
GERMAN = yaml.safe_load(FILE.read_text(encoding="utf-8"))


def words_of(text):
    """Without placeholders, and without the names of settings, which have an underscore."""
    return set(re.findall(r"[^\W\d]+", re.sub(r"\{\w+\}|\w*_\w*", " ", text).lower()))


GERMAN_WORDS = words_of(" ".join(GERMAN.values()))


def not_german(texts):
    return words_of(" ".join(texts)) - GERMAN_WORDS


def test_the_keys_and_their_placeholders_are_kept():
    pinned = yaml.safe_load((ROOT / "tests/run/message_keys.yaml").read_text())
    assert {key: sorted(re.findall(r"\{(\w+)\}", text)) for key, text in ENGLISH.items()} == pinned


def test_the_example_is_complete_and_shares_only_words_that_are_german_too():
    assert GERMAN.keys() == ENGLISH.keys()
    shared = GERMAN_WORDS & words_of(" ".join(ENGLISH.values()))
    assert shared == {"agent", "an", "http", "in", "min", "reset", "so", "was"}


def test_every_ending_and_final_summary_is_translated():
    origins = {field: Origin("file", field, "a_.b_") for field in Limits.model_fields}
    plan = Plan(Limits(), origins, {}, handshake=False, templates=tuple(GERMAN.items()))
    endings = {(state, reason) for row in TRANSITIONS.values() for reason, state in row.items()}
    activities = [Activity(0.5, 9, "ready", None, 1, 9), Activity(current_tool="x_"), Activity()]
    clues = [Clues(), Clues(("x_", "y_")), Clues(rate_limit=429)]
    texts = []
    for (state, reason), activity, liveness in itertools.product(endings, activities, Liveness):
        if not isinstance(reason, Reason):
            continue
        verdicts = [None]
        if state is State.TIMED_OUT:
            subjects = {"queue": ["session", "slot"], "wait": ["", "x_", messages.READER]}
            fields = [None, "idle_timeout", "progress_timeout", "quiet_tools"]
            choices = itertools.product([90, 5400], fields, subjects.get(reason, [""]), clues)
            verdicts = [Verdict(0, reason, *choice) for choice in choices]
        texts += [messages.ending(state, reason, v, activity, liveness, plan) for v in verdicts]
        texts.append(messages.summary(plan.words, state, reason, 1, activity, liveness))
    assert not_german(texts) == set()


async def test_the_notices_and_summaries_of_real_runs_are_translated(make, clock, events):
    async def after(span, failed=False):
        (span := span(current())).__enter__()
        span.__exit__(OSError if failed else None, None, None)
        await hang()

    async def inside(span):
        with span(current()):
            await hang()

    async def parent(session):
        await supervisor.run(hang, session=session, parent=current())

    supervisor = make(message_file=FILE, idle_timeout=60, notify_interval=20)
    spans = [
        lambda tracker: tracker.api_call(),
        lambda tracker: tracker.api_call("gpt"),
        lambda tracker: tracker.tool("x_"),
        lambda tracker: tracker.waiting("x_", 50),
        lambda tracker: tracker.waiting(""),
    ]
    runs = [supervisor.start(after, span, failed) for span in spans for failed in (False, True)]
    runs += [supervisor.start(inside, span) for span in spans]
    runs += [supervisor.start(hang, session="a"), supervisor.start(answer, session="a")]
    runs += [supervisor.start(parent, session) for session in ("a", None)]
    for limits in Limits(total_timeout=45), Limits(startup_timeout=45):
        runs.append(supervisor.start(hang, limits=limits))
    with pytest.raises(SessionBusy) as busy:
        async with supervisor.lock("a", if_busy="reject"):
            pass
    crowded = make(message_file=FILE, max_concurrent=1)
    runs += [crowded.start(hang), crowded.start(hang)]
    texts = [str(busy.value)]
    for step in (0.5, 61, "3h"):
        await clock.advance(step)
        texts += [run.summary for run in runs]
    said = [event for event in events if event.message]
    assert {event.kind for event in said} == {"queued", "still_working", "idle_warning", "finished"}
    assert not_german(texts + [event.message for event in said]) == {"hang"}  # The agent's own.


@pytest.mark.parametrize("name", [COMPACTION, "Agent", "tool"])
async def test_a_name_that_stallwatch_makes_up_is_translated(make, clock, events, name):
    run = make(message_file=FILE, idle_timeout=60, notify_interval=20).start(hang_in_tool, name)
    await clock.advance(60)
    outcome = await run.wait()
    said = [event.message for event in events if event.message] + [outcome.model_note]
    assert all(f"„{name}“" not in text and "„" in text for text in said)
    assert outcome.activity.current_tool == name


def reported_in_source():
    """The text that src/ passes to a tracker, directly or by a constant of the same package."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assigned = {}
    for node in nodes:
        if isinstance(node, ast.Assign):
            assigned.setdefault(ast.unparse(node.targets[0]), []).append(node.value)

    def texts(node):
        match node:
            case ast.Constant(str(text)) if text:
                yield text
            case ast.JoinedStr(parts):
                yield "".join(p.value if type(p) is ast.Constant else "x" for p in parts)
            case ast.IfExp(_, this, that):
                yield from (*texts(this), *texts(that))
            case ast.Name(name) if name.isupper():
                yield from (text for value in assigned.get(name, ()) for text in texts(value))
            case ast.Attribute():
                yield from (
                    t for value in assigned.get(ast.unparse(node), ()) for t in texts(value)
                )

    reports = {"touch", "keepalive", "waiting", "report", "Progress", "Alive"}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in reports:
            yield from (text for argument in node.args[:1] for text in texts(argument))


def test_every_description_that_stallwatch_reports_has_a_key():
    reported = set(reported_in_source())
    assert {"receiving a reply", "writing output", "the node x failed"} <= reported
    trail = ["tool x: done in 1 s"]
    assert {
        text for text in reported if not (own_activity(text, trail) or own_subject(text))
    } == set()


@pytest.mark.parametrize("text", ["running tests", "tool chain is warming up", "waiting for CI"])
def test_an_agents_own_description_is_not_translated(text):
    assert Catalogue(GERMAN.items()).activity(Activity(last_activity_desc=text)) == f"„{text}“"


@pytest.fixture
def outcome_of(clock):
    async def outcome_of(supervisor, *agent, **options):
        run = supervisor.start(*agent, **options)
        await clock.advance("1h")
        return await run.wait()

    return outcome_of


async def test_the_activity_and_the_log_stay_english(supervisor, outcome_of, logs):
    async def agent():
        with current().tool("build"):
            pass
        await hang()

    outcome = await outcome_of(supervisor, agent, messages=FILE, limits=Limits(idle_timeout=0.5))
    assert outcome.message.splitlines()[1].startswith(
        "Zuletzt hat er „Werkzeug build fertig“ gemeldet (letztes Lebenszeichen vor 0,5 Sek.)."
    )
    assert type(outcome.activity.last_activity_desc) is str
    assert logged(logs, "timed_out")[0]["last_activity_desc"] == "tool build finished"


async def test_an_agents_text_is_inert_and_never_a_template(supervisor, outcome_of):
    own = {"was_stuck": "{{{tool}}}", "quoted": "{text}"}
    outcome = await outcome_of(supervisor, hang_in_tool, "{details} {0.x} { @all", messages=own)
    assert outcome.message.splitlines()[1] == "{{details} {0.x} { (at)all}"


@pytest.mark.parametrize(
    ("hint", "end"), [("Try {again}", "\nTry {again}"), ("off", "unbegrenzt).")]
)
async def test_the_setting_retry_hint_wins_over_a_translation(make, outcome_of, hint, end):
    assert (await outcome_of(make(retry_hint=hint), hang, messages=FILE)).message.endswith(end)


async def test_run_and_run_blocking_take_messages():
    def fail():
        raise ValueError

    async with Supervisor(Settings(retry_hint="off")) as supervisor:
        assert (await supervisor.run(fail, messages=FILE)).message == GERMAN["ended_error"]
        outcome = await asyncio.to_thread(supervisor.run_blocking, fail, messages=FILE)
        assert outcome.message == GERMAN["ended_error"]


async def test_a_stream_is_translated(make, clock):
    async def agent():
        yield "Hallo"
        await hang()

    async with make().stream(agent, messages=FILE) as stream:
        async for _ in stream:
            await clock.advance("1h")
    assert GERMAN["activity_output"] in stream.outcome.message


def test_a_blocking_supervisor_takes_messages():
    with BlockingSupervisor(messages=FILE) as supervisor:
        assert supervisor.run(int, "x").message.startswith(GERMAN["ended_error"])
