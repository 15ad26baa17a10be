"""The changes that one layer makes to its library, and their undoing."""

import copy
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, SupportsIndex

import wrapt

from stallwatch._system.hook_faults import contain_faults

# Called as wrapt calls it: `hook(wrapped, instance, args, kwargs)`.
Hook = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class _Copyable:
    """wrapt's wrappers refuse to be copied or pickled, which the functions they stand for allow."""

    __wrapped__: Any

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (instance := getattr(self.__wrapped__, "__self__", None)) is None:
            return self
        return getattr(copy.deepcopy(instance, memo), self.__wrapped__.__name__)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        function = self.__wrapped__
        if inspect.ismethod(function):
            return function.__reduce__()
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)


class _BoundFunctionWrapper(_Copyable, wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    pass


class _FunctionWrapper(_Copyable, wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundFunctionWrapper


class Patches:
    """`active` is true from when the whole layer is in place until it is undone."""

    def __init__(self) -> None:
        self.active = False
        self._undo_steps: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, hook: Hook) -> None:
        """Have `hook` stand in for a function of a class or module. Raises if there is none."""
        is_inherited = name not in vars(owner)
        original = wrapt.resolve_path(owner, name)[2]
        wrapper = _FunctionWrapper(original, hook, lambda: self.active)

        def restore() -> None:
            # If someone has wrapped ours in turn, it stays where it is and passes calls through.
            if vars(owner).get(name) is not wrapper:
                return
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, wrapper.__wrapped__)

        setattr(owner, name, wrapper)
        self.on_undo(restore)

    def on_undo(self, step: Callable[[], object]) -> None:
        """Register the way to take back a change that is not a wrapper."""
        self._undo_steps.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo_steps:
            with contain_faults("undo"):
                self._undo_steps.pop()()
