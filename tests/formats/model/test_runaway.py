import pytest

from stallwatch._formats.model.runaway import RunawayWatch
from tests.formats.model.replies import (
    AWS,
    JSON,
    NDJSON,
    SSE,
    TOOL_CALLS,
    block_delta,
    chat,
    converse,
    data,
    gemini,
    line,
    ollama,
    read,
    response,
    typed,
)
from tests.formats.model.test_reader import each

TEXT = "again and "


def runs_away(event):
    watch = RunawayWatch()
    for _ in range(500):
        watch.hear(event)
    return watch.ran_away


@pytest.mark.parametrize(
    "event",
    [
        {"choices": [{"delta": {"reasoning_content": TEXT}}]},
        {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": TEXT}}]}}]},
        {"type": "response.output_text.delta", "delta": TEXT},
        {"type": "content_block_delta", "delta": {"partial_json": TEXT}},
        {"candidates": [{"content": {"parts": [{"text": TEXT}]}}]},
        {"message": {"thinking": TEXT}, "done": False},
        {"delta": {"toolUse": {"input": TEXT}}},
        {"content": TEXT, "stop": False},
    ],
)
def test_what_a_model_writes_is_judged(event):
    assert runs_away(event)


@pytest.mark.parametrize(
    "event",
    [
        {"type": "response.audio.delta", "delta": TEXT},
        {"candidates": [{"content": {"parts": [{"codeExecutionResult": {"output": TEXT}}]}}]},
    ],
)
def test_audio_and_a_tools_output_are_not(event):
    assert not runs_away(event)


def test_a_reply_that_is_sent_whole_is_not_judged():
    assert not runs_away({"choices": [{"message": {"content": TEXT}}]})


def message(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


STREAMED = {
    "chat": (SSE, lambda text: chat(delta={"content": text})),
    "responses": (SSE, lambda text: typed("response.output_text.delta", delta=text)),
    "anthropic": (SSE, lambda text: block_delta("text", text=text)),
    "gemini": (SSE, lambda text: data(gemini({"text": text}))),
    "ollama": (NDJSON, lambda text: line(ollama(content=text))),
    "converse": (AWS, lambda text: converse(text=text)),
}
WHOLE = {
    "chat": {"choices": [{"message": {"content": "I will look."}}]},
    "responses": response("completed", message("I will look.")),
    "anthropic": message("I will look.") | {"stop_reason": "end_turn"},
    "gemini": gemini({"text": "I will look."}, finish="STOP"),
    "ollama": ollama(content="I will look.", done=True),
    "converse": {"output": {"message": {"content": [{"text": "I will look."}]}}},
}


def answer(chunks, content_type=SSE):
    watch = RunawayWatch()
    read(chunks, content_type, listener=watch.hear)
    return watch.answer


def streamed(name, *texts):
    content_type, delta = STREAMED[name]
    return answer(map(delta, texts), content_type)


@pytest.mark.parametrize("name", STREAMED)
def test_the_same_text_has_one_hash_whether_or_not_it_is_streamed(name):
    assert streamed(name, "I", " ", "will", " look.") == answer([line(WHOLE[name])], JSON)


@pytest.mark.parametrize("name", STREAMED)
def test_another_text_has_another_hash(name):
    assert streamed(name, "Page", " 1") != streamed(name, "Page", " 2")


def test_reasoning_makes_no_difference_to_the_hash():
    events = [chat(delta={"reasoning": "Hm"}), chat(delta={"content": "Yes"})]
    assert answer(events) == streamed("chat", "Yes")


def test_a_reply_with_no_text_has_no_hash():
    assert streamed("chat", "", " ") is None


OTHER_CALLS = {
    "a click": typed("response.output_item.added", item={"type": "computer_call"}),
    "a search": typed("content_block_start", content_block={"type": "server_tool_use"}),
}


@each(TOOL_CALLS, {SSE: OTHER_CALLS})
def test_a_reply_that_calls_a_tool_has_no_hash(content_type, piece):
    text = {JSON: line(WHOLE["chat"]), NDJSON: line(WHOLE["ollama"]), AWS: converse(text="a")}
    assert answer([text.get(content_type, chat(text="a")), piece], content_type) is None
