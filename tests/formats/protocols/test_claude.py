"""What the `claude` protocol makes of Claude Code's lines."""

import pytest

from stallwatch._formats.protocols.events import Finishing, Opened, Progress, Settled, Text
from tests.formats.protocols.test_parsers import feed, prompted, sent


def system(subtype, **fields):
    return {"type": "system", "subtype": subtype, **fields}


def streamed(kind, **fields):
    return {"type": "stream_event", "event": {"type": kind, **fields}}


def assistant(block, **fields):
    return {"type": "assistant", "message": {"id": "m", "content": [block]}, **fields}


HELLO = {"type": "text", "text": "Hello"}
RESULT = {"type": "result", "subtype": "success", "is_error": False}
IDLE = system("session_state_changed", state="idle")
SUBAGENT = system("task_started", task_id="t", task_type="local_agent")


@pytest.mark.parametrize(
    "line",
    [
        {"type": "tool_progress", "tool_use_id": "c", "heartbeat": True},
        streamed("ping"),
        streamed("content_block_delta", delta={"type": "thinking_delta", "thinking": ""}),
        system("api_retry"),
        assistant(HELLO, error="unknown"),
    ],
)
def test_a_heartbeat_or_a_failed_call_is_not_progress(line):
    assert not any(isinstance(event, Progress | Text) for event in feed(prompted("claude"), line))


def test_text_that_was_not_streamed_is_still_the_answer():
    assert Text("Hello") in feed(prompted("claude"), assistant(HELLO))


def test_a_subagents_text_is_progress_but_not_the_answer():
    events = feed(prompted("claude"), assistant(HELLO, parent_tool_use_id="c"))
    assert events == [Progress("a subagent is working")]


def test_a_result_is_enough_if_the_program_then_falls_silent_or_exits():
    parser = prompted("claude")
    assert feed(parser, RESULT) == [Finishing()]
    assert parser.end(1) == [Settled()]


def test_a_result_is_not_the_end_while_a_subagent_works():
    parser = prompted("claude")
    assert Finishing() not in feed(parser, SUBAGENT, RESULT)
    assert sent(parser.abort())[0]["request"] == {"subtype": "interrupt"}


def test_a_turn_that_follows_a_result_calls_off_the_end():
    parser = prompted("claude")
    assert feed(parser, RESULT, system("init"))[-1] != Finishing()
    assert parser.end(0) == []


def test_an_idle_session_settles_only_after_a_result():
    parser = prompted("claude")
    assert feed(parser, IDLE) == []
    assert feed(parser, RESULT, IDLE)[-1] == Settled()


@pytest.mark.parametrize(("status", "is_over"), [("killed", True), ("paused", False)])
def test_a_subagent_may_end_with_an_update_and_no_notification(status, is_over):
    update = system("task_updated", task_id="t", patch={"status": status})
    assert (Finishing() in feed(prompted("claude"), SUBAGENT, RESULT, update)) is is_over


def test_a_workflow_is_hidden_work_as_a_subagent_is():
    workflow = system("task_started", task_id="t", task_type="local_workflow")
    assert feed(prompted("claude"), workflow) == [Opened("t", "Agent", hidden=True)]


def test_a_subagents_counts_are_progress_when_they_change_and_its_duration_is_not():
    def usage(tokens, duration):
        counts = {"total_tokens": tokens, "tool_uses": 1, "duration_ms": duration}
        return system("task_progress", task_id="t", usage=counts)

    parser = prompted("claude")
    feed(parser, SUBAGENT, usage(10, 1))
    assert feed(parser, usage(10, 2)) == []
    assert feed(parser, usage(20, 3)) == [Progress("a subagent is working")]
