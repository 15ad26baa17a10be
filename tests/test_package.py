"""The package as a user meets it: its names, its import, its types and its README."""

import ast
import re
import subprocess
import sys

import stallwatch
from tests.support import ROOT, run_script

LAYERS = ["_core", "_config", "_workers", "_store", "_runtime", "_cli"]
SOURCE = ROOT / "src" / "stallwatch"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_public_names_are_these():
    names = """
        Activity Command CommandResult ConfigError Event Interrupted Lease Limits Liveness Outcome
        Reason Run RunError SessionBusy SessionRecord Settings State Supervisor Tracker current
        instrument
    """
    assert stallwatch.__all__ == names.split()
    visible = {name for name in vars(stallwatch) if not name.startswith("_")}
    assert visible - {"integrations", "testing"} == set(stallwatch.__all__)


def test_importing_starts_nothing_and_reads_no_setting(monkeypatch):
    monkeypatch.setenv("STALLWATCH_IDLE_TIMEOUT", "not a duration")
    source = """
        import structlog
        heavy = {"psutil", "redis", "sqlite3"} & set(sys.modules)
        print(threading.active_count(), structlog.is_configured(), heavy)
    """
    assert run_script(source) == "1 False set()\n"


def test_each_package_imports_only_those_before_it():
    for index, layer in enumerate(LAYERS):
        for path in (SOURCE / layer).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            imported = {
                n.module.split(".")[0] for n in nodes if getattr(n, "level", 0) and n.module
            }
            assert not imported & set(LAYERS[index + 1 :]), path


def test_the_public_types_hold():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/typing/public_api.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_quickstart_prints_what_the_readme_says():
    command = [sys.executable, "-c", blocks("README.md", "python")[0]]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    output = re.sub(r"activity [\d.]+ s ago", "activity 1 s ago", output)
    assert set(blocks("README.md", "text")[0].splitlines()) <= set(output.splitlines())
    assert "stallwatch.timed_out" in output


async def test_the_guides_own_test_passes():
    (source,) = [block for block in blocks("docs/guide.md", "python") if "ManualClock" in block]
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
