"""The scripted model in the two formats that only Codex and Gemini CLI need, always streamed."""

import json
import re

from examples.model_server import REPLY, TICK, WORD, Handler, Request, read_tools


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


class Responses:
    def __init__(self, number, tool):
        self.id, self.text = f"resp_{number}", ""
        self.item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": []}
        if tool:
            self.item = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
            self.item |= {"name": tool[0], "arguments": json.dumps(tool[1])}

    @staticmethod
    def read_turn(body):
        results = 0
        for item in reversed(body["input"]):
            results += item.get("type") == "function_call_output"
            if item.get("role") == "user":
                return "\n".join(part.get("text", "") for part in item["content"]), results
        return "", results

    def opening(self):
        created = _event("response.created", response={"id": self.id})
        return created + _event("response.output_item.added", item=self.item)

    def delta(self, text):
        self.text += text
        self.item["content"] = [{"type": "output_text", "text": self.text}]
        return _event("response.output_text.delta", item_id=self.item["id"], delta=text)

    def closing(self):
        done = _event("response.output_item.done", item=self.item)
        return done + _event("response.completed", response={"id": self.id})


class Gemini:
    def __init__(self, number, tool):
        self.last = {"functionCall": {"name": tool[0], "args": tool[1]}} if tool else {"text": ""}

    @staticmethod
    def read_turn(body):
        results = 0
        for content in reversed(body["contents"]):
            if any("functionResponse" in part for part in content["parts"]):
                results += 1
            elif content["role"] == "user":
                return content["parts"][-1].get("text", ""), results
        return "", results

    def _chunk(self, part, **more):
        candidate = {"content": {"role": "model", "parts": [part]}, **more}
        return f"data: {json.dumps({'candidates': [candidate]})}\n\n"

    def opening(self):
        return self._chunk({"text": ""})

    def delta(self, text):
        return self._chunk({"text": text})

    def closing(self):
        return self._chunk(self.last, finishReason="STOP")


class EveryDialect(Handler):
    def do_POST(self):
        if self.path.endswith("/responses"):
            dialect = Responses
        elif ":streamGenerateContent" in self.path:
            dialect = Gemini
        else:
            return super().do_POST()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, results = dialect.read_turn(body)
        number = self.server.record(Request(self.path, body, prompt, self.client_address))
        tool = next(iter(read_tools(prompt)[results:]), None)
        script = {} if tool else dict(WORD.findall(prompt))
        words = [] if tool else re.findall(r"\S+\s*", REPLY)
        if "error" in script:
            return self.fail(int(script["error"]))
        if "slow" in script:
            words = ["word "] * round(float(script["slow"]) / TICK)
        return self.stream(dialect(number, tool), words, script)
