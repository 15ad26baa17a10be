"""Text from agents and users, made safe to show."""

import re
import unicodedata

from stallwatch._core.redaction import redacted

_MOST_READ = 65_536
"""Of a text of any size only this much is redacted, which is far more than is ever shown."""

_PLAIN = re.compile(r"(?:[\w.:-]++(?: (?!\Z)|\Z))*+", re.ASCII)
"""Words with nothing to redact or to tidy, as most are."""

# What chats read as code, emphasis, spoilers, links, mentions, HTML or an entity. An underscore
# stays, because tool names need it and the worst it does is italics.
_MARKUP = str.maketrans(
    {"`": "'", '"': "'", "@": "(at)", "&": "+", "\\": "/"}
    | dict.fromkeys("<[", "(")
    | dict.fromkeys(">]", ")")
    | dict.fromkeys("*~|", " ")
)


def as_text(value: object) -> str:
    """`str(value)`, for a value that an agent chose. Never raises."""
    try:
        return str(value)
    except Exception:
        return type(value).__name__


def _visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        " " if char.isspace() else "" if unicodedata.category(char)[0] == "C" else char
        for char in text
    )


def excerpt(text: str, limit: int) -> str:
    """The start of a text, redacted."""
    return redacted(text[:_MOST_READ])[:limit]


def one_line(text: str, limit: int = 200) -> str:
    """One short, redacted line with no control or invisible characters, for a log or a terminal."""
    if len(text) <= limit and _PLAIN.fullmatch(text):
        return text
    return unredacted_line(excerpt(text, limit * 8), limit)


def unredacted_line(text: str, limit: int = 200) -> str:
    """As `one_line`, for an error that the gateway is handed, which must keep all that it says."""
    line = " ".join(_visible(text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 3].rstrip() + "..."


def inert(text: str, limit: int = 60) -> str:
    """One short, redacted line that no chat turns into a mention, a link or formatting."""
    plain = _visible(excerpt(text, limit * 8)).translate(_MARKUP).replace("://", ": //")
    return unredacted_line(plain, limit)


def indented(text: str) -> str:
    """Several lines for a log, none of which can pass for a log line of its own."""
    return "\n".join("  " + _visible(line[:1000]) for line in text.splitlines())
