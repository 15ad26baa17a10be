"""What to execute for a program that the system cannot start by itself. It reads the disk."""

import errno
import os
import re
from collections.abc import Mapping, Sequence

_BATCH = (".cmd", ".bat")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:\\-]+", re.ASCII)
_ACTS_WITHIN_QUOTES = re.compile(r'["%!\x00-\x08\x0a-\x1f]')


def with_shell(argv: Sequence[str], cwd: str | None, env: Mapping[str, str]) -> Sequence[str]:
    """As execvp(3) does, have the shell run an executable text file that has no `#!` line."""
    for path in _places(argv[0], env):
        file = os.path.join(cwd or "", path)
        if os.path.isfile(file) and os.access(file, os.X_OK):
            return ["/bin/sh", "--", path, *argv[1:]] if _is_bare_script(file) else argv
    return argv


def batch_line(argv: Sequence[str], cwd: str | None, env: Mapping[str, str]) -> str | None:
    """The Windows command line for a batch file, such as npm installs. None for any other program.

    cmd.exe reads the arguments as code. Raises OSError for one that quotes would not keep as text.
    """
    if (path := _find_batch(argv[0], cwd, env)) is None:
        return None
    for index, word in enumerate([path, *argv[1:]]):
        if found := _ACTS_WITHIN_QUOTES.search(word):
            why = f"argv[{index}] has {found[0]!r}, which a batch file would not take as text"
            raise OSError(errno.EINVAL, why, argv[0])
    shell = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    words = " ".join([f'"{path}"', *map(_quoted, argv[1:])])
    return f'"{shell}" /d /v:off /s /c "{words}"'


def _places(name: str, env: Mapping[str, str]) -> list[str]:
    if os.path.dirname(name):
        return [name]
    return [os.path.join(folder, name) for folder in os.get_exec_path(env)]


def _is_bare_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return not re.match(rb"#![ \t]*\S", start) and b"\0" not in start.partition(b"\n")[0]


def _find_batch(name: str, cwd: str | None, env: Mapping[str, str]) -> str | None:
    env = {key.upper(): value for key, value in env.items()}
    name = name.rstrip(". ")  # Windows ignores these at the end of a file's name.
    is_batch = name.lower().endswith(_BATCH)
    # npm puts a shell script with no extension beside each batch file, so a bare name is not tried.
    endings = [""] if is_batch else [".com", ".exe", *_BATCH]
    for place in _places(name, env) + [name] * is_batch:
        for ending in endings:
            if os.path.isfile(path := os.path.join(cwd or "", place + ending)):
                return os.path.abspath(path) if path.lower().endswith(_BATCH) else None
    if is_batch:  # Windows might find it elsewhere, and would run it with no care for quotes.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return None


def _quoted(word: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(word):
        return word
    # To the program behind the batch file, a backslash would escape the closing quote.
    return '"' + word + "\\" * (len(word) - len(word.rstrip("\\"))) + '"'
