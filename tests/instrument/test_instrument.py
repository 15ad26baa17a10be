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

    def register(*names, oldest="1.0", version="1.2"):
        if version:
            (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setattr(_hooks, "OLDEST", {name: (name, oldest)})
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


@pytest.mark.parametrize("version", ["1.9", "1.9.12", "0.11rc1"])
def test_an_older_version_is_left_alone_and_logged_once(library, logs, version):
    module = library("send", oldest="1.10", version=version)()
    stallwatch.instrument()()
    stallwatch.instrument()
    assert module.Client().send() == "sent"
    (line,) = logs
    assert line["event"] == "stallwatch.not_instrumented"
    assert (line["library"], line["version"], line["oldest"]) == (module.__name__, version, "1.10")


@pytest.mark.parametrize("version", ["1.10", "1.10.0", "1.11.dev3+g1a", "10.0", None])
def test_the_oldest_version_a_later_one_and_an_unknown_one_are_heard(library, logs, version):
    module = library("send", oldest="1.10", version=version)()
    stallwatch.instrument()
    assert module.Client().send() == "heard sent"
    assert logs == []


def test_every_hooked_library_has_an_oldest_version():
    packages = {module.partition(".")[0] for module in _hooks.HOOKS}
    assert packages - sys.stdlib_module_names == _hooks.OLDEST.keys()


def test_no_library_and_no_hook_of_one_is_imported():
    source = """
        import stallwatch
        print("wrapt" in sys.modules)
        stallwatch.instrument()
        from stallwatch._hooks import HOOKS
        ours = {"anyio", run.__module__, *sys.stdlib_module_names}
        for library, hook in HOOKS.items():
            if library.partition(".")[0] not in ours:
                assert library not in sys.modules, library
                assert f"stallwatch._hooks.{hook}" not in sys.modules, hook
    """
    assert run_script(source) == "False\n"
