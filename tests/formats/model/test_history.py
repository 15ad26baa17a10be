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


@pytest.mark.parametrize("calls", ["abcd", "aaaa"])
@pytest.mark.parametrize("step", [chat, responses, anthropic])
def test_a_result_counts_once_and_not_in_the_first_request(step, calls):
    history, key, found = History(), "input" if step is responses else "messages", []
    for length in (2, 3, 3, 4):
        body = {key: [message for call in calls[:length] for message in step(call)]}
        found.append(history.new_steps(json.dumps(body).encode()))
    assert list(map(len, found)) == [0, 1, 0, 1]
    assert found[1] == found[3]


def test_a_result_whose_call_is_not_sent_back_is_matched_with_the_reply():
    history, (call, result) = History(), responses("a")
    history.new_steps({"input": "hello"})
    history.hear({"type": "response.output_item.done", "item": call})
    assert [step[0] for step in history.new_steps({"input": [result]})] == ["ls"]


@pytest.mark.parametrize("step", [chat, responses, anthropic])
def test_an_earlier_turn_does_not_count_after_a_request_on_another_subject(step):
    history, prompt = History(), {"role": "user", "content": "go on"}
    history.new_steps({"messages": [prompt]})
    messages = [message for call in "abcd" for message in step(call)]
    # The last result may be new: some agents follow each one with a reminder.
    assert len(history.new_steps({"messages": [*messages, prompt]})) == 1
