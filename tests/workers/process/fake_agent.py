"""A scripted agent: `fake_agent.py pi|acp|opencode SCRIPT [--session ID]`.

It notes every message and signal that it gets on standard error, one a line. The scripts:

    answer    some text, a tool, more text, and it settles
    hang      some text, then a tool that runs until the abort
    deaf      like hang, but it ignores the abort
    ask       asks a question, and answers with the reply that it got
    fail      the model's call fails
    crash     exits with status 3 in the middle
    linger    answers, then ignores the end of its input
    mute      never answers the handshake, though it writes
"""

import json
import os
import signal
import sys
import time

SESSION = sys.argv[sys.argv.index("--session") + 1] if "--session" in sys.argv else "new-session"


def note(text):
    os.write(2, f"{text}\n".encode())


def write(**message):
    print(json.dumps(message), flush=True)


def read():
    line = sys.stdin.readline()
    if not line:
        note("end of input")
        if SCRIPT == "linger":
            time.sleep(45)
        sys.exit(0)
    message = json.loads(line)
    note(message.get("type") or message.get("method") or "reply")
    return message


class Pi:
    def handshake(self):
        write(type="response", id=read()["id"], success=True, data={"sessionId": SESSION})
        request = read()
        write(type="response", id=request["id"], success=True, data={"disposition": "started"})
        write(type="turn_start")
        return request["message"]

    def say(self, text):
        write(type="message_update", assistantMessageEvent={"type": "text_delta", "delta": text})
        write(type="message_end", message={"role": "assistant", "stopReason": "stop"})

    def start_tool(self):
        write(type="tool_execution_start", toolCallId="c", toolName="bash", args={"x": "secret"})

    def end_tool(self):
        write(type="tool_execution_end", toolCallId="c", toolName="bash")

    def ask(self):
        write(type="extension_ui_request", id="q", method="confirm", title="Sure?")
        return read()

    def is_abort(self, message):
        return message["type"] == "abort"

    def fail(self):
        answer = {"role": "assistant", "stopReason": "error", "errorMessage": "no credit"}
        write(type="message_end", message=answer)
        self.settle()

    def settle(self, aborted=False):
        write(type="agent_settled", aborted=aborted)


class Acp:
    def handshake(self):
        agent = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
        write(id=read()["id"], result=agent)
        request = read()
        self.session = request["params"].get("sessionId", SESSION)
        if request["method"] == "session/load":
            self.say("Said in an earlier run.")
        write(id=request["id"], result={"sessionId": self.session})
        self.prompt = read()
        return self.prompt["params"]["prompt"][0]["text"]

    def update(self, kind, **fields):
        update = {"sessionUpdate": kind, **fields}
        write(method="session/update", params={"sessionId": self.session, "update": update})

    def say(self, text):
        self.update("agent_message_chunk", content={"type": "text", "text": text})

    def start_tool(self):
        self.update("tool_call", toolCallId="c", title="bash", rawInput={"x": "secret"})

    def end_tool(self):
        self.update("tool_call_update", toolCallId="c", status="completed")

    def ask(self):
        options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
        write(id=3, method="session/request_permission", params={"options": options})
        return read()

    def is_abort(self, message):
        return message["method"] == "session/cancel"

    def fail(self):
        write(id=self.prompt["id"], error={"code": -32603, "message": "no credit"})

    def settle(self, aborted=False):
        write(id=self.prompt["id"], result={"stopReason": "cancelled" if aborted else "end_turn"})


class Opencode:
    def handshake(self):
        self.part("step_start")
        return sys.stdin.read()

    def part(self, kind, **part):
        write(type=kind, sessionID=SESSION, part=part)

    def say(self, text):
        self.part("text", text=text)

    def start_tool(self):
        pass

    def end_tool(self):
        self.part("tool_use", tool="bash", callID="c")
        self.part("step_finish", reason="tool-calls")
        self.part("step_start")

    def fail(self):
        write(type="error", error={"name": "APIError", "data": {"message": "no credit"}})
        sys.exit(1)

    def settle(self):
        self.part("step_finish", reason="stop")


def terminated(*_):
    note("SIGTERM")
    os._exit(143)


def main(agent):
    signal.alarm(45)
    signal.signal(signal.SIGTERM, terminated)
    while SCRIPT == "mute":
        print("Loading", flush=True)
        agent.start_tool() if isinstance(agent, Pi) else write(method="session/update")
        note("loading")
        time.sleep(0.05)
    prompt = agent.handshake()
    if SCRIPT == "ask":
        agent.say(json.dumps(agent.ask()))
        agent.settle()
    elif SCRIPT == "fail":
        agent.fail()
    else:
        sys.stdout.buffer.write(b"not JSON \xff\xfe\n[1, 2]\n")
        agent.say(f"You said {prompt}.")
        agent.start_tool()
        if SCRIPT == "crash":
            note("out of memory")
            sys.exit(3)
        if SCRIPT in ("hang", "deaf"):
            while not agent.is_abort(read()) or SCRIPT == "deaf":
                pass
            agent.say("Stopped.")
            agent.settle(aborted=True)
        else:
            agent.end_tool()
            agent.say("Done.")
            agent.settle()
    while True:
        read()


if __name__ == "__main__":
    SCRIPT = sys.argv[2]
    main({"pi": Pi, "acp": Acp, "opencode": Opencode}[sys.argv[1]]())
