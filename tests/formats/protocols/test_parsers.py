"""What each protocol makes of its agent's lines."""

import json

import pytest

from stallwatch._formats.protocols import PROTOCOLS, base
from stallwatch._formats.protocols.events import (
    Alive,
    Broken,
    Closed,
    Finishing,
    Opened,
    Progress,
    Ready,
    Send,
    Session,
    Settled,
    Text,
)

PI_READY = {"type": "response", "id": "s", "success": True, "data": {"sessionId": "one"}}
CLAUDE_READY = {"type": "control_response", "response": {"request_id": "stallwatch-initialize"}}
CODEX_READY = [{"id": 1, "result": {}}, {"id": 2, "result": {"thread": {"id": "one"}}}]
PI_SETTLED = {"type": "agent_settled", "aborted": False}
PI_HANDLED = {"type": "response", "id": "p", "data": {"disposition": "handled"}}


def feed(parser, *messages):
    return parser.feed(b"".join(json.dumps(message).encode() + b"\n" for message in messages))


def sent(events):
    return [json.loads(event.data) for event in events if isinstance(event, Send)]


def started(protocol, resume=None):
    parser = PROTOCOLS[protocol]("hello", resume, "/project")
    parser.begin()
    return parser


def prompted(protocol):
    parser = started(protocol)
    if protocol == "pi":
        feed(parser, PI_READY)
    elif protocol == "acp":
        feed(parser, {"id": 1, "result": {}}, {"id": 2, "result": {"sessionId": "one"}})
    elif protocol == "claude":
        feed(parser, CLAUDE_READY)
    elif protocol == "codex":
        feed(parser, *CODEX_READY)
    else:
        feed(parser, part("step_start"))
    return parser


def delta(text):
    return {
        "type": "message_update",
        "assistantMessageEvent": {"type": "text_delta", "delta": text},
    }


def answered(reason, **fields):
    return {"type": "message_end", "message": {"role": "assistant", "stopReason": reason, **fields}}


