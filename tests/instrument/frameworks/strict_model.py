"""A model server that is as strict about history as OpenAI's and Anthropic's.

To "use a b" it asks for the tools `a` and `b` at once, and to "stall" it says nothing. Any other
text is answered with "answer to" and that text.
"""

import json
from itertools import pairwise

from examples.model_server import OpenAI, Request, read_turn
from tests.integrations.servers import PacedHandler


def is_whole(messages):
    """Whether each call is followed at once by its one result."""
    open_calls = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in open_calls:
                return False
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            return False
        else:
            open_calls = [call["id"] for call in message.get("tool_calls") or ()]
    return not open_calls


class StrictHandler(PacedHandler):
    def accepts(self, messages):
        return is_whole(messages)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, results = read_turn(body["messages"])
        number = self.server.record(Request(self.path, body, prompt, self.client_address))
        if not self.accepts(body["messages"]):
            return self.fail(400)
        if prompt == "stall" or (results and prompt.endswith(" then stall")):
            self.stall()
        reply, words = OpenAI(number, "m", None), [f"answer to {prompt}"]
        if prompt.startswith("use ") and not results:
            calls = [
                {"index": index, "id": f"call_{number}_{index}", "type": "function"}
                | {"function": {"name": name, "arguments": "{}"}}
                for index, name in enumerate(prompt.removesuffix(" then stall").split()[1:])
            ]
            reply.call, reply.finish, words = {"tool_calls": calls}, "tool_calls", []
        return (self.stream if body.get("stream") else self.answer)(reply, words, {})


class AlternatingHandler(StrictHandler):
    """Like many chat templates, it also refuses a user message after another or after a result."""

    def accepts(self, messages):
        roles = pairwise(message["role"] for message in messages)
        return is_whole(messages) and {("user", "user"), ("tool", "user")}.isdisjoint(roles)


def tool_results(server):
    """Those in the last request."""
    messages = server.requests[-1].body["messages"]
    return [message["content"] for message in messages if message["role"] == "tool"]
