"""Which requests are model calls, and which of them may be sent twice."""

import json

import pytest

from stallwatch._formats.model import read_request
from tests.formats.model.test_properties import reshaped

ASK = [{"role": "user", "content": "hi"}]
CHAT = {"model": "m", "messages": ASK}
RESPONSES = {"model": "m", "input": "hi"}
GEMINI = {"contents": [{"parts": [{"text": "hi"}]}]}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
GEMINI_PATH, CONVERSE_PATH = "/v1beta/models/m:generateContent", "/model/m/converse"
VERTEX = "/v1/projects/p/locations/global/publishers/anthropic/models"


def post(path, body):
    return read_request("POST", path, json.dumps(body).encode())


def each(cases):
    return pytest.mark.parametrize(("path", "body"), cases.values(), ids=cases)


SAFE = {
    "chat": ("/v1/chat/completions", CHAT | {"tools": [{"type": "function"}], "store": True}),
    "chat on any path": ("/llm/ask", CHAT),
    "a deployment of any name": ("/openai/deployments/agents/chat/completions", CHAT),
    "a completion": ("/v1/completions", {"model": "m", "prompt": "hi"}),
    "responses": ("/v1/responses", RESPONSES | {"background": False, "conversation": None}),
    "responses on any path": ("/ask", {"model": "m", "input": ASK}),
    "a search": ("/responses", RESPONSES | {"tools": [{"type": "web_search"}]}),
    "anthropic": ("/v1/messages", CHAT | {"max_tokens": 9, "tools": [{"input_schema": {}}]}),
    "the agent's shell": ("/v1/messages", CHAT | {"tools": [{"type": "bash_20250124"}]}),
    "anthropic on vertex": (f"{VERTEX}/m:rawPredict", {"anthropic_version": "v", "messages": ASK}),
    "gemini": (GEMINI_PATH, GEMINI | {"tools": [{"functionDeclarations": []}]}),
    "gemini in snake case": (GEMINI_PATH, GEMINI | {"system_instruction": {"parts": []}}),
    "interactions": ("/v1beta/interactions", RESPONSES),
    "converse": (CONVERSE_PATH, CONVERSE | {"toolConfig": {"tools": [{"toolSpec": {}}]}}),
    "invoke": ("/model/m/invoke", {"prompt": "hi", "max_gen_len": 9}),
    "ollama chat": ("/api/chat", CHAT | {"tools": [], "options": {}}),
    "ollama generate": ("/api/generate", {"model": "m", "prompt": "hi"}),
    "llama.cpp": ("/completion", {"prompt": "hi", "n_predict": 9}),
}
UNSAFE = {
    "a conversation": ("/v1/responses", RESPONSES | {"conversation": "c"}),
    **{
        path: (path, CHAT)
        for path in (
            "/api/conversations/7/messages",
            "/v1/threads/t/runs",
            "/api/sessions/s/chat",
            "/v1/agents/a/chat/completions",
            "/v4/async/chat/completions",
            "/jobs",
        )
    },
    "an earlier response": ("/v1/responses", RESPONSES | {"previous_response_id": "r"}),
    "the background": ("/v1/responses", RESPONSES | {"background": True}),
    "a stored prompt": ("/v1/responses", RESPONSES | {"prompt": {"id": "p"}}),
    "an approval": ("/v1/responses", {"model": "m", "input": [{"type": "mcp_approval_response"}]}),
    **{
        kind: ("/v1/responses", RESPONSES | {"tools": [{"type": "function"}, {"type": kind}]})
        for kind in ("mcp", "code_interpreter", "shell", "image_generation", "a_new_tool")
    },
    "mcp servers": ("/v1/messages", CHAT | {"mcp_servers": [{"url": "u"}]}),
    "a container": ("/v1/messages", CHAT | {"container": "c"}),
    "a thread": ("/v1/messages", CHAT | {"thread": {"type": "create"}}),
    "anthropic's code": ("/v1/messages", CHAT | {"tools": [{"type": "code_execution_20250825"}]}),
    "gemini's code": (GEMINI_PATH, GEMINI | {"tools": [{"codeExecution": {}}]}),
    "an earlier interaction": (
        "/v1beta/interactions",
        RESPONSES | {"previous_interaction_id": "i"},
    ),
    "an agent": ("/v1beta/interactions", {"agent": "a", "input": "hi"}),
    "bedrock's tool": (CONVERSE_PATH, CONVERSE | {"toolConfig": {"tools": [{"systemTool": {}}]}}),
    "fields that bedrock passes on": (
        CONVERSE_PATH,
        CONVERSE | {"additionalModelRequestFields": {"mcp_servers": [{}]}},
    ),
    "an unknown field": ("/v1/chat/completions", CHAT | {"chat_id": "c"}),
    "mistral's conversations": (
        "/v1/conversations",
        {"model": "m", "inputs": "hi", "stream": True},
    ),
    "dashscope": ("/generation", {"model": "m", "input": {"messages": ASK}, "parameters": {}}),
    "an agent's own endpoint": ("/api/chat", {"messages": ASK, "stream": True}),
    "messages with no model": ("/v1/messages", {"messages": ASK}),
    "no messages": ("/v1/messages", {"messages": []}),
    "sagemaker": ("/endpoints/e/invocations-response-stream", {"text": "hi"}),
    "no prompt": ("/v1/chat/completions", {"model": "m"}),
}
CHAT_POSTS = {
    "feishu": {"receive_id": "c", "msg_type": "text", "content": "hi"},
    "zulip": {"type": "stream", "stream": "general", "content": "hi"},
    "slack": {"channel": "c", "text": "hi", "blocks": [{"type": "section"}]},
    "telegram": {"chat_id": 1, "action": "typing"},
    "discord": {"content": "hi", "embeds": []},
    "line": {"to": "u", "messages": [{"type": "text", "text": "hi"}]},
    "whatsapp": {"messaging_product": "whatsapp", "to": "1", "text": {"body": "hi"}},
    "matrix": {"msgtype": "m.text", "body": "hi"},
    "teams": {"type": "message", "from": {"id": "b", "role": "bot"}, "text": "hi"},
    "chatwoot": {"content": "hi", "message_type": "outgoing"},
    "words about a model": {"text": json.dumps(CHAT)},
}
NO_CALLS = {
    "embeddings": ("/v1/embeddings", RESPONSES),
    "a video": ("/v1/videos", {"model": "m", "prompt": "hi"}),
    "a memory": ("/v1/memories", {"messages": ASK, "user_id": "u"}),
    "anthropic's count": ("/v1/messages/count_tokens", CHAT),
    "vertex's count": (f"{VERTEX}/count-tokens:rawPredict", CHAT),
    "openai's count": ("/v1/responses/input_tokens", {"model": "m", "input": ASK}),
    "gemini's count": ("/v1beta/models/m:countTokens", GEMINI | {"model": "m"}),
    "a cache": ("/v1beta/cachedContents", GEMINI | {"model": "m"}),
    "a survey": ("/v3/surveys/1/responses", {"answers": [1]}),
}


