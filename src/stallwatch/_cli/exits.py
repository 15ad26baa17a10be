"""Exit statuses. Those of `run` and `continue` follow timeout(1)."""

FAILED = 1
USAGE = 2
TIMED_OUT = 124
OWN_FAILURE = 125
CANNOT_EXECUTE = 126
NOT_FOUND = 127


def signalled(number: int) -> int:
    return 128 + number


class Refusal(Exception):
    """A command cannot do what was asked. The text is one line for the operator."""
