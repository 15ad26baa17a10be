import pytest

from stallwatch._formats.model.runaway import RunawayWatch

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