@each(SAFE)
def test_a_stateless_call_is_safe_to_repeat(path, body):
    assert post(path, body).is_safe_to_repeat


@each(UNSAFE)
def test_any_other_model_call_is_not(path, body):
    assert not post(path, body).is_safe_to_repeat


@each(NO_CALLS)
def test_a_request_that_generates_nothing_is_no_model_call(path, body):
    assert post(path, body) is None


@pytest.mark.parametrize("path", ["/im/v1/messages", "/api/chat", "/v1/chat/completions"])
@pytest.mark.parametrize("platform", CHAT_POSTS)
def test_a_post_to_a_chat_platform_is_no_model_call_whatever_its_path(platform, path):
    assert post(path, CHAT_POSTS[platform]) is None


UNREADABLE = pytest.mark.parametrize("body", [None, b"", b"{}", b"work", "{", [], iter([b"{}"])])


@UNREADABLE
@pytest.mark.parametrize("path", ["/v1/chat/completions/", GEMINI_PATH, CONVERSE_PATH])
def test_a_body_that_says_nothing_is_an_unsafe_call_on_a_path_that_only_models_have(path, body):
    assert not read_request("POST", path, body).is_safe_to_repeat


@UNREADABLE
@pytest.mark.parametrize("path", ["/v1/messages", "/api/chat", "/reports/generate", ""])
def test_a_body_that_says_nothing_is_no_call_on_any_other_path(path, body):
    assert read_request("POST", path, body) is None


def test_only_a_post_is_a_model_call():
    assert read_request("GET", "/v1/chat/completions", CHAT) is None


@pytest.mark.parametrize("body", [CHAT, json.dumps(CHAT), bytearray(json.dumps(CHAT), "ascii")])
def test_a_body_may_be_parsed_or_not(body):
    assert read_request("post", "/ask", body).body == CHAT


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/openai/deployments/d/chat/completions", CHAT, "m"),
        ("/openai/deployments/d/chat/completions", None, "d"),
        ("/v1beta/models/gemini-3:streamGenerateContent", GEMINI, "gemini-3"),
        ("/model/anthropic.claude-v1%3A0/converse-stream", CONVERSE, "anthropic.claude-v1:0"),
        ("/model/arn:aws:bedrock:profile/us.m/invoke", None, "arn:aws:bedrock:profile/us.m"),
        ("/v1/chat/completions", {}, None),
    ],
)
def test_the_model_is_named_by_the_body_or_else_the_path(path, body, model):
    assert post(path, body).model == model


def test_a_long_history_is_known_on_any_path():
    body = {"messages": [{"content": "a" * 1_000_000, "role": "user"}], "model": "m"}
    assert post("/ask", body).is_safe_to_repeat


def test_a_large_upload_is_not_parsed(monkeypatch):
    body = json.dumps({"rows": [{"name": "a"}] * 100_000}).encode()
    monkeypatch.delattr(json, "loads")
    assert read_request("POST", "/upload", body) is None


@each(SAFE)
def test_no_shape_of_a_body_raises(path, body):
    for changed in reshaped(body):
        post(path, changed)
