"""The exceptions that an agent or a setting can meet."""

from collections.abc import Iterator


class ConfigError(ValueError):
    """A setting, a limit or a config file cannot be used. The message says where and why."""


class Interrupted(BaseException):
    """Raised inside an agent whose run has been stopped.

    It is a `BaseException` so that an agent's `except Exception: retry` lets it through.
    """


class Stalled(TimeoutError):
    """Raised inside an agent when one model call or tool has been cut. The run goes on."""


def chain_of(error: BaseException | None, *, only_causes: bool = False) -> Iterator[BaseException]:
    """An error and all that led to it: causes first, then the members of groups, and contexts."""
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        waiting += [each.__cause__] if only_causes else [each.__context__, *members, each.__cause__]
