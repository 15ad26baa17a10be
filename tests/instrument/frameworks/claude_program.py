"""Takes turns as Claude Code does, which tests/agents checks. To "hang" it starts a tool."""

import json
import sys


def write(**message):
    print(json.dumps({"session_id": "s", **message}), flush=True)


def finish(subtype, text):
    counts = {"duration_ms": 1, "duration_api_ms": 1, "num_turns": 1}
    write(type="result", subtype=subtype, is_error=subtype != "success", result=text, **counts)


queued, is_busy = [], False
for line in map(json.loads, sys.stdin):
    if line["type"] == "user":
        queued.append(line["message"]["content"])
    else:
        response = {"subtype": "success", "request_id": line["request_id"], "response": {}}
        write(type="control_response", response=response)
        if line["request"].get("cancel_queued"):
            queued.clear()
        if line["request"]["subtype"] == "interrupt" and is_busy:
            finish("error_during_execution", "aborted")
            is_busy = False
    if queued and not is_busy:
        prompt, queued = " ".join(queued), []
        write(type="system", subtype="init")
        if is_busy := prompt == "hang":
            call = {"type": "tool_use", "id": "1", "name": "Bash", "input": {}}
            write(type="assistant", message={"id": "m", "model": "m", "content": [call]})
        else:
            finish("success", f"answer to {prompt}")
