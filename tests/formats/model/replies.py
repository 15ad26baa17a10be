"""Replies as providers send them, and a way to read one."""

import base64
import json
import struct
import zlib
from typing import NamedTuple

from stallwatch._formats.model import ReplyReader

SSE = "text/event-stream"
JSON = "application/json"
NDJSON = "application/x-ndjson"
AWS = "application/vnd.amazon.eventstream"
ERROR = {"error": {"code": 502, "message": "Provider returned error"}}


class Result(NamedTuple):
    progress: list[bool]  # For each chunk, and last for the end of the body.
    succeeded: bool
    tools: tuple[str, ...]


def reader_after(*chunks, content_type=SSE, status=200, **options):
    reader = ReplyReader(status, content_type, **options)
    for piece in chunks:
        reader.feed(piece.encode() if isinstance(piece, str) else piece)
    return reader


def read(chunks, content_type=SSE, status=200, **options):
    reader = ReplyReader(status, content_type, **options)
    progress = [reader.feed(c.encode() if isinstance(c, str) else c) for c in chunks]
    return Result([*progress, reader.finish()], reader.succeeded, reader.requested_tools)


def byte_by_byte(body):
    body = body.encode() if isinstance(body, str) else body
    return [body[i : i + 1] for i in range(len(body))]


def data(event, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(event)}\n\n"


def line(event):
    return json.dumps(event, separators=(",", ":")) + "\n"


def typed(kind, **fields):
    return data({"type": kind, **fields}, kind)


def chunk(choice, **fields):
    return data({"id": "c", "object": "chat.completion.chunk", "choices": [choice], **fields})


def chat(**choice):
    return chunk(choice)


def call(**function):
    return chat(delta={"tool_calls": [{"index": 0, "id": "c", "function": function}]})


def block_delta(kind, **fields):
    return typed("content_block_delta", index=0, delta={"type": f"{kind}_delta", **fields})


def gemini(*parts, finish=None, **usage):
    candidate = {"content": {"parts": list(parts), "role": "model"}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 3, **usage}}


def ollama(done=False, **message):
    return {"model": "m", "message": {"role": "assistant", "content": "", **message}, "done": done}


def response(status, *output):
    return {"id": "r", "object": "response", "status": status, "error": None, "output": output}


def frame(name, payload, kind="event"):
    headers = {f":{kind}-type": name, ":content-type": JSON, ":message-type": kind}
    packed = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode()
        for k, v in headers.items()
    )
    rest = packed + (payload if isinstance(payload, bytes) else json.dumps(payload).encode())
    message = struct.pack(">II", len(rest) + 16, len(packed))
    message += struct.pack(">I", zlib.crc32(message)) + rest
    return message + struct.pack(">I", zlib.crc32(message))


def invoked(event):
    encoded = base64.b64encode(json.dumps(event).encode()).decode()
    return frame("chunk", {"bytes": encoded, "p": "abcdefg"})


def sagemaker(part):
    return frame("PayloadPart", part.encode())


def interaction(kind, **fields):
    return data({"event_type": kind, **fields}, kind)


def converse(**delta):
    return frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": delta, "p": "abcd"})


def prompt_progress(processed, cache=0):
    progress = {"total": 900, "cache": cache, "processed": processed, "time_ms": 7}
    return chunk({"delta": {"role": "assistant", "content": None}}, prompt_progress=progress)


# Each table has, for a content type, pieces of a body by their names.

