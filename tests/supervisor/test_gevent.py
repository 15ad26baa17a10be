"""A `BlockingSupervisor` under real gevent, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")

STOPPED_AND_FOUND = ["timed_out", "exited", True]


@pytest.mark.parametrize("patched", ["first", "late"])
def test_chats_end_under_gevent_as_they_do_without_it(patched):
    pytest.importorskip("urllib3")
    host = [sys.executable, Path(__file__).with_name("gevent_host.py"), patched]
    done = subprocess.run(host, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {
        "in_thread": True,
        "in_task": True,
        "with_own_loop": True,
        "with_own_greenlet": True,
        "never_waits": True,
        "sleeps": STOPPED_AND_FOUND,
        "reads": STOPPED_AND_FOUND,
        "reads_in_a_pool": STOPPED_AND_FOUND,
        "runs_a_program": STOPPED_AND_FOUND,
        "spawns": STOPPED_AND_FOUND,
        "notified": True,
        "streamed": [0, 1, 2],
        "command": "hi",
        "isolated": 10**6,
        "forked": [0, "cancelled"],
        "loops": [],
        "logged": ["cancelled", *5 * ["timed_out"]],
    }
