"""A scripted agent: `fake_agent.py PROTOCOL SCRIPT [--session ID]`.

It notes every message and signal that it gets on standard error, one a line. The scripts:

    answer    some text, a tool, more text, and it settles
    hang      some text, then a tool that runs until the abort
    hide      like hang, but its work is of a kind that the program hides
    deaf      like hang, but it ignores the abort
    stuck     like deaf, and it outlives the end of its input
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

SESSION = sys.argv[-1] if sys.argv[-2:-1] in (["--session"], ["--resume"]) else "new-session"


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
    kind = message.get("request", {}).get("subtype") or message.get("type")
    note(kind or message.get("method") or "reply")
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

    def hide(self):
        write(type="compaction_start")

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

    def update(self, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        write(method="session/update", params={"sessionId": self.session, "update": update})

    def say(self, text):
        self.update("agent_message_chunk", content={"type": "text", "text": text})

    def start_tool(self):
        self.update("tool_call", toolCallId="c", title="bash", rawInput={"x": "secret"})

    def hide(self):
        self.update("tool_call", toolCallId="c", title="task", kind="think")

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


class Claude:
    def handshake(self):
        reply = {"subtype": "success", "request_id": read()["request_id"]}
        write(type="control_response", response=reply)
        prompt = read()["message"]["content"]
        write(type="system", subtype="init", session_id=SESSION)
        return prompt

    def say(self, text):
        delta = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
        write(type="stream_event", event={"type": "message_start", "message": {"id": "m"}})
        write(type="stream_event", event=delta)
        write(
            type="assistant",
            message={"id": "m", "model": "m", "content": [{"type": "text", "text": text}]},
        )
        write(type="stream_event", event={"type": "message_stop"})

    def start_tool(self):
        call = {"type": "tool_use", "id": "c", "name": "bash", "input": {"x": "secret"}}
        write(type="assistant", message={"id": "m", "model": "m", "content": [call]})

    def hide(self):
        write(type="system", subtype="task_started", task_id="t", task_type="local_agent")

    def end_tool(self):
        write(type="user", message={"content": [{"type": "tool_result", "tool_use_id": "c"}]})

    def ask(self):
        request = {"subtype": "can_use_tool", "tool_name": "bash", "input": {}}
        write(type="control_request", request_id="q", request=request)
        return read()["response"]["response"]

    def is_abort(self, message):
        return message["request"]["subtype"] == "interrupt"

    def fail(self):
        write(type="result", subtype="success", is_error=True, result="no credit")

    def settle(self, aborted=False):
        write(type="result", is_error=aborted)
        if os.environ.get("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS"):
            write(type="system", subtype="session_state_changed", state="idle")


class Codex:
    def handshake(self):
        write(id=read()["id"], result={})
        read()
        request = read()
        self.thread = request["params"].get("threadId", SESSION)
        write(id=request["id"], result={"thread": {"id": self.thread}})
        request = read()
        write(id=request["id"], result={"turn": {"id": "turn"}})
        return request["params"]["input"][0]["text"]

    def notify(self, method, **params):
        write(method=method, params={"threadId": self.thread, **params})

    def say(self, text):
        self.notify("item/agentMessage/delta", itemId="m", delta=text)
        self.notify("item/completed", item={"type": "agentMessage", "id": "m", "text": text})

    def start_tool(self):
        call = {"type": "mcpToolCall", "id": "c", "tool": "bash", "arguments": {"x": "secret"}}
        self.notify("item/started", item=call)

    def hide(self):
        self.notify("item/started", item={"type": "contextCompaction", "id": "c"})

    def end_tool(self):
        self.notify("item/completed", item={"type": "mcpToolCall", "id": "c"})

    def ask(self):
        write(id=0, method="item/commandExecution/requestApproval", params={})
        return read()

    def is_abort(self, message):
        return message["params"] == {"threadId": self.thread, "turnId": "turn"}

    def fail(self):
        self.notify("turn/completed", turn={"status": "failed", "error": {"message": "no credit"}})

    def settle(self, aborted=False):
        self.notify("turn/completed", turn={"status": "interrupted" if aborted else "completed"})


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
        if "CLAUDE_AGENT_SDK_VERSION" not in os.environ:  # The SDK fails on such lines.
            sys.stdout.buffer.write(b"not JSON \xff\xfe\n[1, 2]\n")
        agent.say(f"You said {prompt}.")
        agent.hide() if SCRIPT == "hide" else agent.start_tool()
        if SCRIPT == "crash":
            note("out of memory")
            sys.exit(3)
        if SCRIPT == "stuck":  # Its tool goes on whether or not the input has ended.
            time.sleep(45)
        if SCRIPT in ("hang", "hide", "deaf"):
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
    main(
        {"pi": Pi, "acp": Acp, "opencode": Opencode, "claude": Claude, "codex": Codex}[
            sys.argv[1]
        ]()
    )