# Progress every time that it is sent, in a known format.
CONTENT = {
    SSE: {
        "text": chat(delta={"content": "a"}),
        "blanks and a word": chat(delta={"role": "assistant", "content": " \n a"}),
        "a quote": chat(delta={"content": '"'}),
        "reasoning": chat(delta={"content": None, "reasoning_content": "hm"}),
        "encrypted reasoning": chat(delta={"reasoning_details": [{"data": "x"}]}),
        "a refusal": chat(delta={"refusal": "no"}),
        "audio": chat(delta={"audio": {"id": "a", "data": "AAAA"}}),
        "tool arguments": call(arguments='{"'),
        "a completion": chat(text="a"),
        "the word error": chat(delta={"content": 'event: error {"error": 1}'}),
        "text and a count": chunk({"delta": {"content": "a"}}, usage={"completion_tokens": 2}),
        "vllm token ids": chat(delta={}, token_ids=[5]),
        "log probabilities": chat(delta={}, logprobs={"content": [{"token": "a"}]}),
        "anthropic text": block_delta("text", text="a"),
        "anthropic thinking": block_delta("thinking", thinking="hm"),
        "anthropic hidden thinking": block_delta("thinking", thinking="", estimated_tokens=50),
        "anthropic signature": block_delta("signature", signature="x"),
        "anthropic tool": typed("content_block_start", content_block={"name": "search"}),
        "anthropic redacted": typed("content_block_start", content_block={"data": "x"}),
        "responses text": typed("response.output_text.delta", delta="a"),
        "responses hidden reasoning": typed("response.output_item.done", item={"summary": []}),
        "responses compaction": typed("response.compaction.compacting"),
        "responses failed tool": typed("response.mcp_call.failed"),
        "responses image": typed("response.image_generation_call.partial_image"),
        "gemini": data(gemini({"text": "a"})),
        "gemini signature": data(gemini({"text": "", "thoughtSignature": "x"})),
        "gemini interactions": interaction("step.delta", delta={"type": "text", "text": "a"}),
        "llama.cpp": data({"index": 0, "content": "a", "stop": False}),
        "any delta": data({"delta": {"thinking": "", "estimated_tokens": 50}}),
        "any token": data({"token": {"text": "a"}}),
    },
    NDJSON: {
        "ollama": line(ollama(content="a")),
        "ollama thinking": line(ollama(thinking="hm")),
        "ollama generate": line({"response": "a", "done": False}),
    },
    JSON: {
        "ollama": line(ollama(content="a")),
        "gemini's array": json.dumps(gemini({"text": '}{"\\'}), indent=2) + "\n,\r\n",
    },
    AWS: {
        "converse": converse(text="a"),
        "converse reasoning": converse(reasoningContent={"redactedContent": "eA=="}),
        "converse arguments": converse(toolUse={"input": "{"}),
        "anthropic": invoked({"type": "content_block_delta", "delta": {"text": "a"}}),
        "nova": invoked({"contentBlockDelta": {"delta": {"text": "a"}}}),
        "llama": invoked({"generation": "a", "generation_token_count": 1}),
        "sagemaker": sagemaker(chat(delta={"content": "a"})),
    },
}

# In no known format, so progress the first time only.
UNKNOWN = {
    SSE: {
        "json": data({"percent": 3}),
        "other choices": data({"choices": [{"label": "red"}]}),
        "text": "data: working\n\n",
        "bare json lines": '{"response": "a"}\n',
        "bare text after a comment": ": hello\nOnce upon a time\n",
        "named events with no blank line": data({"percent": 3}, "step")[:-1] * 2,
        "text events with no blank line": "data: Once\ndata: upon\n",
        "after a ping": typed("ping") + "data: working\n\n",
    },
    NDJSON: {"json": line({"response": "a"}), "a chat": line({"message": {"content": "hi"}})},
    JSON: {"an object": '{"answer":"a"}', "objects": '[{"row": "a"}]'},
    AWS: {"another service": frame("Records", {"rows": 3})},
}

# Cannot be cut into messages.
UNFRAMED = {"text/plain": {"text": "Once upon a time"}, "audio/mpeg": {"sound": b"\xff\xfb\x90"}}

# Progress for a while.
BLANKS = {
    SSE: {
        "text": chat(delta={"content": " "}),
        "tool arguments": call(arguments=" \n"),
        "anthropic arguments": block_delta("input_json", partial_json="\t"),
        "responses arguments": typed("response.function_call_arguments.delta", delta="\r\n"),
        "gemini": data(gemini({"text": "\n"})),
        "any delta": data({"delta": " "}),
    },
    NDJSON: {"ollama": line(ollama(content=" "))},
    AWS: {"converse arguments": converse(toolUse={"input": " "})},
}

