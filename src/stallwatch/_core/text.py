"""Text from agents and users, made safe to show."""

import unicodedata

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


def one_line(text: str, limit: int = 200) -> str:
    """One short line with no control or invisible characters, for a log or a terminal."""
    line = " ".join(_visible(text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 3].rstrip() + "..."


def inert(text: str, limit: int = 60) -> str:
    """One short line that no chat turns into a mention, a link or formatting."""
    plain = _visible(text[: limit * 8]).translate(_MARKUP).replace("://", ": //")
    return one_line(plain, limit)


def indented(text: str) -> str:
    """Several lines for a log, none of which can pass for a log line of its own."""
    return "\n".join("  " + _visible(line[:1000]) for line in text.splitlines())
