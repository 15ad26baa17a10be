"""The arguments of `run`, `start` and `lock`, and what is said when one is wrong."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, get_args

from stallwatch._config import Messages
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Event
from stallwatch._sessions.lock import Lease
from stallwatch._sessions.waiter import IfBusy
from stallwatch._tracking.tracker import Tracker

_IF_BUSY = get_args(IfBusy)


class RunOptions(TypedDict, total=False):
    session: str | Lease | None
    limits: Limits | None
    notify: Callable[[Event], object] | None
    if_busy: IfBusy
    parent: Tracker | None
    metadata: Mapping[str, Any] | None
    messages: Messages


def check_names(method: str, options: Mapping[str, object]) -> None:
    """The options are spelled out once, above, so no signature refuses a wrong one."""
    for name in options:
        if name not in RunOptions.__annotations__:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")


def session_name(session: object) -> str:
    if isinstance(session, str):
        return session
    if isinstance(session, Lease):
        return session.session
    raise TypeError(f"session must be a str or a lease, not {type(session).__name__}")


def check_if_busy(if_busy: object) -> None:
    if if_busy not in _IF_BUSY:
        raise ValueError(f"if_busy must be 'queue', 'reject' or 'replace', not {if_busy!r}")


def check_options(options: Mapping[str, object]) -> None:
    check_if_busy(options.get("if_busy", "queue"))
    limits, notify, parent, metadata = map(options.get, ("limits", "notify", "parent", "metadata"))
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
    if notify is not None and not callable(notify):
        raise TypeError(f"notify must be callable, not {type(notify).__name__}")
    if parent is not None and not isinstance(parent, Tracker):
        raise TypeError(f"parent must be current() of the parent run, not {type(parent).__name__}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
