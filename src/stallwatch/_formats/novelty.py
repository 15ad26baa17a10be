"""The one rule for new content, which serves every stream, socket, process and terminal.

A message is new unless a recent one had the same *gist*: what is left of it without its spinner,
its times, its ids, and the numbers that only keep the books.

A number in a sentence is part of what the message says, as in "fetched page 7". One that fills a
JSON field by itself keeps the books, as in {"op": 1, "d": 251}, and so does one that counts pings
or attempts. A field that is named for progress is the exception.
"""

import re
from collections import deque

from stallwatch._formats.fingerprints import without_ids_and_timestamps

RECENT = 32
"""How many messages back a repeat is looked for."""
# The rest of a long message is compared as it is, which is much cheaper and errs towards "new".
_LONGEST_GIST = 2000

_NUMBER_FIELD = re.compile(r'"([\w.-]{1,64})" ?: ?-?\d[\d.eE+-]{0,40}')
_ID_FIELD = re.compile(r'(?:[_"]id|Id|ID)" ?: ?"[^"]{0,128}"')
_MEASURES_WORK = re.compile(r"progress|percent|completed|processed|loaded|step|page", re.IGNORECASE)
_SERIAL = re.compile(
    r"""(?<![a-z])
    (^id|seq|ping|pong|heartbeat|keep.?alive|attempt|retry(?:ing)?|waiting|still\ [a-z]{1,12})
    [ :=#(.…_-]{1,5} \d{1,20}""",
    re.VERBOSE | re.IGNORECASE,
)
_DURATION = re.compile(
    r"""(?=\d) (?:
        (?<![\w:.]) \d{1,4} (?::\d\d){1,2} (?:\.\d+)? (?!\d)
      | (?<![\d.]) \d{1,9} (?:\.\d{1,9})? [ ]?
        (?:ms|[smh]|(?:sec|second|min|minute|hr|hour)s?) (?![A-Za-z])
    )""",
    re.VERBOSE,
)
_GLYPH = r"(?:[|/\\*+-]|[^\w\s\x00-\x7f…])"
_SPINNER = re.compile(
    rf"""(?=\W) (?:
        (?<!{_GLYPH}) {_GLYPH}\ufe0f? (?!{_GLYPH})  # Several in a row are a bar.
      | (?<!\.) \.{{1,3}} (?![.\d]) | … | \s
    )""",
    re.VERBOSE,
)


def gist(message: str) -> str:
    """What a message says, without what changes while nothing happens. It may be empty."""
    text = without_ids_and_timestamps(_ID_FIELD.sub("", message[:_LONGEST_GIST]))
    text = _NUMBER_FIELD.sub(lambda field: field[0 if _MEASURES_WORK.search(field[1]) else 1], text)
    return _SPINNER.sub("", _SERIAL.sub(r"\1", _DURATION.sub("", text))) + message[_LONGEST_GIST:]


class RecentMessages:
    """The gists of the last few messages of one stream. Only their hashes are kept."""

    def __init__(self) -> None:
        self._gists: deque[int] = deque(maxlen=RECENT)

    def __len__(self) -> int:
        return len(self._gists)

    def add(self, message: str) -> bool:
        """Take the next message, and say whether it is new."""
        said = gist(message)
        is_new = bool(said) and hash(said) not in self._gists
        self._gists.append(hash(said))
        return is_new

    def clear(self) -> None:
        self._gists.clear()