# Never progress.
EMPTY = {
    SSE: {
        "a comment": ": OPENROUTER PROCESSING\n\n",
        "comments with no blank line": ": ping\n: ping\n",
        "a comment like a delta": ': "delta": {"content": "a"}\n\n',
        "a retry field": "retry: 1000\nid: 7\n\n",
        "fields with no colon": "data\nid\nevent\nretry\n\n",
        "an unknown field": "keepalive: 1\n\n",
        "a named ping": data({"time": 1}, "ping"),
        "a ping named last": 'data: {"time": 1}\nevent: ping\n\n',
        "a typed ping": data({"type": "keepalive", "sequence_number": 3}),
        "a ping on several lines": 'data: {\ndata: "type": "ping"\ndata: }\n\n',
        "a named ping on several lines": "event: ping\ndata: still\ndata: here\n\n",
        "pings with no blank line": data({"type": "ping"})[:-1] * 3 + "\n",
        "padding": " \n \n \n",
        "a bare ping": "data: ping\n\n",
        "no data": "data:\n\n",
        "done": "data: [DONE]\n\n",
        "an empty object": data({}),
        "a role": chat(delta={"role": "assistant", "content": ""}),
        "an empty delta": chat(delta={}, content_filter_results={"hate": {"severity": "safe"}}),
        "obfuscation": chunk({"delta": {}}, obfuscation="Zx81"),
        "empty reasoning": chat(delta={"reasoning_details": [{"text": "", "format": "unknown"}]}),
        "empty tool arguments": call(arguments=""),
        "no choices": data({"id": "c", "choices": []}),
        "a cached prompt": prompt_progress(500, cache=500),
        "anthropic start": typed("message_start", message={"usage": {"output_tokens": 1}}),
        "anthropic block": typed("content_block_start", content_block={"type": "text", "text": ""}),
        "anthropic empty": block_delta("text", text=""),
        "anthropic stops": typed("content_block_stop", index=1) + typed("message_stop"),
        "responses status": typed("response.in_progress", response=response("in_progress")),
        "responses empty": typed("response.output_text.delta", delta="", obfuscation="q"),
        "responses item": typed("response.output_item.added", item={"id": "r", "summary": []}),
        "responses part": typed("response.content_part.added", part={"type": "t", "text": ""}),
        "gemini": data(gemini({"text": ""})),
        "gemini thought": data(gemini({"text": "", "thought": True})),
        "interactions start": interaction("interaction.created", interaction={"model": "m"}),
        "interactions status": interaction("interaction.status_update", status="in_progress"),
        "interactions empty": interaction("content.delta", delta={"type": "text", "text": ""}),
        "llama.cpp": data({"content": "", "stop": False, "id_slot": 1}),
        "an empty token": data({"token": {"id": 5, "text": "", "logprob": -0.3}}),
        "empty text in no known format": data({"type": "output", "output": {"text": ""}}),
    },
    NDJSON: {
        "ollama": line(ollama()),
        "ollama generate": line({"response": "", "thinking": "", "done": False}),
        "a ping": line({"type": "ping"}),
        "padding": " \n",
    },
    JSON: {
        "padding": "\n \n",
        "ollama": line(ollama()),
        "gemini's array": json.dumps(gemini({"text": ""}), indent=2) + ",",
        "a queued poll": json.dumps(response("queued")),
        "a poll in progress": json.dumps(response("in_progress", {"type": "reasoning"})),
    },
    AWS: {
        "a ping": invoked({"type": "ping"}),
        "converse start": frame("messageStart", {"role": "assistant", "p": "abc"}),
        "converse empty": converse(text=""),
        "nova": invoked({"contentBlockDelta": {"delta": {"text": ""}}}),
        "an empty part": sagemaker(""),
        "an empty delta in a part": sagemaker(chat(delta={"content": ""})),
    },
    "text/plain": {"a comment": ": ping\n\n"},
}

