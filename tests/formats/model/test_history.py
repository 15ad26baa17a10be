import json

import pytest

from stallwatch._formats.model.history import History


def chat(call):
    function = {"name": "ls", "arguments": "{}"}
    yield {"role": "assistant", "tool_calls": [{"id": call, "function": function}]}
    yield {"role": "tool", "tool_call_id": call, "content": "x"}


def responses(call):
    yield {"type": "function_call", "call_id": call, "name": "ls", "arguments": "{}"}
    yield {"type": "function_call_output", "call_id": call, "output": "x"}


def anthropic(call):
    yield {"content": [{"type": "tool_use", "id": call, "name": "ls", "input": {}}]}
    yield {"content": [{"type": "tool_result", "tool_use_id": call, "content": "x"}]}


def gemini(call):
    yield {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {}}}]}
    yield {"role": "user", "parts": [{"functionResponse": {"name": "ls", "response": {"a": "x"}}}]}


def bedrock(call):
    use, result = {"name": "ls", "input": {}}, {"content": [{"text": "x"}]}
    yield {"role": "assistant", "content": [{"toolUse": {"toolUseId": call, **use}}]}
    yield {"role": "user", "content": [{"toolResult": {"toolUseId": call, **result}}]}


each_format = pytest.mark.parametrize("step", [chat, responses, anthropic, gemini, bedrock])


@pytest.mark.parametrize("calls", ["abcd", "aaaa"])
@each_format
def test_a_result_counts_once_and_not_in_the_first_request(step, calls):
    history, key, found = History(), {responses: "input", gemini: "contents"}.get(step), []
    for length in (2, 3, 3, 4):
        body = {key or "messages": [message for call in calls[:length] for message in step(call)]}
        found.append(history.new_steps(json.dumps(body).encode()))
    assert list(map(len, found)) == [0, 1, 0, 1]
    assert found[1] == found[3]


def test_a_result_whose_call_is_not_sent_back_is_matched_with_the_reply():
    history, (call, result) = History(), responses("a")
    history.new_steps({"input": "hello"})
    history.hear({"type": "response.output_item.done", "item": call})
    assert [step[0] for step in history.new_steps({"input": [result]})] == ["ls"]


@each_format
def test_an_earlier_turn_does_not_count_after_a_request_on_another_subject(step):
    history, prompt = History(), {"role": "user", "content": "go on"}
    history.new_steps({"messages": [prompt]})
    messages = [message for call in "abcd" for message in step(call)]
    # The last result may be new: some agents follow each one with a reminder.
    assert len(history.new_steps({"messages": [*messages, prompt]})) == 1


def test_parallel_calls_with_no_ids_are_answered_in_order():
    """As on Ollama. Were both results the last call's, writing new files would be a loop."""
    history, messages, steps = History(), [], []
    history.new_steps({"messages": messages})
    for path in "ab":
        calls = [{"name": "write", "arguments": {"path": path}}, {"name": "check", "arguments": {}}]
        messages.append({"role": "assistant", "tool_calls": [{"function": each} for each in calls]})
        messages += [{"role": "tool", "content": "written"}, {"role": "tool", "content": "fine"}]
        steps += history.new_steps({"messages": messages})
    assert [step[::2] for step in steps] == [("write", "written"), ("check", "fine")] * 2
    assert steps[0] != steps[2]


def test_geminis_calls_differ_by_their_arguments():
    history, contents = History(), [*gemini(""), *gemini("")]
    history.new_steps({"contents": []})
    contents[0]["parts"][0]["functionCall"]["args"] = {"path": "src"}
    first, second = history.new_steps({"contents": contents})
    assert first != second
