"""hermes-agent: each turn in a run is reported, as inside the integration's `with` block."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.tracker import caller_context
from stallwatch.integrations._shared import working_for_run
from stallwatch.integrations.hermes import reported_turn


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__ == "tools.async_delegation":
        for name in ("dispatch_async_delegation", "dispatch_async_delegation_batch"):
            patches.wrap(module, name, _dispatch_outside_the_run)
        return
    # `AIAgent.run_conversation` looks this up for each turn. Its own module is `run_agent`, which
    # is also a likely name for a script of the user's.
    patches.wrap(module, "run_conversation", _run_conversation)


def _run_conversation(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    if working_for_run() is None:
        return run(*args, **kwargs)
    with ExitStack() as turn:
        with contain_faults("hermes"):
            if not _is_hermes_own(args[0]):
                turn.enter_context(reported_turn(args[0], stream=False))
        return run(*args, **kwargs)


def _dispatch_outside_the_run(dispatch: Any, _: object, args: Any, kwargs: Any) -> Any:
    """A background subagent outlives the turn. As a job of the run, it would be stopped with it."""
    return caller_context().run(dispatch, *args, **kwargs)


def _is_hermes_own(agent: object) -> bool:
    """Whether Hermes started this agent itself, with a copy of the turn's context.

    A subagent is heard through its parent for as long as the parent waits for it. In the
    background it outlives the turn, as a review does, so the run must not follow or stop it.
    """
    is_review = getattr(agent, "_memory_write_origin", None) == "background_review"
    return is_review or bool(getattr(agent, "_delegate_depth", 0))
