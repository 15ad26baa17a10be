"""The paced model server, with the APIs of Gemini, Ollama and Bedrock, and some ordinary pages.

A model's prompt is scripted as in examples/model_server.py. So is a GET, by its query: `/page?slow`
answers like `model:slow`, in plain text, and `/events?slow` in OpenAI's format.
"""

import json
import re
import struct
import zlib

from examples.model_server import REPLY, WORD, OpenAI, Request
from tests.integrations.servers import PacedHandler


class Plain:
    content_type = "text/plain"

    @property
    def ping(self):
        return self.delta("")

    def opening(self):
        return self.ping

    def delta(self, text):
        return text or " "

    def closing(self):
        return self.ping


class Gemini(Plain):
    content_type = "text/event-stream"

    def delta(self, text, **more):
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, **more}
        return f"data: {json.dumps({'candidates': [candidate]})}\r\n\r\n"

    def closing(self):
        return self.delta("", finishReason="STOP")


class Ollama(Plain):
    content_type = "application/x-ndjson"

    def delta(self, text, done=False):
        message = {"role": "assistant", "content": text}
        return json.dumps({"model": "m", "message": message, "done": done}) + "\n"

    def closing(self):
        return self.delta("", done=True)


class Bedrock(Plain):
    content_type = "application/vnd.amazon.eventstream"

    def frame(self, kind, **fields):
        values = {
            ":event-type": kind,
            ":content-type": "application/json",
            ":message-type": "event",
        }
        headers = b"".join(
            bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for name, value in values.items()
        )
        payload = json.dumps(fields).encode()
        frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        return frame + struct.pack(">I", zlib.crc32(frame))

    def opening(self):
        return self.frame("messageStart", role="assistant")

    def delta(self, text):
        return self.frame("contentBlockDelta", contentBlockIndex=0, delta={"text": text})

    def closing(self):
        return self.frame("messageStop", stopReason="end_turn")


APIS = {":streamGenerateContent": Gemini(), "/api/chat": Ollama(), "/converse-stream": Bedrock()}


class ServicesHandler(PacedHandler):
    content_type = None

    def do_POST(self):
        reply = next((api for end, api in APIS.items() if end in self.path), None)
        if reply is None:
            self.content_type = None
            return super().do_POST()
        return self.reply(reply, self.rfile.read(int(self.headers["Content-Length"])).decode())

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path.endswith("/download"):
            return self.download()
        reply = OpenAI(1, "m", None) if path.endswith("/events") else Plain()
        return self.reply(reply, f"model:{query}")

    def download(self):
        """A megabyte for each tick, and after nine the end."""
        self.server.record(Request(self.path, {}, "", self.client_address))
        self.send_response(200)
        self.send_header("Content-Length", str(9 * 1_100_000))
        self.end_headers()
        for _ in range(9):
            self.pause(1)
            self.wfile.write(bytes(1_100_000))

    def reply(self, reply, prompt):
        self.server.record(Request(self.path, {}, prompt, self.client_address))
        script = dict(WORD.findall(prompt))
        words = re.findall(r"\S+\s*", REPLY)
        if "slow" in script:
            words = [f"{n} " for n in range(1, round(float(script["slow"] or 1) * 10))] + ["done."]
        if "silent" in script:
            self.stall()
        self.content_type = getattr(reply, "content_type", None)
        self.stream(reply, words, script)

    def begin(self, status, content_type):
        super().begin(status, self.content_type or content_type)
