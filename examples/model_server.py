"""A scripted model server on loopback, for the demo, the example gateway and the tests.

It speaks OpenAI chat completions (POST .../chat/completions) and Anthropic messages
(POST .../messages), streamed or not. An ordinary prompt gets an ordinary reply. These words,
anywhere in the last user message, script something else:

    model:slow=3            a healthy reply that takes 3 s, in a delta every 0.1 s
    model:hang              a few words, then silence in the middle of the body
    model:silent            silence before the headers
    model:stall-once        the same for every other request with this prompt
    model:pings             a keep-alive every 0.1 s and never any content
    model:error=503         that HTTP status (500 if none is given)
    model:only=NAME         the words above apply only to the model of that name
    model:tool=NAME {JSON}  a call of that tool, with those arguments if any

Several `model:tool` words are called one after another, and skipped if the request offers no
tools. The other words apply to the answer that follows the last tool's result.

    python examples/model_server.py --port 8400

    with ModelServer() as server:
        client = openai.OpenAI(base_url=server.base_url, api_key="unused")
"""

import argparse
import contextlib
import itertools
import json
import re
import select
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NoReturn, Self

REPLY = "Hello from the example model. All is well."
TICK = 0.1
WORD = re.compile(r"\bmodel:(slow|hang|stall-once|silent|pings|error)\b(?:=(\d+(?:\.\d+)?))?")
ONLY = re.compile(r"\bmodel:only=(\S+)")
TOOL = re.compile(r"\bmodel:tool=([\w.-]+)\s*")

Json = dict[str, Any]
Tool = tuple[str, Json]  # a name and arguments


@dataclass
class Request:
    """One request that the server got."""

    path: str
    body: Json
    prompt: str  # the last user message
    peer: tuple[str, int]  # the client's address: equal for requests on one connection


def read_turn(messages: list[Json]) -> tuple[str, int]:
    """Give the text of the last user message, and the number of tool results since."""
    results = 0
    for message in reversed(messages):
        parts = message.get("content") or []
        if isinstance(parts, str):
            parts = [{"text": parts}]
        if message["role"] == "tool" or any(p.get("type") == "tool_result" for p in parts):
            results += 1
        elif message["role"] == "user":
            return "\n".join(part.get("text", "") for part in parts), results
    return "", results


def read_tools(prompt: str) -> list[Tool]:
    """Give the name and arguments of each tool that the prompt asks for."""
    tools = []
    for match in TOOL.finditer(prompt):
        rest = prompt[match.end() :]
        arguments: Json = {}
        # Some command lines pass the prompt on with its quotes escaped.
        for text in (rest.replace('\\"', '"'), rest) if rest.startswith("{") else ():
            with contextlib.suppress(ValueError):
                arguments, _ = json.JSONDecoder().raw_decode(text)
        tools.append((match[1], arguments))
    return tools


class OpenAI:
    """One reply in the chat completions format: text, or a call of `tool`."""

    ping = ": keep-alive\n\n"

    def __init__(self, number: int, model: str, tool: Tool | None) -> None:
        self.head = {"id": f"chatcmpl-{number}", "created": 1, "model": model}
        self.usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        self.finish = "tool_calls" if tool else "stop"
        self.call: Json = {}
        if tool:
            function = {"name": tool[0], "arguments": json.dumps(tool[1])}
            call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
            self.call = {"tool_calls": [call]}

    def whole(self, text: str) -> Json:
        message = {"role": "assistant", "content": text or None, **self.call}
        choice = {"index": 0, "message": message, "finish_reason": self.finish}
        return {**self.head, "object": "chat.completion", "choices": [choice], "usage": self.usage}

    def event(self, delta: Json, finish: str | None = None, **more: object) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = {**self.head, "object": "chat.completion.chunk", "choices": [choice], **more}
        return f"data: {json.dumps(chunk)}\n\n"

    def opening(self) -> str:
        return self.event({"role": "assistant", "content": "", **self.call})

    def delta(self, text: str) -> str:
        return self.event({"content": text})

    def closing(self) -> str:
        return self.event({}, self.finish, usage=self.usage) + "data: [DONE]\n\n"


class Anthropic:
    """One reply in the messages format: text, or a call of `tool`."""

    ping = 'event: ping\ndata: {"type": "ping"}\n\n'

    def __init__(self, number: int, model: str, tool: Tool | None) -> None:
        self.usage = {"input_tokens": 1, "output_tokens": 1}
        self.head: Json = {"id": f"msg_{number}", "type": "message", "role": "assistant"}
        self.head |= {"model": model, "usage": self.usage}
        self.stop = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
        self.call: Json | None = None
        if tool:
            self.call = {"type": "tool_use", "id": f"toolu_{number}"}
            self.call |= {"name": tool[0], "input": tool[1]}

    def whole(self, text: str) -> Json:
        return {**self.head, **self.stop, "content": [self.call or {"type": "text", "text": text}]}

    def event(self, kind: str, **fields: object) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    def opening(self) -> str:
        block: Json = {**self.call, "input": {}} if self.call else {"type": "text", "text": ""}
        events = self.event("message_start", message={**self.head, "content": []})
        events += self.event("content_block_start", index=0, content_block=block)
        if self.call:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(self.call["input"])}
            events += self.event("content_block_delta", index=0, delta=delta)
        return events

    def delta(self, text: str) -> str:
        delta = {"type": "text_delta", "text": text}
        return self.event("content_block_delta", index=0, delta=delta)

    def closing(self) -> str:
        return (
            self.event("content_block_stop", index=0)
            + self.event("message_delta", delta=self.stop, usage=self.usage)
            + self.event("message_stop")
        )


