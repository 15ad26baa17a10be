"""The OpenAI Agents SDK: in a run, the integration's hooks go around the caller's own."""

from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch.integrations._shared import working_for_run
from stallwatch.integrations.openai_agents import instrument


def install(module: ModuleType, patches: Patches) -> None:
    # Every way to run an agent, as a tool too, gets its hooks from this one function.
    patches.wrap(module, "validate_run_hooks", _validate)


def _validate(validate: Any, _: object, args: Any, kwargs: Any) -> Any:
    hooks = validate(*args, **kwargs)
    if working_for_run():
        with contain_faults("openai_agents"):
            hooks = instrument(hooks)
    return hooks
