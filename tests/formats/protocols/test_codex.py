"""What the `codex` protocol makes of the app server's lines."""

from stallwatch._formats.protocols.events import Alive, Progress, Text
from tests.formats.protocols.test_parsers import feed, prompted, sent


def notified(method, thread="one", **params):
    return {"method": method, "params": {"threadId": thread, **params}}


def test_a_subagent_is_progress_but_neither_the_answer_nor_the_end():
    events = feed(
        prompted("codex"),
        notified("item/agentMessage/delta", "other", delta="aside"),
        notified("turn/completed", "other", turn={"status": "completed"}),
    )
    assert events == [Progress("a subagent is working")]


def test_a_retry_is_neither_progress_nor_the_end():
    events = feed(prompted("codex"), notified("error", willRetry=True))
    assert events == [Alive("retrying a failed model call")]


def test_text_that_was_not_streamed_is_still_the_answer():
    whole = notified("item/completed", item={"type": "agentMessage", "id": "m", "text": "Hello"})
    assert Text("Hello") in feed(prompted("codex"), whole)


def test_an_unknown_request_gets_an_error():
    [reply] = sent(feed(prompted("codex"), {"id": 0, "method": "item/tool/call"}))
    assert reply["error"]["code"] == -32601
