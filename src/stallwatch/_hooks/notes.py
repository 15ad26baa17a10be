"""Getting a run's notes to the model, at the end of a tool's result.

Only the requests of that run have them. The result itself stays as it is, since the host's code may
parse it, show it or save it, and `repeat_limit` compares it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from stallwatch._patching import in_run
from stallwatch._tracking.tracker import Tracker, current


@dataclass
class _Note:
    call_id: object
    text: str
    nth: int = 0
    """Which of the results with that id it is for: some providers give every call the same."""


_notes: WeakKeyDictionary[Tracker, list[_Note]] = WeakKeyDictionary()


def take_notes(call_id: object) -> None:
    """Call it once a tool's step has been counted. The notes that are due go with its result."""
    if call_id and (tracker := in_run()) and (notes := tracker.model_notes()):
        text = "".join(f"\n\n{note}" for note in notes)
        _notes.setdefault(tracker, []).append(_Note(call_id, text))


def notes_among(call_ids: Iterable[object]) -> Iterator[tuple[int, str]]:
    """Takes the id that each item of a request answers. Gives places, and the text to add there."""
    notes = _notes.get(current(), ())
    ids = list(call_ids) if notes else []
    for note in notes:
        if places := [place for place, each in enumerate(ids) if each == note.call_id]:
            note.nth = min(note.nth or len(places), len(places))
            yield places[note.nth - 1], note.text
