"""An update counts as progress only if it says something new."""

import pytest

from stallwatch._formats.protocols.events import Progress, RetryAfter
from tests.formats.protocols.test_claude import system
from tests.formats.protocols.test_codex import notified
from tests.formats.protocols.test_parsers import delta, feed, prompted, update

OUTPUT = [{"type": "content", "content": {"type": "text", "text": "1 of 2"}}]


@pytest.mark.parametrize(
    ("protocol", "line", "count"),
    [
        ("acp", update("tool_call_update", toolCallId="c", _meta={"elapsed": 30}), 0),
        ("acp", update("tool_call_update", toolCallId="c", status="in_progress"), 1),
        ("acp", update("tool_call_update", toolCallId="c", content=OUTPUT), 1),
        ("acp", update("tool_call_update", _meta={"terminal_output": {"data": "."}}), 3),
        ("acp", update("tool_call_update", "other", toolCallId="c"), 0),
        ("acp", update("agent_message_chunk", content={"type": "text", "text": ""}), 0),
        ("acp", update("agent_message_chunk", content={"type": "image"}), 3),
        ("acp", update("agent_thought_chunk", content={"type": "text", "text": ""}), 0),
        ("acp", update("agent_thought_chunk", content={"type": "text", "text": "Hm"}), 3),
        ("acp", update("plan", entries=[{"content": "Look"}]), 1),
        ("acp", update("compaction_summary_chunk", content={"type": "text", "text": "So"}), 3),
        ("claude", system("task_progress", task_id="t", summary="1 of 2"), 1),
        ("claude", system("task_progress", task_id="t", usage={"duration_ms": 5}), 0),
        ("pi", delta(""), 0),
        ("pi", {"type": "tool_execution_update", "partialResult": {"content": []}}, 1),
        ("codex", notified("item/reasoning/textDelta", delta=""), 0),
        ("codex", notified("item/commandExecution/outputDelta", delta="."), 3),
        ("codex", notified("item/mcpToolCall/progress", message="1 of 2"), 1),
    ],
)
def test_of_three_equal_updates_only_those_that_add_something_are_progress(protocol, line, count):
    events = feed(prompted(protocol), line, line, line)
    assert sum(isinstance(event, Progress) for event in events) == count


def test_an_update_that_differs_only_in_a_time_is_no_progress():
    parser = prompted("codex")
    lines = [notified("item/mcpToolCall/progress", message=f"waiting ({n}s)") for n in range(3)]
    assert feed(parser, *lines) == [Progress("running a tool")]


@pytest.mark.parametrize(
    ("protocol", "line"),
    [
        ("claude", system("api_retry", retry_delay_ms=1500)),
        ("pi", {"type": "auto_retry_start", "delayMs": 1500}),
    ],
)
def test_the_wait_before_a_retry_is_passed_on(protocol, line):
    assert feed(prompted(protocol), line)[-1] == RetryAfter(1.5)


@pytest.mark.parametrize("delay", [None, "1", -1, float("nan"), float("inf"), 10**400])
def test_a_wait_that_makes_no_sense_is_not(delay):
    events = feed(prompted("claude"), system("api_retry", retry_delay_ms=delay))
    assert RetryAfter not in map(type, events)
