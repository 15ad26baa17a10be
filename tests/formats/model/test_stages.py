"""How far a reply has got: its first content, its blocks, and whose it is."""

import json

import pytest

from tests.formats.model.replies import (
    AWS,
    BLANKS,
    CONTENT,
    EMPTY,
    FAILURES,
    JSON,
    NDJSON,
    SSE,
    TOOL_CALLS,
    UNKNOWN,
    block_delta,
    call,
    chat,
    converse,
    frame,
    interaction,
    prompt_progress,
    reader_after,
    typed,
)
from tests.formats.model.test_reader import each

WAITING = {kind: {k: v for k, v in pieces.items() if k != "done"} for kind, pieces in EMPTY.items()}


@each(CONTENT, UNKNOWN, {JSON: TOOL_CALLS[JSON]})
def test_a_reply_is_passed_on_at_its_first_content(content_type, piece):
    reader = reader_after(piece, content_type=content_type)
    assert reader.has_content
    assert reader.should_be_passed_on


@each(WAITING, BLANKS, {SSE: {"a count": prompt_progress(64)}})
def test_a_reply_is_held_while_it_has_no_content(content_type, piece):
    assert not reader_after(piece, piece, content_type=content_type).should_be_passed_on


@each(FAILURES)
def test_a_failure_is_passed_on(content_type, piece):
    reader = reader_after(piece, content_type=content_type)
    assert reader.failed
    assert reader.should_be_passed_on


def test_an_error_status_is_passed_on_before_its_body():
    assert reader_after(status=500).should_be_passed_on


@pytest.mark.parametrize("ending", [chat(delta={}, finish_reason="stop"), "data: [DONE]\n\n"])
def test_an_empty_answer_is_passed_on_when_it_ends(ending):
    assert reader_after(ending).should_be_passed_on


def test_a_body_is_passed_on_at_its_end():
    reader = reader_after(": ping\n\n")
    reader.finish()
    assert reader.should_be_passed_on


def start(kind, **fields):
    return typed("content_block_start", content_block={"type": kind, **fields})


def item(stage, kind):
    return typed(f"response.output_item.{stage}", item={"type": kind})


# Each event, and whether a block is open after it.
BLOCKS = {
    "anthropic": [
        (typed("message_start"), False),
        *[
            (start("thinking"), True),
            (typed("ping"), True),
            *[(block_delta("thinking", thinking="a"), True)] * 2,
            (typed("content_block_stop"), False),
        ]
        * 2,
        (start("text"), False),
        *[(block_delta("text", text="a"), False)] * 2,
        (start("tool_use", name="write"), True),
        (block_delta("input_json", partial_json="{"), True),
        (typed("content_block_stop"), False),
    ],
    "responses": [
        (item("added", "reasoning"), True),
        *[(typed("response.reasoning_summary_text.delta", delta="a"), True)] * 2,
        (item("done", "reasoning"), False),
        (item("added", "message"), False),
        *[(typed("response.output_text.delta", delta="a"), False)] * 2,
        (item("added", "function_call"), True),
        (typed("response.function_call_arguments.delta", delta="{"), True),
        (typed("response.completed"), False),
    ],
    "chat": [
        (chat(delta={"role": "assistant"}), False),
        *[(chat(delta={"reasoning_content": "a"}), True)] * 2,
        (chat(delta={"content": ""}), True),
        *[(chat(delta={"content": "a"}), False)] * 2,
        (call(name="write"), True),
        *[(call(arguments="{"), True)] * 2,
        (chat(delta={}, finish_reason="tool_calls"), False),
    ],
    "interactions": [
        (interaction("step.start", step={"type": "thought"}), True),
        (interaction("step.stop"), False),
        (interaction("step.start", step={"type": "model_output"}), False),
    ],
    "bedrock": [
        *[(converse(reasoningContent={"text": "a"}), True)] * 2,
        (frame("contentBlockStop", {}), False),
        *[(converse(text="a"), False)] * 2,
        (frame("contentBlockStart", {"start": {"toolUse": {"name": "write"}}}), True),
        (converse(toolUse={"input": "{"}), True),
        (frame("contentBlockStop", {}), False),
    ],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_open_from_its_start_to_its_end_however_events_are_batched(name):
    events = [each if isinstance(each, bytes) else each.encode() for each, _ in BLOCKS[name]]
    content_type = AWS if name == "bedrock" else SSE
    for end, (_, is_open) in enumerate(BLOCKS[name], 1):
        for cut in range(end + 1):
            chunks = [*events[:cut], b"".join(events[cut:end])]
            assert reader_after(*chunks, content_type=content_type).in_block == is_open, (cut, end)


def test_a_failure_ends_a_block():
    assert not reader_after(start("thinking"), typed("error")).in_block


@each(TOOL_CALLS, {SSE: {"a start": typed("message_start")}})
def test_a_models_reply_to_another_request_is_known_for_one(content_type, piece):
    assert reader_after(piece, content_type=content_type, known_only=True).is_models


OTHER_REPLIES = {
    "a sent message": json.dumps({"code": 0, "data": {"message_id": "om_1"}}),
    "an operation": json.dumps({"done": True, "response": {"name": "a"}}),
    "an empty survey": json.dumps({"choices": []}),
}


@each(UNKNOWN, {JSON: OTHER_REPLIES, NDJSON: {"a ping": EMPTY[NDJSON]["a ping"]}})
def test_no_other_reply_is(content_type, piece):
    assert not reader_after(piece, content_type=content_type, known_only=True).is_models
