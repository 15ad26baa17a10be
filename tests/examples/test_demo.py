import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_shows_a_long_reply_and_two_explained_timeouts(tmp_path):
    ours = ("STALLWATCH_", "HERMES_", "TASK_TIMEOUT_", "AGENT_CHECK_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-W", "error", DEMO]
    demo = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, "")

    heading, *chat = demo.stdout.split("\n\n")
    assert heading == "The idle limit is 2 s."
    for line in "\n".join(chat).splitlines():
        assert line.startswith(("you> ", "bot> ", "     ")), line
    slow, hung, stuck = (" ".join(exchange.split()) for exchange in chat)

    assert "Still working" in slow
    assert slow.endswith("58 59 done.")
    for message in (hung, stuck):
        assert "timed out after 2 s" in message
        assert "iteration 1/90" in message
        assert "agent.idle_timeout in config.yaml" in message
    assert "waiting for the model" in hung
    assert 'tool "web_search"' in stuck
