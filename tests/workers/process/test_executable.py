"""Programs that the system cannot start by itself."""

import errno

import pytest

from stallwatch import Command
from stallwatch._workers.process.executable import batch_line


def install(path, content=b""):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755)


@pytest.mark.parametrize("missing", [[], ["keeper"]])
@pytest.mark.parametrize("name", ["bin/tool", "tool"])
async def test_a_script_with_no_first_line_is_run_by_sh(make, inside, tmp_path, name, missing):
    inside.do_without(*missing)
    install(tmp_path / "bin/tool", b'printf %s "$1"')
    install(tmp_path / "later/tool", b"#!/bin/sh\necho the wrong one")
    command = Command([name, "$HOME; x"], cwd=tmp_path, env={"PATH": "bin:later"})
    assert (await make(real_time=True).run(command)).value.text == "$HOME; x"


async def test_a_binary_for_another_system_is_not_given_to_sh(make, tmp_path):
    install(tmp_path / "tool", b"\x7fELF\0\0\0\necho oops")
    outcome = await make(real_time=True).run(Command([tmp_path / "tool"]))
    assert outcome.error.errno == errno.ENOEXEC


@pytest.fixture
def npm(tmp_path):
    install(tmp_path / "npm/pi")
    install(tmp_path / "npm/pi.cmd")
    return lambda *argv: batch_line(argv, None, {"PATH": str(tmp_path / "npm")})


@pytest.mark.parametrize("name", ["pi", "pi.cmd", "pi.cmd. "])
def test_a_batch_file_is_found_and_its_arguments_are_quoted(npm, tmp_path, name):
    line = npm(name, "--mode", "a & b|c", "", "d e\\")
    assert line.endswith(f' /c ""{tmp_path}/npm/pi.cmd" --mode "a & b|c" "" "d e\\\\""')


@pytest.mark.parametrize("word", ['" & calc', "%PATH%", "!PATH!", "one\ntwo", "one\rtwo"])
def test_an_argument_that_a_batch_file_would_act_on_is_refused(npm, word):
    with pytest.raises(OSError, match=r"argv\[1\] has"):
        npm("pi", word)


def test_an_exe_comes_before_a_batch_file_and_takes_any_text(npm, tmp_path):
    install(tmp_path / "npm/pi.exe")
    assert npm("pi", "100%") is None


def test_a_missing_batch_file_is_not_left_for_windows_to_find(npm):
    with pytest.raises(FileNotFoundError):
        npm("other.bat")
