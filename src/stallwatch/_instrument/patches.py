"""The changes that one layer makes to its library, and their undoing."""

from collections.abc import Callable
from typing import Any

import wrapt

from stallwatch._system.hook_faults import contain_faults

# Called as wrapt calls it: `hook(wrapped, instance, args, kwargs)`.
Hook = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Patches:
    """`active` is true from when the whole layer is in place until it is undone."""

    def __init__(self) -> None:
        self.active = False
        self._undo_steps: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, hook: Hook) -> None:
        """Have `hook` stand in for a function of a class or module. Raises if there is none."""
        is_inherited = name not in vars(owner)
        original = wrapt.resolve_path(owner, name)[2]
        wrapper = wrapt.FunctionWrapper(original, hook, lambda: self.active)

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
