"""hermes-agent 0.19: import this before the gateway starts. Its config.yaml sets the limits."""

import os
from functools import partial

from gateway.run import GatewayRunner, get_hermes_home

from stallwatch import Settings, Supervisor, current, instrument


async def supervised(runner: GatewayRunner, **turn: object) -> object:
    # A queued follow-up is called from inside the turn before it, and so is a child run.
    run = await supervisor.run(partial(run_agent, runner, **turn), parent=current())
    return run.value if run.ok else {"final_response": run.message, "messages": [], "failed": True}


instrument()
supervisor = Supervisor(Settings.load(get_hermes_home() / "config.yaml"))
os.environ["HERMES_AGENT_TIMEOUT"] = "0"  # Hermes's own watchdog goes off, now that ours is set.
run_agent, GatewayRunner._run_agent = GatewayRunner._run_agent, supervised
