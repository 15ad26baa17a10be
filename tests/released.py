"""The source of earlier releases, for tests of what must keep working beside them."""

import os
import subprocess

import pytest

from tests.support import ROOT

RELEASES = ["3b7da43", "1961c2f"]


@pytest.fixture(scope="session")
def released(request, tmp_path_factory):
    """A folder to put in a process's PYTHONPATH: the oldest release, unless a test names another.

    Without the history, it skips, or fails in CI.
    """
    commit = getattr(request, "param", RELEASES[0])
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"Cannot read commit {commit}. A shallow clone needs: git fetch --unshallow")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
