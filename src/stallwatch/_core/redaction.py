"""Keeping keys out of what we log, say and store.

A URL's login, query and fragment, and the command line in an error from `subprocess`, are known by
their shape, so they are found even in text that has been quoted or has come from another process.
The secrets of an environment have no shape, and are found by their value.

Text is redacted before it is shortened, since half of a secret can no longer be recognised. Each
pattern reads a character only a few times, whatever the text.
"""

import re
import subprocess
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar
from urllib.parse import quote, unquote

from stallwatch._core.errors import chain_of

E = TypeVar("E", bound=BaseException)

HIDDEN = "***"

_SHORTEST_SECRET = 6
"""A shorter value, such as `true` or `4096`, would be found all over ordinary text."""
_MOST_ARGUMENTS = 200
_REDACTED_TEXT = "_stallwatch_redacted_text"

_LOGIN = re.compile(r'://([^\s/?#"]*)@')
# What follows the colon is no port, so it is a password that was cut short or has a slash in it.
_BROKEN_LOGIN = re.compile(r'://[^\s/?#"@:\[]*+:(?!\d+\b|[\s/\'")])\S+')
_URL = re.compile(r"(://[^\s?#]*+[?#]?)(\S*)")
# Many errors quote only a URL's path and query, and some quote a query that has spaces in it.
_BARE_QUERY = re.compile(r"([?&])([\w.%\[\]-]++=\S*)")
_PUNCTUATION = "'\")]>,.:;"

_COMMAND = "Command '"
_COMMAND_END = re.compile("' (?:returned non-zero exit status|died with|timed out after) ")
_PROGRAM = re.compile(r"""[\[(]?(?:\w*Path\(|b(?=['"]))?['"]?([\w./\\:+-]++)(?![^\s'"])""")
_PROCESS_REPR = re.compile(
    r"""(CalledProcessError\(-?\d+, |TimeoutExpired\((?=b?[\[('"])|CompletedProcess\(args=|"""
    r"<Popen: returncode: [\w-]+ args: ).*"
)

_SIGNS = ("://", "?", "&", _COMMAND, "Error(", "Expired(", "Process(", "<Popen")
"""Each pattern above needs one of these. Most text has none, which is far quicker to find out."""

_SECRET_NAME = re.compile(
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|_pwd|_pat|credential|auth(?:orization)?|cookie"
    r"|webhook|header|signature)s?(?![a-z])",
    re.IGNORECASE,
)
_PAIR = re.compile(r"\b(\w++)=([^\s&;]+)")
_LONG_WORD = re.compile(r"[\w+-]{16,}")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """The text with no process's arguments, none of the secrets, and no URL's login or query."""
    if not secrets and not any(map(text.__contains__, _SIGNS)):
        return text
    text = without_secrets(_without_arguments(text), secrets)
    text = _LOGIN.sub(f"://{HIDDEN}@", text)
    text = _BROKEN_LOGIN.sub(f"://{HIDDEN}", text)
    return _BARE_QUERY.sub(_without_query, _URL.sub(_without_query, text))


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    # One secret can be a part of another, so the longest goes first.
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
        # The text may have been cut, or read, in the middle of one.
        last = text.rfind(secret[:_SHORTEST_SECRET], -len(secret))
        if last >= 0 and secret.startswith(text[last:]):
            text = text[:last] + HIDDEN
    return text


def secrets_in(environment: Mapping[str, str]) -> set[str]:
    """The secrets among these variables, in each way that a program is likely to spell them."""
    found = (secret for name, value in environment.items() for secret in _secrets_of(name, value))
    return _spellings(found)


def with_redacted_text(error: E, text: str) -> E:
    """Give an error the text to show in place of its own, wherever it is later raised or logged."""
    setattr(error, _REDACTED_TEXT, text)
    return error


def redacted_text(error: BaseException) -> str:
    return redacted(vars(error).get(_REDACTED_TEXT) or str(error))


def redacted_traceback(error: BaseException, secrets: Iterable[str]) -> str:
    text, secrets = "".join(traceback.format_exception(error)), set(secrets)
    for each in chain_of(error):
        if _REDACTED_TEXT in vars(each):
            text = text.replace(str(each), redacted_text(each))
        if isinstance(each, subprocess.CalledProcessError | subprocess.TimeoutExpired):
            # A note or another error may quote the arguments in words of its own.
            secrets |= _spellings(_arguments(getattr(each, "cmd", None)))
    return redacted(text, secrets)


def _without_query(found: re.Match[str]) -> str:
    """The punctuation at its end most likely belongs to the sentence around the URL."""
    address, rest = found.groups()
    query = rest.rstrip(_PUNCTUATION)
    return f"{address}{HIDDEN}{rest[len(query) :]}" if query else found[0]


def _without_arguments(text: str) -> str:
    pieces = text.split(_COMMAND)
    for index, piece in enumerate(pieces[1:], start=1):
        if end := _COMMAND_END.search(piece):
            rest = piece[end.start() :]
        elif piece.startswith(("[", "(")):  # The line was shortened before it came here.
            rest = "".join(piece.partition("\n")[1:])
        else:
            continue
        program = _PROGRAM.match(piece)
        pieces[index] = f"{program[1]} {HIDDEN}{rest}" if program else HIDDEN + rest
    return _PROCESS_REPR.sub(rf"\1{HIDDEN}", _COMMAND.join(pieces))


def _secrets_of(name: str, value: str) -> Iterator[str]:
    if _SECRET_NAME.search(name):
        yield from value.splitlines()
    for login in _LOGIN.findall(value):
        password = login.partition(":")[2] or login
        yield from (password, unquote(password))
    # These are the parts of a URL's query, or of a database's connection string.
    for key, part in _PAIR.findall(value):
        if _SECRET_NAME.search(key):
            yield from (part, unquote(part))
    # A key can be under any name. It has a long run of letters and digits, but so do some paths.
    for word in () if value.startswith("/") else _LONG_WORD.findall(value):
        if any(not (run.isalpha() or run.isdigit()) for run in _LONG_RUN.findall(word)):
            yield word


def _arguments(command: object) -> Iterator[str]:
    words = command if isinstance(command, list | tuple) else str(command).split()
    arguments = [str(word) for word in words[1 : _MOST_ARGUMENTS + 1]]
    yield " ".join(arguments)
    for argument in arguments:
        yield from (argument, argument.partition("=")[2])


def _spellings(values: Iterable[str]) -> set[str]:
    secrets = {value.strip() for value in values if len(value.strip()) >= _SHORTEST_SECRET}
    in_a_repr = {repr(secret)[1:-1] for secret in secrets}
    in_a_url = {quote(secret, safe="", errors="replace") for secret in secrets}
    return secrets | in_a_repr | in_a_url
