"""Imports: a first turn that is loading a large package is working."""

import sys
from types import ModuleType

from stallwatch._patching import Patches, contain_faults, in_run


def install(module: ModuleType, patches: Patches) -> None:
    sys.meta_path.insert(0, listener := _Listener())
    patches.on_undo(lambda: sys.meta_path.remove(listener))


class _Listener:
    """It is asked for each module that is not loaded yet, and finds none."""

    def __init__(self) -> None:
        self._asked: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Some libraries look for a missing module on every call.
        if name not in self._asked and (tracker := in_run()) is not None:
            self._asked.add(name)
            with contain_faults("imports"):
                tracker.loaded_module()
