"""A short hash of any value, which is the same for values that say the same.

What cannot be compared gets a hash that equals no other, so doubt never stops an agent.
"""

import dataclasses
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

UNKNOWN: Iterator[object] = iter(())
"""Stands for a value that was not seen. Like any iterator, it equals nothing."""

_SIZE = 16
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>;,])")
_BLOCK_ID = re.compile(r"lc_[0-9a-f-]{36}")  # LangChain makes one up for each block of content.
_CALL_ID = "tool_call_id"


def fingerprint(*values: object) -> bytes:
    """Never raises, and consumes nothing."""
    try:
        return _of(values, {})
    except Exception:  # A `repr` failed, another thread changed the value, or it is too deep.
        return os.urandom(_SIZE)


def _of(value: Any, met: dict[int, tuple[object, bytes]]) -> bytes:
    """`met` holds each value beside its hash, so that its id is not given to another."""
    if isinstance(value, str):
        return _hash(b"text", [_ADDRESS.sub("", value).encode(errors="surrogatepass")])
    if value is None or isinstance(value, int | float):
        return _hash(b"number", [repr(value).encode()])
    if id(value) not in met:
        met[id(value)] = (value, b"cycle")
        met[id(value)] = (value, _of_parts(value, met))
    return met[id(value)][1]


def _of_parts(value: Any, met: dict[int, tuple[object, bytes]]) -> bytes:
    if isinstance(value, Mapping):
        if "type" in value and _BLOCK_ID.fullmatch(str(value.get("id"))):
            value = {**value, "id": ""}
        return _hash(b"mapping", sorted(_of(k, met) + _of(v, met) for k, v in value.items()))
    if isinstance(value, list | tuple):
        return _hash(b"list", [_of(item, met) for item in value])
    if isinstance(value, set | frozenset):
        return _hash(b"set", sorted(_of(item, met) for item in value))
    if isinstance(value, Iterator | AsyncIterator):
        return os.urandom(_SIZE)
    with suppress(TypeError, ValueError):  # An array's `repr` leaves most of it out.
        return _hash(b"bytes", [memoryview(value).tobytes()])
    fields = _fields(value)
    fields.pop(_CALL_ID, None)
    return _of((type(value).__qualname__, fields or repr(value)), met)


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
