import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
BROKEN_SDK = """
from httpx2 import AsyncClient as DefaultAsyncHttpxClient

class AsyncOpenAI(DefaultAsyncHttpxClient):
    def __init__(self, **options):
        super().__init__()
        self.chat = self.completions = self

    def stream(self, **request):
        raise ValueError("the SDK has changed")
"""


def run_demo(folder, **variables):
    command = [sys.executable, "-W", "error", DEMO]
    env = os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_an_agents_error_ends_the_demo_and_is_shown(tmp_path):
    (tmp_path / "openai.py").write_text(BROKEN_SDK)
    demo = run_demo(tmp_path, PYTHONPATH=str(tmp_path))
    assert demo.returncode == 1
    assert "ValueError: the SDK has changed" in demo.stderr


def test_the_demo_shows_a_long_reply_two_timeouts_a_retry_and_a_loop(tmp_path):
    demo = run_demo(tmp_path)
    assert (demo.returncode, demo.stderr) == (0, "")

    heading, *chat = demo.stdout.split("\n\n")
    assert heading == "The idle limit is 2 s."
    for line in "\n".join(chat).splitlines():
        assert line.startswith(("you> ", "bot> ", "     ")), line
    slow, hung, stuck, retried, loop = (" ".join(exchange.split()) for exchange in chat)

    assert "Still working" in slow
    assert slow.endswith("58 59 done.")
    for message in (hung, stuck):
        assert "timed out after 2 s" in message
        assert "iteration 1/90" in message
        assert "agent.idle_timeout in config.yaml" in message
    assert "waiting for the model" in hung
    assert 'a tool that the model asked for: "web_search"' in stuck
    assert "the second request answered" in retried
    assert retried.endswith("All is well.")
    assert '"web_search" (10 in a row)' in loop
