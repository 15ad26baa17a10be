"""LangChain: each callback manager that is set up in a run gets the integration's handler."""

from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch.integrations._langchain_handler import HANDLER
from stallwatch.integrations._shared import working_for_run


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.CallbackManager, "configure", _configure)
    patches.wrap(module.AsyncCallbackManager, "configure", _configure)


def _configure(configure: Any, _: object, args: Any, kwargs: Any) -> Any:
    manager = configure(*args, **kwargs)  # Always a new one, so no manager of the user's changes.
    if working_for_run():
        with contain_faults("langchain"):
            manager.add_handler(HANDLER)  # It adds no handler that it already has.
    return manager
