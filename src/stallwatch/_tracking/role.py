"""What the code that has a run's tracker is to that run."""

import enum
from contextvars import ContextVar


class Role(enum.Enum):
    """It decides which of the code's work counts for the run, and how that work is stopped."""

    # The agent's own task or thread. It may be stopped with `Interrupted`.
    AGENT = enum.auto()
    # A pool's job, which works for the run in a thread that will go on to serve others.
    JOB = enum.auto()
    # A plain thread that the run started. It may be a library's worker that serves other runs, so
    # it never gets `Interrupted`, and is outside any run once this one is interrupted or over.
    THREAD = enum.auto()


# Whoever sets the current tracker sets this too: a run that a job starts is an agent again.
# Only `current_role` can tell a job from the agent.
ROLE: ContextVar[Role] = ContextVar("stallwatch.role", default=Role.AGENT)
