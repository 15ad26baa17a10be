"""Reading the stacks that faulthandler has written."""

import os
import re

from stallwatch._system.stacks import format_places

_HEADING = re.compile(r"^(.*)\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HERE = os.path.dirname(__file__)
_CALLERS = ("call_agent", "_await", "main")
_MOST_THREADS = 9


def dumped_stack(text: str) -> str:
    """Like a traceback, for each thread but stallwatch's own. Empty if there is none."""
    main, others = "", []
    for dump in _HEADING.split(text)[2::2]:
        places = [(file, int(line), name) for file, line, name in _FRAME.findall(dump)][::-1]
        ours = [i for i, place in enumerate(places) if place[0].startswith(_HERE)]
        callers = [i for i in ours if places[i][2] in _CALLERS]
        if callers:  # The first dump is the nearest to the verdict.
            main = main or format_places(tuple(places[callers[-1] + 1 :][-40:]))
        elif places and not ours:
            others.append(f"  In another thread:\n{format_places(tuple(places[-40:]))}")
    return "\n".join(filter(None, [main, *dict.fromkeys(others)][:_MOST_THREADS]))


def without_dumps(text: str) -> str:
    """What came before them, such as the error of an interpreter that could not start."""
    return _HEADING.split(text)[0]
