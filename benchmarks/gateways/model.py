"""A model server that plays the scripts, and refuses a history that a strict server would."""

import itertools
import json
import re
import time
from collections import Counter

from benchmarks.gateways.scripts import Reply, Scripts
from examples.model_server import Handler, Json, ModelServer, OpenAI, Tool

SCRIPT = re.compile(r"script:(\w+)")
LATENCY = 0.1
PACE = 0.5


def flaw_in(messages: list[Json]) -> str | None:
    """The first two rules are OpenAI's and Anthropic's. The third is many chat templates'."""
    open_calls: set[str] = set()
    previous = None
    for message in messages:
        role = message["role"]
        if role == "tool":
            if message.get("tool_call_id") not in open_calls:
                return "a tool result has no call"
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            break
        elif role == previous == "user":
            return "two user messages in a row"
        else:
            open_calls = {call["id"] for call in message.get("tool_calls") or ()}
        previous = role
    return "a tool call has no result" if open_calls else None


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def read_turn(messages: list[Json]) -> tuple[str, list[str]]:
    """The last script that the person named, and the tools' results since."""
    results: list[str] = []
    for message in reversed(messages):
        if message["role"] == "tool":
            results.insert(0, text_of(message))
        elif message["role"] == "user" and (names := SCRIPT.findall(text_of(message))):
            return names[-1], results
    return "", results


class StrictHandler(Handler):
    server: "StrictModel"

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.path.endswith("/chat/completions"):
            return self.fail(404)
        name, results = read_turn(body["messages"])
        if flaw := flaw_in(body["messages"]):
            self.server.refusals[name] = flaw
            return self.fail(400)
        self.server.calls[name] += 1
        is_first = self.server.calls[name] == 1
        # A host that has given up on a turn may ask for a summary, and offers no tools then.
        may_call = body.get("tools") and body.get("tool_choice") != "none"
        step = self.server.next_step(name, results) if may_call else None
        self.pause(LATENCY)
        reply = step if isinstance(step, Reply) else Reply()
        tool = None if isinstance(step, Reply) else step
        wire = OpenAI(next(self.server.numbers), body["model"], tool)
        ending = f"answer-to-{name} {reply.note}" if step else "I could not finish."
        if isinstance(step, Reply):
            self.server.answering_since.setdefault(name, time.monotonic())
        stall = reply.stall if is_first or reply.recurs else ""
        if stall == "headers":
            self.stall()
        if body.get("stream"):
            return self.stream_reply(wire, reply, "" if tool else ending, stall)
        self.pause(reply.thinks + reply.lasts)
        if stall == "midway":
            self.stall()
        self.begin(200, "application/json")
        return self.end(json.dumps(wire.whole("" if tool else ending)))

    def stream_reply(self, wire: OpenAI, reply: Reply, ending: str, stall: str) -> None:
        self.begin(200, "text/event-stream")
        if stall == "pings":
            self.stall(ping=wire.ping)
        self.pause(reply.thinks)
        self.write(wire.opening())
        if stall == "midway":
            self.write(wire.delta("The first half "))
            self.stall()
        for number in range(round(reply.lasts / PACE)):
            self.write(wire.delta(f"word{number} "))
            self.pause(PACE)
        self.end((wire.delta(ending) if ending else "") + wire.closing())


class StrictModel(ModelServer):
    """What it has seen is kept by the name of the script."""

    def __init__(self, scripts: Scripts) -> None:
        super().__init__(handler=StrictHandler)
        self.scripts = scripts
        self.numbers = itertools.count(1)
        self.calls = Counter[str]()
        self.refusals: dict[str, str] = {}
        self.answering_since: dict[str, float] = {}

    def next_step(self, name: str, results: list[str]) -> Tool | Reply:
        script = self.scripts.play(name)
        try:
            call = next(script)
            for result in results:
                call = script.send(result)
        except StopIteration as end:
            return end.value
        return call
