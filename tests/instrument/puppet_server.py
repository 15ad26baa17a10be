"""A model server whose every request does only what the test tells it."""

import queue

from examples.model_server import Handler
from tests.instrument.services import ServicesHandler
from tests.integrations.servers import PacedServer


class Line:
    """One request. Its steps are "headers", "ping", "word", "end", "drop", a status, or bytes.

    A tuple of a status, a content type and some text is a whole reply.
    """

    def __init__(self, name):
        self.name, self.steps = name, queue.SimpleQueue()
        self.is_open, self.done = True, 0

    def do(self, *steps):
        for step in steps:
            self.steps.put(step)

    def answer(self):
        self.do("word", "word", "end")

    @property
    def reply(self):
        return f"{self.name} {self.name} "


class PuppetHandler(ServicesHandler):
    cookie = None

    def end_headers(self):
        if self.cookie:
            self.send_header("Set-Cookie", self.cookie)
        super().end_headers()

    def stream(self, reply, words, script):
        lines = self.server.lines
        lines.append(line := Line(f"r{len(lines) + 1}"))
        self.cookie = f"line={line.name}; Path=/" if self.server.sets_cookies else None
        try:
            self.obey(line, reply)
        finally:
            line.is_open = False

    def obey(self, line, reply):
        has_begun = False
        while True:
            while line.steps.empty():
                Handler.pause(self, 0.002)  # It raises if the client has left.
            step = line.steps.get()
            if step == "drop":
                raise ConnectionAbortedError
            if isinstance(step, int):
                return self.fail(step)
            if isinstance(step, tuple):
                self.begin(*step[:2])
                return self.end(step[2])
            if not has_begun:
                has_begun = True
                self.begin(200, "text/event-stream")
                self.write(reply.opening())
            if step == "end":
                return self.end(reply.closing())
            if step != "headers":
                known = {"ping": reply.ping, "word": reply.delta(f"{line.name} ")}
                self.write(known.get(step, step))
            line.done += 1


class PuppetServer(PacedServer):
    def __init__(self, authority=None):
        super().__init__(authority, PuppetHandler)
        self.lines, self.sets_cookies = [], False

    @property
    def is_idle(self):
        return not any(line.is_open for line in self.lines)
