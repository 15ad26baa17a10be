"""An agent that is a program, and what it leaves."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from stallwatch._formats.protocols import PROTOCOLS


@dataclass(frozen=True, init=False)
class Command:
    """An agent that runs as a child process. One `Command` can be run any number of times.

    Args:
        argv: The program and its arguments, with its own mode flags. No shell is involved.
        protocol: How to talk to it: "plain", "pi", "acp", "opencode", "claude" or "codex".
        prompt: What to ask. With "plain" it is the program's standard input.
        resume: The `agent_session_id` of an earlier result, to continue that conversation.
        cwd: Its working directory.
        env: Its whole environment, as in `subprocess`. None inherits the gateway's.
        on_output: Called on the event loop with the agent's text as it arrives.
        terminal: With "plain", give it a pseudo-terminal for both outputs, so it does not buffer.
        watch: A path or several, relative to `cwd`. A file that changes under them is progress.
    """

    argv: tuple[str, ...]
    protocol: str
    prompt: str | None = field(repr=False)
    resume: str | None
    cwd: str | None
    env: Mapping[str, str] | None = field(repr=False, hash=False)
    on_output: Callable[[str], object] | None = field(repr=False, hash=False)
    terminal: bool
    watch: tuple[str, ...]

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        protocol: str = "plain",
        prompt: str | None = None,
        resume: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_output: Callable[[str], object] | None = None,
        terminal: bool = False,
        watch: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    ) -> None:
        if not isinstance(protocol, str) or protocol not in PROTOCOLS:
            raise ValueError(f"unknown protocol {protocol!r}; use one of {', '.join(PROTOCOLS)}")
        if prompt is not None and not isinstance(prompt, str):
            raise TypeError(f"prompt must be a str, not {type(prompt).__name__}")
        if on_output is not None and not callable(on_output):
            raise TypeError(f"on_output must be callable, not {type(on_output).__name__}")
        vars(self).update(
            argv=_argv(argv),
            protocol=protocol,
            prompt=prompt,
            resume=None if resume is None else _resume(resume, protocol),
            cwd=None if cwd is None else _word(cwd, "cwd"),
            env=None if env is None else _env(env),
            on_output=on_output,
            terminal=_terminal(terminal, protocol),
            watch=() if watch is None else _watch(watch),
        )


@dataclass(frozen=True, slots=True)
class CommandResult:
    """What a `Command` left: an outcome's `value`, or its `partial` if it did not complete."""

    text: str = ""
    """The agent's answer, or a plain program's standard output.

    Of a longer text it has the last 8 MB, after a first line that says so.
    """
    exit_code: int | None = None
    """Minus the signal's number if one ended it. None if it never ran or was not seen to end."""
    agent_session_id: str | None = None
    """The agent's own name for the conversation, to pass as `resume`."""
    stderr_tail: str = ""
    """The last 64 KB of its standard error."""


def _word(value: object, what: str) -> str:
    """Text that the operating system can take. Errors leave the value out: it may be a secret."""
    word = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(word, str):
        raise TypeError(f"{what} must be a str or a path, not {type(value).__name__}")
    if "\0" in word:
        raise ValueError(f"{what} must not contain a null character")
    return word


def _argv(argv: object) -> tuple[str, ...]:
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise TypeError(
            f'argv must be a list such as ["pi", "--mode", "rpc"], not {type(argv).__name__}; '
            "no shell is involved, and shlex.split() splits a command line"
        )
    words = tuple(_word(word, f"argv[{index}]") for index, word in enumerate(argv))
    if not words or not words[0]:
        raise ValueError("argv must begin with the program to run")
    return words


def _resume(resume: object, protocol: str) -> str:
    if not PROTOCOLS[protocol].resumes:
        raise ValueError(f"the {protocol} protocol has no session to resume")
    session = _word(resume, "resume")
    if not session or session.startswith("-"):  # It may become an argument.
        raise ValueError(f"resume must be an agent_session_id, not {session!r:.80}")
    return session


def _terminal(terminal: object, protocol: str) -> bool:
    if not isinstance(terminal, bool):
        raise TypeError(f"terminal must be True or False, not {type(terminal).__name__}")
    if terminal and protocol != "plain":
        raise ValueError(f"a terminal is only for the plain protocol; {protocol} talks over pipes")
    if terminal and not hasattr(os, "openpty"):
        raise ValueError("a terminal cannot be had: this system has no pseudo-terminals")
    return terminal


def _watch(watch: object) -> tuple[str, ...]:
    given = watch if isinstance(watch, Iterable) and not isinstance(watch, str | bytes) else [watch]
    paths = tuple(_word(path, "a path to watch") for path in given)
    if "" in paths:  # Most likely a variable that is not set.
        raise ValueError('a path to watch must not be empty; "." is the working directory')
    return paths


def _env(env: object) -> Mapping[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a mapping, not {type(env).__name__}")
    copy = {}
    for key, value in env.items():
        name = _word(key, "a name in env")
        if not name or "=" in name[1:]:  # Windows has names that begin with one.
            raise ValueError('a name in env must not be empty or contain "="')
        copy[name] = _word(value, f"env[{name!r}]")
    return MappingProxyType(copy)
