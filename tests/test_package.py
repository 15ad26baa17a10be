"""The package as a user meets it: its names, its import, its types and its README."""

import ast
import re
import subprocess
import sys

import pytest

import stallwatch
from examples.model_server import ModelServer
from tests.support import ROOT, run_script

SOURCE = ROOT / "src" / "stallwatch"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_public_names_are_these():
    names = """
        Activity BlockingSupervisor
        Command CommandResult ConfigError Event Interrupted Isolated Lease Limits Liveness Outcome
        Reason Run RunError SessionBusy SessionRecord Settings Span Stalled State Stats Stream
        Supervisor Tracker current instrument
    """
    assert stallwatch.__all__ == names.split()
    visible = {name for name in dir(stallwatch) if not name.startswith("_")}
    assert visible - {"integrations", "testing"} == set(stallwatch.__all__)


def test_importing_starts_nothing_and_reads_no_setting(monkeypatch):
    monkeypatch.setenv("STALLWATCH_IDLE_TIMEOUT", "not a duration")
    source = """
        import structlog
        heavy = {"psutil", "redis", "sqlite3"} & set(sys.modules)
        print(threading.active_count(), structlog.is_configured(), heavy)
    """
    assert run_script(source) == "1 False set()\n"


def test_reporting_activity_loads_none_of_the_heavy_libraries():
    source = """
import sys
from stallwatch import Interrupted, Tracker, current
with current().tool("build", quiet_for="1h"):
    current().touch()
print({"pydantic", "structlog", "yaml", "anyio", "psutil"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"


def test_a_name_that_is_not_ours_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Superviser"):
        _ = stallwatch.Superviser


@pytest.mark.parametrize(
    ("plumbing", "home"),
    [(r"Thread\(target|call_soon_threadsafe", "threads.py"), (r"get_logger\(", "log.py")],
)
def test_threads_posts_and_the_log_each_have_one_way_in(plumbing, home):
    users = [path for path in SOURCE.rglob("*.py") if re.search(plumbing, path.read_text())]
    assert users == [SOURCE / "_system" / home]


def test_no_module_uses_the_private_members_of_another():
    """A member that no module of ours defines is an outside library's, and is not counted."""
    defined, used = {}, {}
    for path in SOURCE.rglob("*.py"):
        ours, theirs = defined.setdefault(path, set()), used.setdefault(path, set())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.add(node.id)
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                (ours if is_own else theirs).add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                theirs.update(alias.name for alias in node.names)
    private = {name for names in defined.values() for name in names if re.match("_[^_]", name)}
    private -= {"_replace", "_asdict", "_make"}  # These are public members of a named tuple.
    wrap_libraries = {"_hooks"}  # Whose members may be named like ours.
    found = {
        (path.name, name)
        for path in used
        for name in (used[path] - defined[path]) & private
        if wrap_libraries.isdisjoint(path.parts)
    }
    assert found == set()


def test_the_public_types_hold():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/typing/public_api.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_quickstart_prints_what_the_readme_says(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (prompts,) = re.findall(r"python quickstart.py (.*)", "".join(blocks("README.md", "sh")))
    command = [sys.executable, "-c", blocks("README.md", "python")[0], *prompts.split()]
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    output = re.sub(r"activity [\d.]+ s ago", "activity 2.2 s ago", done.stdout)
    assert output.replace(" \n", "\n") == blocks("README.md", "text")[0]
    assert "stallwatch.timed_out" in done.stderr


async def test_the_manuals_own_test_passes():
    (source,) = [block for block in blocks("docs/runs.md", "python") if "ManualClock" in block]
    exec("import asyncio\nfrom stallwatch import *\n" + source, names := {})
    assert await names["test_a_stuck_agent_is_explained"]() is None


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, (page, anchor)
