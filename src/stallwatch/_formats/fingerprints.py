"""A short hash of any value, which is the same for values that say the same.

What cannot be compared gets a hash that equals no other, so doubt never stops an agent.
"""

import dataclasses
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import blake2b
from typing import Any

UNKNOWN: Iterator[object] = iter(())
"""Stands for a value that was not seen. Like any iterator, it equals nothing."""

_SIZE = 16
_END = 8192
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>;,])")
_BLOCK_ID = re.compile(r"lc_[0-9a-f-]{36}")  # LangChain makes one up for each block of content.
_CALL_ID = "tool_call_id"

# What differs each time that the same thing is said. A short id or a date is not here, because it
# may well be the answer.
_IDS_AND_TIMESTAMPS = re.compile(
    r"""(?<![a-z\d]) (?:
        (?=[\da-f]) (?:
            [\da-f]{8} (?:-[\da-f]{4}){3} -[\da-f]{12}
          | (?=\d{0,63}[a-f]) [\da-f]{16,64} (?![a-z\d])
          | (?:\d{4}[-/]\d\d[-/]\d\d[T ])? \d\d?:\d\d:\d\d (?:[.,]\d{1,9})? (?![\d:])
          | [12]\d{9} \.\d{1,9} (?!\d) | 1[6-9]\d{11} (?:\d{3}){0,2} (?!\d)  # Since 1970.
        )
      | (?<=[a-z][_-]) (?=[a-z]{0,63}\d) (?=\d{0,63}[a-z]) [a-z\d]{16,64} (?![a-z\d])  # req_7Xk…
      | (?:req(?:uest)?|trace|span|correlation|event|call) [ _-]? id [\\"' :=#]{1,6} [\w-]{1,64}
      | (?:time(?:stamp)?|ts|now|at|(?:cre|upd)ated(?:at)?) [\\"' :=]{1,6} [12]\d{9} (?![\d.])
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def without_ids_and_timestamps(text: str) -> str:
    """The search is slow, so the middle of a long text is left as it is."""
    if len(text) <= 2 * _END:
        return _IDS_AND_TIMESTAMPS.sub("", text)
    start, end = (_IDS_AND_TIMESTAMPS.sub("", part) for part in (text[:_END], text[-_END:]))
    return start + text[_END:-_END] + end


def fingerprint(*values: object) -> bytes:
    """Never raises, and consumes nothing."""
    return _Hasher(is_result=False).of_anything(values)


def result_fingerprint(value: object) -> bytes:
    """Like `fingerprint`, but fresh ids and timestamps make no difference."""
    return _Hasher(is_result=True).of_anything(value)


class _Hasher:
    def __init__(self, *, is_result: bool) -> None:
        self._is_result = is_result
        # Each value is held beside its hash, so that its id is not given to another.
        self._met: dict[int, tuple[object, bytes]] = {}

    def of_anything(self, value: object) -> bytes:
        try:
            return self._of(value)
        except Exception:  # A `repr` failed, another thread changed the value, or it is too deep.
            return os.urandom(_SIZE)

    def _of(self, value: Any) -> bytes:
        if isinstance(value, str):
            return self._of_text(b"text", _ADDRESS.sub("", value))
        if value is None or isinstance(value, int | float):
            return self._of_text(b"number", repr(value))
        if id(value) not in self._met:
            self._met[id(value)] = (value, b"cycle")
            self._met[id(value)] = (value, self._of_parts(value))
        return self._met[id(value)][1]

    def _of_text(self, kind: bytes, text: str) -> bytes:
        if self._is_result:
            text = without_ids_and_timestamps(text)
        return _hash(kind, [text.encode(errors="surrogatepass")])

    def _of_field(self, key: object, value: object) -> bytes:
        if self._is_result and isinstance(key, str) and isinstance(value, str | int):
            return self._of(f"{key}: {value}")  # Only its key may show that a value is an id.
        return self._of(key) + self._of(value)

    def _of_parts(self, value: Any) -> bytes:
        if isinstance(value, Mapping):
            if "type" in value and _BLOCK_ID.fullmatch(str(value.get("id"))):
                value = {**value, "id": ""}
            return _hash(b"mapping", sorted(self._of_field(*item) for item in value.items()))
        if isinstance(value, list | tuple):
            return _hash(b"list", [self._of(item) for item in value])
        if isinstance(value, set | frozenset):
            return _hash(b"set", sorted(self._of(item) for item in value))
        if isinstance(value, Iterator | AsyncIterator):
            return os.urandom(_SIZE)
        if isinstance(value, datetime):
            return self._of_text(b"moment", value.isoformat())
        with suppress(TypeError, ValueError):  # An array's `repr` leaves most of it out.
            return _hash(b"bytes", [memoryview(value).tobytes()])
        fields = _fields(value)
        fields.pop(_CALL_ID, None)
        return self._of((type(value).__qualname__, fields or repr(value)))


def _fields(value: Any) -> dict[str, object]:
    """Those of an object whose `repr` shows too little of it, or too much."""
    from pydantic import BaseModel  # Here, so that a process that only reports never loads it.

    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    kind: Any = type(value)
    if kind.__repr__ is not object.__repr__:
        return {}
    return {"state": state} if (state := object.__getstate__(value)) else {}


def _hash(kind: bytes, parts: Iterable[bytes]) -> bytes:
    return blake2b(b"".join(parts), digest_size=_SIZE, person=kind).digest()