Reply = OpenAI | Anthropic
DIALECTS: dict[str, type[Reply]] = {"completions": OpenAI, "messages": Anthropic}


class Handler(BaseHTTPRequestHandler):
    server: "ModelServer"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # clients hang up on us by design
            super().handle()

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        dialect = DIALECTS.get(endpoint)
        if dialect is None:
            return self.fail(404)
        try:
            body = json.loads(raw)
            prompt, results = read_turn(body["messages"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return self.fail(400)
        number = self.server.record(Request(self.path, body, prompt, self.client_address))

        tools = read_tools(prompt)[results:] if body.get("tools") else []
        reply = dialect(number, body.get("model", "example"), tools[0] if tools else None)
        is_spared = (only := ONLY.search(prompt)) and only[1] != body.get("model")
        script = {} if tools or is_spared else dict(WORD.findall(prompt))
        words = [] if tools else re.findall(r"\S+\s*", REPLY)
        if "slow" in script:
            count = round(float(script["slow"] or 3) / TICK)
            words = [f"{n} " for n in range(1, count)] + ["done."]

        if "error" in script:
            return self.fail(int(float(script["error"] or 500)))
        if "silent" in script:
            self.stall()
        if "stall-once" in script and sum(r.prompt == prompt for r in self.server.requests) % 2:
            self.stall()
        if body.get("stream"):
            return self.stream(reply, words, script)
        return self.answer(reply, words, script)

    def stream(self, reply: Reply, words: list[str], script: dict[str, str]) -> None:
        self.begin(200, "text/event-stream")
        self.write(reply.opening())
        if "pings" in script:
            self.stall(ping=reply.ping)
        for word in words[:3] if "hang" in script else words:
            self.pause(TICK if "slow" in script else 0)
            self.write(reply.delta(word))
        if "hang" in script:
            self.stall()
        self.end(reply.closing())

    def answer(self, reply: Reply, words: list[str], script: dict[str, str]) -> None:
        text = json.dumps(reply.whole("".join(words)))
        self.pause(TICK * len(words) if "slow" in script else 0)
        self.begin(200, "application/json")
        if "pings" in script:
            self.stall(ping="\n")
        if "hang" in script:
            self.write(text[:20])
            self.stall()
        self.end(text)

    def fail(self, status: int) -> None:
        self.begin(status, "application/json")
        error = {"type": "api_error", "message": f"HTTP {status} from the example model"}
        self.end(json.dumps({"type": "error", "error": error}))

    def begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def write(self, text: str) -> None:
        self.write_chunk(text.encode())

    def write_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self, text: str) -> None:
        self.write(text)
        self.write_chunk(b"")

    def pause(self, seconds: float) -> None:
        """Sleep, but give up if the client leaves or the server closes."""
        if seconds and select.select([self.connection], [], [], seconds)[0]:
            raise ConnectionAbortedError

    def stall(self, ping: str | None = None) -> NoReturn:
        """Never finish this reply."""
        self.server.record_stall()
        while True:
            if ping:
                self.write(ping)
            self.pause(TICK)


class ModelServer(ThreadingHTTPServer):
    """Serves from a thread inside `with`. `requests` lists what it has been asked."""

    request_queue_size = 256

    def __init__(self, port: int = 0, handler: type[Handler] = Handler) -> None:
        super().__init__(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"  # for Anthropic clients
        self.base_url = f"{self.url}/v1"  # for OpenAI clients
        self.requests: list[Request] = []
        self.stalls = 0
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._connections: set[socket.socket] = set()

    def wait_for_stalls(self, count: int = 1, timeout: float = 30) -> None:
        """Block until `count` requests in all have reached their hang, silence or pings."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.stalls >= count, timeout):
                raise TimeoutError(f"{self.stalls} of {count} requests stalled in {timeout} s")

    def record(self, request: Request) -> int:
        self.requests.append(request)
        return next(self._numbers)

    def record_stall(self) -> None:
        with self._changed:
            self.stalls += 1
            self._changed.notify_all()

    def process_request(self, request: Any, client_address: tuple[str, int]) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        with self._changed:
            self._connections.discard(request)
            self._changed.notify_all()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        with self._changed:
            self._changed.wait_for(lambda: not self._connections, 5)
        self.server_close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    with ModelServer(parser.parse_args().port) as server, contextlib.suppress(KeyboardInterrupt):
        print(server.base_url, flush=True)
        threading.Event().wait()
