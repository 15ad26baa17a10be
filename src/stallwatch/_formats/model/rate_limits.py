"""How long a server that refused a request wants its client to wait."""

import math
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

RATE_LIMITS = (429, 503)


def retry_after(status: int, header: Callable[[str], str | None], now: float) -> float | None:
    """The seconds that a 429 or 503 asks for, or None if it names no usable wait.

    `header` gives a header's value by its name in lower case, and `now` is the time since the
    epoch. The milliseconds come first, as they do in OpenAI's and Anthropic's SDKs.
    """
    if status not in RATE_LIMITS:
        return None
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(header(name) or "") / per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError, IndexError):
        if date := parsedate_tz(header("retry-after") or ""):
            return max(mktime_tz(date) - now, 0.0)
    return None