FAILURES = {
    SSE: {
        "openai": data(ERROR),
        "and an ending": data({"error": "overloaded"}) + chat(finish_reason="stop"),
        "anthropic": typed("error", error={"type": "overloaded_error"}),
        "named text": "event: error\ndata: overloaded\n\n",
        "responses": typed("response.failed", response=response("failed") | ERROR),
        "openrouter": chat(delta={"content": ""}, finish_reason="error"),
        "vllm": data({"object": "error", "message": "x"}),
        "older llama.cpp": 'error: {"code":500,"message":"x"}\n\ndata: [DONE]\n\n',
        "gemini": json.dumps(ERROR, indent=2) + "\n",
    },
    NDJSON: {"ollama": line({"error": "the model has crashed"})},
    JSON: {
        "padded": "\n \n" + json.dumps(ERROR),
        "in a choice": json.dumps({"choices": [{"message": {"content": ""}} | ERROR]}),
        "a failed poll": json.dumps(response("failed") | ERROR),
    },
    AWS: {
        "an exception": frame("throttlingException", {"message": "x"}, "exception"),
        "an error": frame("x", {}, "error"),
        "anthropic": invoked({"type": "error", "error": {"type": "overloaded_error"}}),
    },
}

# Progress the first time only.
ONCE = {
    SSE: {
        "prompt": prompt_progress(64),
        "tokens": chunk({"delta": {}}, usage={"completion_tokens": 2}),
        "timings": chunk({"delta": {}}, timings={"predicted_n": 2}),
        "an ending": chat(delta={}, finish_reason="stop"),
        "anthropic tokens": typed("message_delta", delta={}, usage={"output_tokens": 9}),
        "anthropic ending": typed("message_delta", delta={"stop_reason": "end_turn"}),
        "responses search": typed("response.web_search_call.searching", output_index=0),
        "responses ending": typed("response.incomplete", response=response("incomplete")),
        "gemini thoughts": data(gemini(thoughtsTokenCount=40)),
        "gemini ending": data(gemini(finish="STOP")),
        "llama.cpp tokens": data({"content": "", "stop": False, "tokens_predicted": 1}),
    },
    NDJSON: {
        "ollama ending": line(ollama(done=True)),
        "ollama image": line({"response": "", "done": False, "completed": 1, "total": 9}),
    },
    AWS: {"converse ending": frame("messageStop", {"stopReason": "end_turn"})},
}

_FUNCTION = {"name": "build", "arguments": '{"name": "secret"}'}
_USE = {"type": "tool_use", "id": "t", "name": "build", "input": {"name": "secret"}}
_ITEM = {"type": "function_call", **_FUNCTION}
_GEMINI_CALL = gemini({"functionCall": {"name": "build", "args": {"name": "secret"}}})
_BLOCK = {"toolUse": {"toolUseId": "t", "name": "build"}}

# Asks for the tool "build".
TOOL_CALLS = {
    SSE: {
        "chat": call(name="build", arguments="") + call(arguments='{"name": "secret"}'),
        "chat in one delta": call(arguments="{}", name="build"),
        "legacy chat": chat(delta={"function_call": _FUNCTION}),
        "anthropic": typed("content_block_start", content_block=_USE),
        "responses": typed("response.output_item.added", item=_ITEM),
        "responses ending": typed("response.completed", response=response("completed", _ITEM)),
        "gemini": data(_GEMINI_CALL),
        "gemini interactions": interaction("step.start", step=_ITEM),
    },
    NDJSON: {"ollama": line(ollama(tool_calls=[{"function": _FUNCTION}]))},
    JSON: {
        "chat": line({"choices": [{"message": {"tool_calls": [{"function": _FUNCTION}]}}]}),
        "custom": line({"choices": [{"message": {"tool_calls": [{"custom": _FUNCTION}]}}]}),
        "anthropic": line({"type": "message", "content": [_USE], "stop_reason": "tool_use"}),
        "responses": line(response("completed", _ITEM)),
        "gemini": json.dumps([_GEMINI_CALL], indent=2),
        "converse": line({"output": {"message": {"content": [_BLOCK]}}, "stopReason": "tool_use"}),
    },
    AWS: {
        "converse": frame("contentBlockStart", {"start": _BLOCK}),
        "anthropic": invoked({"type": "content_block_start", "content_block": _USE}),
    },
}
