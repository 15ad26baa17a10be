"""Work that a program shows nothing of: a subagent, or the compaction of a conversation."""

import pytest

from stallwatch import Limits, Supervisor
from stallwatch.testing import ManualClock
from tests.support import until
from tests.workers.process.support import fake


@pytest.mark.parametrize(
    ("protocol", "name", "quiet_tools", "minutes"),
    [
        ("pi", "compaction", None, 40),
        ("codex", "compaction", None, 40),
        ("acp", "task", None, 40),
        ("claude", "Agent", None, 40),
        ("acp", "task", "task=55m", 55),
        ("pi", "compaction", "compaction=25m", 25),
    ],
)
async def test_it_has_four_idle_limits_or_what_quiet_tools_says(
    protocol, name, quiet_tools, minutes
):
    clock, limits = ManualClock(), Limits(idle_timeout="10m", quiet_tools=quiet_tools)
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(fake(protocol, "hide"), limits=limits)
        await until(lambda: started.activity.current_tool)
        await clock.advance(minutes * 60 - 1)
        assert started.state == "running"
        await clock.advance(2)
        outcome = await started.wait()
    assert outcome.reason == "idle"
    assert f'"{name}"' in outcome.message
    assert "hides that work" in outcome.message
    assert "quiet_tools" in outcome.message
