"""`instrument()` itself, on a small library and a hook that each test writes to disk."""

import functools
import importlib
import sys
import uuid

import pytest

import stallwatch
from stallwatch import _hooks
from tests.support import run_script

LIBRARY = """
__version__ = "1.2"

class Base:
    def close(self):
        return "closed"

class Client(Base):
    def send(self):
        return "sent"
"""
HOOK = """
def install(module, patches):
    for name in {names}:
        patches.wrap(module.Client, name, lambda call, _, args, kwargs: "heard " + call())
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Registers a hook that wraps the methods named. Gives a function that imports the library."""
    name = f"library_{uuid.uuid4().hex}"

    def register(*names):
        (tmp_path / f"{name}.py").write_text(LIBRARY)
        (tmp_path / f"{name}_hook.py").write_text(HOOK.format(names=names))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(_hooks, "__path__", [str(tmp_path)])
        monkeypatch.setattr(_hooks, "HOOKS", {name: f"{name}_hook"})
        return functools.partial(importlib.import_module, name)

    yield register
    stallwatch.instrument()()
    sys.modules.pop(name, None)


def test_a_client_that_was_made_earlier_is_heard(library):
    client = library("send")().Client()
    stallwatch.instrument()
    assert client.send() == "heard sent"


def test_a_library_that_is_imported_later_is_heard(library):
    load = library("send")
    stallwatch.instrument()
    assert load().Client().send() == "heard sent"


def test_a_second_call_changes_nothing(library):
    client = library("send")().Client()
    stallwatch.instrument()
    stallwatch.instrument()
    assert client.send() == "heard sent"


def test_undo_restores_own_and_inherited_methods(library):
    module = library("send", "close")()
    before = dict(vars(module.Client))
    stallwatch.instrument()()
    assert vars(module.Client).keys() == before.keys()
    assert vars(module.Client)["send"] is before["send"]


def test_a_library_that_is_imported_after_undo_is_left_alone(library):
    load = library("send")
    stallwatch.instrument()()
    assert load().Client().send() == "sent"


def test_an_old_undo_leaves_a_later_call_in_force(library):
    load = library("send")
    undo = stallwatch.instrument()
    undo()
    stallwatch.instrument()
    undo()
    assert load().Client().send() == "heard sent"


def test_undo_keeps_a_wrapper_that_was_put_on_top(library):
    module = library("send")()
    undo = stallwatch.instrument()
    ours = module.Client.send
    module.Client.send = lambda self: "traced " + ours(self)
    undo()
    assert module.Client().send() == "traced sent"
    stallwatch.instrument()
    assert module.Client().send() == "heard traced sent"


def test_a_version_that_cannot_be_hooked_is_left_alone_and_logged_once(library, logs):
    module = library("send", "missing")()
    send = vars(module.Client)["send"]
    stallwatch.instrument()()
    stallwatch.instrument()
    assert vars(module.Client)["send"] is send
    (line,) = logs
    assert line["event"] == "stallwatch.not_instrumented"
    assert line["version"] == "1.2"


def test_no_library_and_no_hook_of_one_is_imported():
    source = """
        import stallwatch
        print("wrapt" in sys.modules)
        stallwatch.instrument()
        from stallwatch._hooks import HOOKS
        ours = {"anyio", *sys.stdlib_module_names}
        for library, hook in HOOKS.items():
            if library.partition(".")[0] not in ours:
                assert library not in sys.modules, library
                assert f"stallwatch._hooks.{hook}" not in sys.modules, hook
    """
    assert run_script(source) == "False\n"
