"""The last release's own source, for tests of what must keep working beside it."""

import os
import subprocess

import pytest

from tests.support import ROOT

RELEASE = "3b7da43"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder to put in a process's PYTHONPATH. Without the history, it skips, or fails in CI."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "src"], capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"Cannot read commit {RELEASE}. A shallow clone needs: git fetch --unshallow")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
