"""Seeded random streams: any split gives the same events, and nothing raises."""

import copy
import json
import random

import pytest

from stallwatch._formats.protocols import PROTOCOLS, base
from stallwatch._formats.protocols.events import Event, Settled, Text
from stallwatch._workers.process.transcript import Tail
from tests.formats.protocols.test_claude import IDLE, RESULT, SUBAGENT, assistant, streamed, system
from tests.formats.protocols.test_codex import notified
from tests.formats.protocols.test_parsers import (
    CLAUDE_READY,
    CODEX_READY,
    PI_READY,
    PI_SETTLED,
    answered,
    delta,
    part,
    permission,
    update,
)

SEEDS = range(400)
WORDS = "naïve \u2028 日本語 🙂"
TOOL = {"toolCallId": "c", "toolName": "bash"}
CONVERSATIONS = {
    "pi": [
        PI_READY,
        {"type": "response", "id": "p", "success": True, "data": {"disposition": "started"}},
        {"type": "turn_start"},
        delta(WORDS),
        answered("error", errorMessage="500", content=[{"type": "text", "text": WORDS}]),
        {"type": "auto_retry_start"},
        {"type": "extension_ui_request", "id": "q", "method": "confirm"},
        *({"type": f"tool_execution_{step}", **TOOL} for step in ("start", "update", "end")),
        {"type": "compaction_end", "result": {"summary": WORDS}},
        answered("stop", content=[{"type": "text", "text": WORDS}]),
        PI_SETTLED,
    ],
    "acp": [
        {"id": 1, "result": {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}},
        {"id": 2, "result": {"sessionId": "one"}},
        update("agent_message_chunk", content={"type": "text", "text": WORDS}),
        update("tool_call", toolCallId="c", title="bash", kind="execute", status="pending"),
        permission("allow_once", "reject_once"),
        {"id": "x", "method": "terminal/create", "params": {}},
        update("tool_call_update", toolCallId="c", status="failed"),
        {"id": 3, "result": {"stopReason": "end_turn"}, "error": None},
    ],
    "opencode": [
        part("step_start"),
        part("tool_use", tool="bash", callID="c"),
        part("step_finish", reason="tool-calls"),
        {"type": "error", "error": {"name": "APIError", "data": {"message": WORDS}}},
        part("text", text=WORDS, synthetic=False),
        part("step_finish", reason="stop"),
    ],
    "claude": [
        CLAUDE_READY,
        system("init", session_id="one"),
        streamed("message_start", message={"id": "m"}),
        streamed("content_block_delta", delta={"text": WORDS}),
        assistant({"type": "tool_use", "id": "c", "name": "Agent"}),
        streamed("message_stop"),
        {"type": "control_request", "request_id": "q", "request": {"subtype": "can_use_tool"}},
        SUBAGENT,
        {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "c"}]}},
        system("status", status="compacting"),
        system("task_notification", task_id="t", status="completed"),
        RESULT | {"errors": [WORDS]},
        IDLE,
    ],
    "codex": [
        *CODEX_READY,
        {"id": 3, "result": {"turn": {"id": "turn"}}},
        notified("item/started", item={"type": "mcpToolCall", "id": "c", "tool": "crawl"}),
        {"id": 0, "method": "item/fileChange/requestApproval", "params": {}},
        notified("item/mcpToolCall/progress", itemId="c", message=WORDS),
        notified("item/agentMessage/delta", itemId="m", delta=WORDS),
        notified("item/completed", item={"type": "agentMessage", "id": "m", "text": WORDS}),
        notified("turn/completed", turn={"status": "failed", "error": {"message": WORDS}}),
    ],
}
CONVERSATIONS["plain"] = CONVERSATIONS["pi"]
ODD_VALUES = [None, True, 0, 3, -1.5, float("nan"), 10**30, "", "\ud800", "\0", [], [[]], [{}], {}]
ODD_LINES = [
    b"",
    b"\r",
    b"{",
    b"null",
    b"\xff\xfe{}",
    b'{"a":' * 3000,
    b'{"id":' + b"9" * 5000 + b"}",
]


def mutate(value, rng):
    """Put a value of the wrong type somewhere in a message, or drop a key."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.2:
        return copy.deepcopy(rng.choice(ODD_VALUES))
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutate(value[key], rng)
    return value


def stream(protocol, rng):
    lines = []
    for message in CONVERSATIONS[protocol]:
        while rng.random() < 0.5:
            odd = json.dumps(mutate(message, rng)).encode()
            cut = json.dumps(message).encode()[: rng.randrange(60)]
            lines.append(rng.choice([odd, odd, odd, cut, rng.randbytes(30), rng.choice(ODD_LINES)]))
        lines.append(json.dumps(message, ensure_ascii=rng.random() < 0.5).encode())
    return rng.choice([b"\n", b"\r\n"]).join(lines) + rng.choice([b"", b"\n", b"\xf0\x9f"])


def split(data, rng):
    count = min(rng.choice([1, 5, 50, 1000]), len(data))
    cuts = [0, *sorted(rng.sample(range(len(data)), count)), len(data)]
    return [data[cuts[n] : cuts[n + 1]] for n in range(len(cuts) - 1)]


def events_of(protocol, chunks, resume=None):
    parser = PROTOCOLS[protocol]("hello", resume, "/project")
    events = parser.begin()
    for chunk in chunks:
        events += parser.feed(chunk)
    events += parser.abort() + parser.end(0)
    if protocol != "plain":
        return events
    text = "".join(event.text for event in events if isinstance(event, Text))
    return [Text(text), *(event for event in events if not isinstance(event, Text))]


@pytest.mark.parametrize("max_line", [base.MAX_LINE, 150])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_split_of_the_same_bytes_gives_the_same_events(protocol, max_line, monkeypatch):
    monkeypatch.setattr(base, "MAX_LINE", max_line)
    for seed in SEEDS[:150]:
        rng = random.Random(seed)
        data = stream(protocol, rng)
        assert events_of(protocol, split(data, rng)) == events_of(protocol, [data]), seed


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_input_raises_or_gives_an_event_that_the_worker_cannot_use(protocol):
    kinds = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        events = events_of(protocol, [stream(protocol, rng)], rng.choice([None, "one"]))
        kinds |= {type(event) for event in events}
        assert all(isinstance(event, Event) for event in events), seed
        assert sum(isinstance(event, Settled) for event in events) <= 1, seed
        assert all(event.text.encode() for event in events if isinstance(event, Text)), seed
    assert {Text, Settled} <= kinds  # The streams did get past the handshake.


def test_a_tail_is_the_end_of_its_text_cut_between_characters():
    for seed in SEEDS:
        rng = random.Random(seed)
        text = "".join(rng.choices(WORDS, k=rng.randrange(1, 100)))
        limit = rng.randrange(4, 100)
        tail = Tail(limit)
        for chunk in split(text.encode(), rng):
            tail.add(chunk)
        assert tail.text() == text.encode()[-limit:].decode(errors="ignore"), seed
