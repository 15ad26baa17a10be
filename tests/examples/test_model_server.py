"""The example model server does what its script words say, for both SDKs."""

import json
import subprocess
import sys
import time

import pytest

from examples import model_server
from examples.model_server import REPLY, ModelServer

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

TOOLS = [{"type": "function", "function": {"name": "search"}}]


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def chat(server):
    import openai

    with openai.OpenAI(base_url=server.base_url, api_key="unused", max_retries=0) as client:

        def chat(content, *later, **options):
            messages = [{"role": "user", "content": content}, *later]
            return client.chat.completions.create(model="m", messages=messages, **options)

        yield chat


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_an_ordinary_prompt_gets_an_ordinary_reply(server, chat):
    assert text_of(chat("why does it hang with an error?", stream=True)) == REPLY
    assert chat("hello").choices[0].message.content == REPLY
    assert [request.prompt for request in server.requests][-1] == "hello"


def test_only_the_last_user_message_is_a_script(chat):
    later = [{"role": "assistant", "content": "no"}, {"role": "user", "content": "hello"}]
    assert chat("model:error", *later).choices[0].message.content == REPLY


@pytest.mark.parametrize(("model", "reply"), [("m", "1 done."), ("other", REPLY)])
def test_a_script_can_be_for_one_model_only(chat, model, reply):
    assert text_of(chat(f"model:slow=0.2 model:only={model}", stream=True)) == reply


def test_a_slow_reply_takes_as_long_as_asked(chat):
    start = time.monotonic()
    parts = [{"type": "text", "text": "a preamble"}, {"type": "text", "text": "model:slow=0.3"}]
    assert text_of(chat(parts, stream=True)) == "1 2 done."
    assert time.monotonic() - start >= 0.29


def test_an_error_has_the_status_asked_for(chat):
    import openai

    with pytest.raises(openai.RateLimitError):
        chat("model:error=429")


@pytest.mark.parametrize("word", ["hang", "silent"])
def test_a_stalled_reply_never_ends(server, chat, word):
    import openai

    with pytest.raises(openai.APITimeoutError):
        chat(f"model:{word}", timeout=0.3)
    server.wait_for_stalls(1)


@pytest.mark.parametrize("arguments", ['{"q": "a b"}', r"{\"q\": \"a b\"}"])
def test_a_tool_is_called_once_and_then_answered(chat, arguments):
    prompt = f"please model:tool=search {arguments} now"
    message = chat(prompt, tools=TOOLS).choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("search", {"q": "a b"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "found"}
    assert text_of(chat(prompt, message, result, tools=TOOLS, stream=True)) == REPLY


def test_anthropic_gets_a_streamed_tool_call_and_then_an_answer(server):
    import anthropic

    messages = [{"role": "user", "content": 'model:tool=search {"q": 1}'}]
    options = {"model": "m", "max_tokens": 9, "tools": [{"name": "search", "input_schema": {}}]}
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        with client.messages.stream(messages=messages, **options) as stream:
            [call] = stream.get_final_message().content
        assert (call.name, call.input) == ("search", {"q": 1})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "found"}
        messages.append({"role": "user", "content": [result]})
        assert client.messages.create(messages=messages, **options).content[0].text == REPLY


def test_as_a_script_it_prints_the_address_it_serves():
    import openai

    command = [sys.executable, model_server.__file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with openai.OpenAI(base_url=url, api_key="unused") as client:
                messages = [{"role": "user", "content": "hello"}]
                reply = client.chat.completions.create(model="m", messages=messages)
        finally:
            process.terminate()
    assert reply.choices[0].message.content == REPLY
