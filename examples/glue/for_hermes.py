"""hermes-agent 0.19: import this before the gateway starts. Its config.yaml sets the limits."""

import os
from functools import partial

from gateway.run import GatewayRunner, get_hermes_home

from stallwatch import Settings, Supervisor, current, instrument


async def supervised(runner: GatewayRunner, **turn: object) -> object:
    run = await supervisor.run(partial(run_agent, runner, **turn), parent=current())  # Turns nest.
    return run.value if run.ok else {"final_response": run.message, "messages": [], "failed": True}


instrument()
supervisor = Supervisor(settings := Settings.load(get_hermes_home() / "config.yaml"))
if not settings.observe_only:
    os.environ["HERMES_AGENT_TIMEOUT"] = "0"  # Our watchdog takes the place of Hermes's own.
run_agent, GatewayRunner._run_agent = GatewayRunner._run_agent, supervised
