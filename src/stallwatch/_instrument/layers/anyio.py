"""anyio's worker threads, in which Starlette and Pydantic AI call sync code."""

from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._tracking.jobs import as_job
from stallwatch._tracking.tracker import NO_TRACKER, current


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.AsyncIOBackend, "run_sync_in_worker_thread", _run_sync)


def _run_sync(wrapped: Any, backend: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if current() is NO_TRACKER or not args:
        return wrapped(*args, **kwargs)
    return wrapped(as_job(args[0]), *args[1:], **kwargs)
