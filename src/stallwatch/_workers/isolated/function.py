"""An agent that is a Python function in a process of its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from stallwatch._core.text import one_line

F_co = TypeVar("F_co", bound=Callable[..., Any], covariant=True)

PROTOCOL = "isolated"
"""What its record has in place of a command's protocol. No release can run that as a command."""

PREPARATIONS: set[Callable[[], object]] = set()
"""What each new interpreter calls first, in order to be set up as the gateway is."""


@dataclass(frozen=True)
class Isolated(Generic[F_co]):
    """An agent that calls `function`, sync or async, in a fresh interpreter that can be killed.

    The function, its arguments and its value or exception travel by cloudpickle. One `Isolated`
    can be run any number of times.
    """

    function: F_co

    def __post_init__(self) -> None:
        function = self.function
        if inspect.iscoroutine(function):
            function.close()
            raise TypeError("pass run(Isolated(function), *args), not Isolated(function(*args))")
        if not callable(function):
            raise TypeError(f"Isolated needs a callable, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator function cannot be isolated; return a list of its items")


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    named = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    return one_line(getattr(named, "__name__", "function"))