def update(kind, /, session="one", **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    return {"method": "session/update", "params": params}


def permission(*kinds):
    options = [{"kind": kind, "optionId": f"id-{kind}"} for kind in kinds]
    return {"id": 3, "method": "session/request_permission", "params": {"options": options}}


def part(kind, **fields):
    return {"type": kind, "sessionID": "one", "part": fields}


def test_only_a_line_feed_ends_a_line():
    line = json.dumps(delta("a\u2028b\x85c"), ensure_ascii=False).replace(", ", ",\r") + "\r\n"
    assert prompted("pi").feed(line.encode()) == [Text("a\u2028b\x85c")]


def test_a_last_line_needs_no_line_feed():
    parser = prompted("pi")
    assert parser.feed(json.dumps(PI_SETTLED).encode()) == []
    assert parser.end(0) == [Settled()]


def test_half_a_surrogate_pair_becomes_text_that_can_be_encoded():
    assert feed(prompted("pi"), delta("a\ud83db")) == [Text("a?b")]


def test_a_line_past_the_limit_is_reported_once_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(base, "MAX_LINE", 200)
    parser = prompted("pi")
    events = parser.feed(b"x" * 300) + parser.feed(b"x" * 300 + b"\n") + feed(parser, PI_SETTLED)
    assert [type(event) for event in events] == [Broken, Settled]


def test_tools_that_never_end_cannot_open_spans_without_limit():
    starts = [{"type": "tool_execution_start", "toolCallId": str(n)} for n in range(3000)]
    events = feed(prompted("pi"), *starts)
    assert sum(isinstance(event, Opened) for event in events) == base.MAX_SPANS


def test_pi_is_prompted_only_once_it_has_answered():
    parser = PROTOCOLS["pi"]("hello", None, "/project")
    assert sent(parser.begin()) == [{"id": "s", "type": "get_state"}]
    events = feed(parser, PI_READY)
    assert events[:2] == [Session("one"), Ready()]
    assert sent(events) == [{"id": "p", "type": "prompt", "message": "hello"}]


def test_a_pi_retry_is_neither_progress_nor_the_end():
    parser = prompted("pi")
    events = feed(
        parser,
        {"type": "turn_start"},
        answered("error", errorMessage="500"),
        {"type": "agent_end", "willRetry": True},
        {"type": "auto_retry_start"},
    )
    assert events == [Opened(None), Closed(None, True), Alive("retrying a failed model call")]
    assert feed(parser, answered("stop"), PI_SETTLED)[-1] == Settled()


def test_pi_fails_if_its_last_answer_did():
    events = feed(prompted("pi"), answered("error", errorMessage="no credit"), PI_SETTLED)
    assert events == [Settled("no credit")]


@pytest.mark.parametrize(
    ("response", "settled"),
    [
        ({"success": True, "data": {"disposition": "handled"}}, Finishing()),
        ({"success": False, "error": "no model"}, Settled("no model")),
    ],
)
def test_a_pi_prompt_that_starts_no_run_settles(response, settled):
    assert feed(prompted("pi"), {"type": "response", "id": "p", **response}) == [settled]


def test_pi_text_is_given_once_whether_or_not_it_was_streamed():
    whole = answered("stop", content=[{"type": "text", "text": "Hi"}])
    events = feed(prompted("pi"), delta("Hi"), whole, whole)
    assert [event.text for event in events if isinstance(event, Text)] == ["Hi", "\n\nHi"]


def test_a_pi_dialog_is_declined_even_before_the_handshake_and_a_notice_is_not_answered():
    request = {"type": "extension_ui_request", "id": "q"}
    events = feed(started("pi"), request | {"method": "notify"}, request | {"method": "select"})
    assert sent(events) == [{"type": "extension_ui_response", "id": "q", "cancelled": True}]


def test_pi_is_told_to_drop_its_queue_before_it_aborts():
    assert sent(prompted("pi").abort()) == [{"type": "clear_queue"}, {"type": "abort"}]


@pytest.mark.parametrize(
    ("protocol", "replies"),
    [
        ("pi", [PI_READY]),
        ("acp", [{"id": 1, "result": {}}, {"id": 2, "result": {}}]),
        ("claude", [CLAUDE_READY]),
        ("codex", CODEX_READY),
    ],
)
def test_an_agent_stopped_in_its_handshake_is_never_prompted(protocol, replies):
    parser = started(protocol, resume="one")
    assert parser.abort() == []
    assert sent(feed(parser, *replies)) == []


@pytest.mark.parametrize(
    ("capabilities", "method"),
    [
        ({"loadSession": True}, "session/load"),
        ({"loadSession": True, "sessionCapabilities": {"resume": {}}}, "session/resume"),
    ],
)
def test_acp_resumes_by_a_method_that_the_agent_offers(capabilities, method):
    parser = started("acp", resume="old")
    [request] = sent(feed(parser, {"id": 1, "result": {"agentCapabilities": capabilities}}))
    assert request["method"] == method
    assert request["params"] == {"cwd": "/project", "mcpServers": [], "sessionId": "old"}
    assert feed(parser, {"id": 2, "result": None})[:2] == [Session("old"), Ready()]


@pytest.mark.parametrize(
    ("agent", "why"), [({}, "cannot resume"), ({"protocolVersion": 2}, "version 1")]
)
def test_acp_fails_clearly_with_an_agent_that_cannot_do_what_is_asked(agent, why):
    [settled] = feed(started("acp", resume="old"), {"id": 1, "result": agent})
    assert why in settled.error


@pytest.mark.parametrize(
    ("reason", "completed"),
    [("end_turn", True), ("max_tokens", True), ("refusal", True), ("cancelled", False)],
)
def test_an_acp_turn_completes_unless_it_was_cancelled(reason, completed):
    [settled] = feed(prompted("acp"), {"id": 3, "result": {"stopReason": reason}})
    assert (settled.error is None) == completed


def test_acp_never_picks_a_permission_that_allows_or_is_remembered():
    [reply] = sent(feed(prompted("acp"), permission("allow_once", "reject_always")))
    assert reply["result"] == {"outcome": {"outcome": "cancelled"}}


def test_a_permission_request_after_the_abort_is_cancelled():
    parser = prompted("acp")
    parser.abort()
    [reply] = sent(feed(parser, permission("reject_once")))
    assert reply["result"] == {"outcome": {"outcome": "cancelled"}}


def test_an_acp_request_for_something_not_offered_gets_an_error():
    [reply] = sent(feed(prompted("acp"), {"id": 0, "method": "fs/read_text_file"}))
    assert (reply["id"], reply["error"]["code"]) == (0, -32601)


def test_an_acp_title_that_holds_arguments_does_not_name_the_tool():
    call = update("tool_call", toolCallId="c", title="cat ~/.ssh/key", kind="execute")
    assert feed(prompted("acp"), call) == [Opened("c", "execute")]


def test_another_acp_session_is_progress_but_not_the_answer():
    chunk = update("agent_message_chunk", "other", content={"text": "aside"})
    assert [type(event) for event in feed(prompted("acp"), chunk)] == [Progress]


def test_opencode_goes_on_after_compacting_its_conversation():
    parser = prompted("opencode")
    assert feed(parser, part("step_finish", reason="stop"))[-1] == Finishing()
    assert feed(parser, part("text", text="Continue", synthetic=True)) == [Progress("continuing")]
    assert parser.end(0) == []


def test_an_opencode_step_that_called_a_tool_is_not_the_last():
    events = feed(prompted("opencode"), part("tool_use"), part("step_finish", reason="stop"))
    assert Finishing() not in events


def test_an_opencode_tool_counts_only_for_the_step_that_called_it():
    parser = prompted("opencode")
    feed(parser, part("tool_use"), part("step_finish", reason="tool-calls"))
    assert feed(parser, part("step_finish", reason="stop"))[-1] == Finishing()


@pytest.mark.parametrize(
    ("reason", "exit_code", "events"),
    [
        ("stop", 0, [Settled()]),
        ("length", 0, [Settled()]),
        ("length", 1, []),
        ("tool-calls", 0, []),
    ],
)
def test_opencode_completes_only_after_a_final_step(reason, exit_code, events):
    parser = prompted("opencode")
    feed(parser, part("step_finish", reason=reason))
    assert parser.end(exit_code) == events


def test_an_error_that_opencode_recovers_from_is_no_failure():
    parser = prompted("opencode")
    feed(parser, {"type": "error"}, part("step_start"), part("step_finish", reason="stop"))
    assert parser.end(0) == [Settled()]


def test_an_acp_tool_goes_by_its_name_if_it_has_one():
    call = update("tool_call", toolCallId="c", name="read_file", title="Reading", kind="read")
    assert feed(prompted("acp"), call) == [Opened("c", "read_file")]


def test_a_handled_pi_prompt_that_starts_a_turn_lasts_until_pi_settles():
    parser = prompted("pi")
    assert feed(parser, PI_HANDLED, {"type": "agent_start"}) == [Finishing(), Alive("continuing")]
    assert feed(parser, PI_SETTLED) == [Settled()]


def test_a_pi_command_is_not_over_when_one_of_its_turns_is():
    parser = PROTOCOLS["pi"]("/review", None, "/project")
    feed(parser, PI_READY)
    assert feed(parser, {"type": "agent_start"}, PI_SETTLED) == []
    assert feed(parser, PI_HANDLED) == [Finishing()]


def test_acp_asks_to_hear_of_compaction_and_subagents():
    [request] = sent(PROTOCOLS["acp"]("hello", None, "/project").begin())
    offered = request["params"]["clientCapabilities"]
    assert offered["session"] == {"compaction": {}}
    assert offered["subagents"] == {}


@pytest.mark.parametrize(("status", "failed"), [("completed", False), ("cancelled", True)])
def test_an_acp_compaction_is_hidden_work(status, failed):
    lines = [update("compaction_update", status=each) for each in ("in_progress", status)]
    assert feed(prompted("acp"), *lines) == [
        Opened("compaction", "compaction", hidden=True),
        Closed("compaction", failed),
    ]


def test_an_acp_subagent_is_hidden_work_until_it_is_idle():
    states = ("running", "running", "unknown", "idle", "idle")
    lines = [update("subagent_update", sessionId="two", state={"state": each}) for each in states]
    assert feed(prompted("acp"), *lines) == [Opened("two", "Agent", hidden=True), Closed("two")]
