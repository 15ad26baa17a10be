"""The rows of the fault matrix: each fault's agent, and the best set-up against it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..peers import PEERS
from .agents import LIMIT, Forms, Scene, gil_holder, hung_thread, program, steady, swallower
from .model_agents import loop_blocker, looper, streaming, unreported

DEFAULT, CONFIGURED = "stallwatch", "stallwatch, configured"
COLUMNS = (DEFAULT, CONFIGURED, *(peer for peer in PEERS if peer != DEFAULT))

_ISOLATED = {"isolated": True, "interrupt_grace": 0}
_STEP_LIMITS = {"first_token_timeout": LIMIT, "call_idle_timeout": LIMIT}


class Fault(NamedTuple):
    agent: Callable[[Scene], Forms]
    options: Mapping[str, Mapping[str, Any]] = {}
    """The arguments of `Peer.make`, for each column that has a setting against this fault."""
    limit: float = LIMIT
    sdk_retries: int = 0
    """For the peers. Where a retry cannot help, it would only put their verdict off."""
    runs: int = 1
    signal: str | None = None
    """What the observer sends to the gateway once its runs are under way."""
    under_way: tuple[str, int] = ("*", 0)
    """The names of the marks that show them to be, and how many."""
    then_a_healthy_run: bool = False
    can_freeze: bool = False
    """Whether it can stop the gateway's loop, so that the cell says for how long it did."""

    def sdk_options(self, column: str) -> dict[str, Any]:
        """The peers have the SDK's own timeout to help them. stallwatch goes without."""
        if column in (DEFAULT, CONFIGURED):
            return {}
        if column == "Pebble" and not self.sdk_retries:
            return {}  # The SDK's error would race its own limit, and cannot leave its process.
        return {"timeout": LIMIT, "max_retries": self.sdk_retries}


FAULTS = {
    "A long healthy run": Fault(partial(steady, steps=60)),
    "An agent with no reporting": Fault(partial(unreported, prompt="model:slow=6")),
    "A hung stream": Fault(partial(streaming, prompt="model:hang")),
    "Pings only": Fault(partial(streaming, prompt="model:pings"), {CONFIGURED: _STEP_LIMITS}),
    "A stalled call that could be retried": Fault(
        partial(streaming, prompt="model:stall-once"),
        {CONFIGURED: _STEP_LIMITS, "LangGraph": {"limit": LIMIT, "attempts": 3}},
        limit=3 * LIMIT,
        sdk_retries=2,
    ),
    "A loop": Fault(
        looper, {CONFIGURED: {"repeat_limit": 10}, "LangGraph": {"recursion_limit": 11}}
    ),
    "A hung thread": Fault(hung_thread, {CONFIGURED: _ISOLATED}),
    "64 hung threads": Fault(
        hung_thread, {CONFIGURED: _ISOLATED}, runs=64, then_a_healthy_run=True
    ),
    "Swallowed cancellation": Fault(swallower, {CONFIGURED: _ISOLATED}),
    "A sync call that blocks the event loop": Fault(
        partial(loop_blocker, prompt="model:silent"), can_freeze=True
    ),
    "A blocking call that gets only pings": Fault(
        partial(loop_blocker, prompt="model:pings"), {CONFIGURED: _STEP_LIMITS}, can_freeze=True
    ),
    "A function that holds the GIL": Fault(gil_holder, {CONFIGURED: _ISOLATED}, can_freeze=True),
    "A suspended gateway": Fault(
        partial(steady, steps=8), runs=6, signal="SIGSTOP", under_way=("*", 6)
    ),
    "An escaped grandchild": Fault(program),
    "A killed gateway": Fault(program, signal="SIGKILL", under_way=("program*", 2)),
}
