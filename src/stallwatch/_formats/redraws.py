"""Telling progress from animation in what a program writes to a terminal.

A *stroke* is the text between two movements of the cursor. One on a new line is progress as it
arrives. One that is drawn over an earlier stroke is judged when it ends, and is progress if the two
differ in their gist. So the answer is the same however the text is split.
"""

import re

from stallwatch._formats.novelty import gist

_LONGEST_STROKE = 1000
_MOST_STROKES = 1000
_ROWS = 1000
"""The height that the screen is taken to have, when a program names a row by its number."""
_SLACK = 16
"""By how many characters a spinner and a time can lengthen a stroke."""

_CONTROL = re.compile(
    r"""(?=[\x00-\x08\x0a-\x1f])(?:
        \x1b\[ (?P<numbers>[0-?]{0,64}) [ -/]{0,4} (?P<command>[@-~])
      | \x1b\] [^\x07\x1b]{0,2048} (?:\x07|(?=\x1b))
      | \x1b (?:[ -/][0-~]|[0-Z\\^-~])
      | (?P<unfinished> \x1b (?:\[[0-?]{0,64}[ -/]{0,4} | \][^\x07\x1b]{0,2048} | [ -/])? \Z)
      | [\s\S]
    )""",
    re.VERBOSE,
)
_AS_COMMAND = {"\r": "G", "\b": "D", "\x1b7": "s", "\x1b8": "u", "\x1bM": "A"}


class Redraws:
    def __init__(self) -> None:
        self._unfinished = ""
        self._stroke = ""
        self._is_new = True
        # Rows are counted upwards from the lowest that has been reached.
        self._row = self._saved_row = 0
        self._column = 1
        self._drawn: dict[tuple[int, int], str] = {}

    def feed(self, text: str) -> bool:
        """Whether this text shows progress."""
        text, self._unfinished = self._unfinished + text, ""
        progress, start = False, 0
        for control in _CONTROL.finditer(text):
            progress |= self._write(text[start : control.start()])
            start = control.end()
            if control["unfinished"]:
                self._unfinished = control[0]
            elif control[0] == "\n":
                progress |= self._next_line()
            elif command := control["command"] or _AS_COMMAND.get(control[0]):
                progress |= self._obey(command, control["numbers"] or "")
        return self._write(text[start:]) or progress

    def _write(self, text: str) -> bool:
        if not text:
            return False
        stroke = self._stroke = (self._stroke + text)[:_LONGEST_STROKE]
        if self._is_new or len(stroke) == _LONGEST_STROKE:
            return True
        # An answer may be streaming onto the line from which a spinner was erased.
        earlier = self._drawn.get((self._row, self._column), "")
        return len(stroke.strip()) > len(earlier) + _SLACK

    def _next_line(self) -> bool:
        if self._row:
            return self._move(self._row - 1, 1)
        self._stroke, self._column, self._is_new = "", 1, True
        self._saved_row += 1
        self._drawn.clear()
        return True

    def _obey(self, command: str, numbers: str) -> bool:
        if command not in "ABDEFGHfsu":  # Colours and erasing show nothing by themselves.
            return False
        first, second, *_ = (
            max(int(number), 1) if number.isdigit() else 1 for number in f"{numbers};".split(";")
        )
        match command:
            case "A" | "F":
                return self._move(self._row + first, 1)
            case "B" | "E":
                return self._move(self._row - first, 1)
            case "G":
                return self._move(self._row, first)
            case "H" | "f":
                return self._move(_ROWS - first, second)
            case "D":  # Where that leads is not known, so all such strokes share column 0.
                return self._move(self._row, 0)
            case "u":
                return self._move(self._saved_row, 0)
        self._saved_row = self._row
        return False

    def _move(self, row: int, column: int) -> bool:
        """End the stroke, and say whether it was progress."""
        stroke, place = self._stroke.strip(), (self._row, self._column)
        self._stroke, self._row, self._column = "", min(max(row, 0), _ROWS), column
        self._is_new = False
        earlier = self._drawn.get(place, "")
        if stroke in ("", earlier) or not (meaning := gist(stroke)):
            return False
        if len(self._drawn) >= _MOST_STROKES:
            self._drawn.clear()
        self._drawn[place] = stroke
        return meaning != gist(earlier)
