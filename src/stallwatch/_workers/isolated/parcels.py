"""Pickling to small pieces and back.

The pickle module keeps the GIL except while it calls Python code. Here it does so for each piece,
so a thread that handles a large value leaves room for the event loop.
"""

import io
import marshal
import pickle
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodDescriptorType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from stallwatch._core.text import as_text, unredacted_line

_PIECE = 256 * 1024


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives `send` the pieces. What several values share is still shared when they arrive."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        super().__init__(_Pieces(send))

    def pack(self, value: object, what: str) -> None:
        try:
            self.dump(value)
        except BaseException as error:
            raise pickle.PicklingError(f"{what} cannot be pickled: {_why(error)}") from error

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle drops the file's name, and so the lines of a stack.
            return marshal.loads, (marshal.dumps(value),)
        # An exception is usually made again by calling its class with its `args`. That fails, or
        # garbles the message, if the class has a signature of its own, as those of most SDKs do.
        if (
            issubclass(kind, BaseException)
            and isinstance(kind.__reduce__, MethodDescriptorType)  # That of a built-in class.
            and isinstance(kind.__init__, FunctionType)
        ):
            _, args, *state = value.__reduce__()
            return _remade, (kind, args), *state
        return super().reducer_override(value)


def _remade(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    if isinstance(error, OSError):  # Its `__new__` has left `args` and `errno` to `__init__`.
        OSError.__init__(error, *args)
    return error


class Unpacker(pickle.Unpickler):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        super().__init__(io.BufferedReader(_Joined(pieces)))

    def unpack(self, what: str) -> Any:
        try:
            return self.load()
        except BaseException as error:
            raise pickle.UnpicklingError(f"{what} cannot be unpickled: {_why(error)}") from error


def _why(error: BaseException) -> str:
    return unredacted_line(f"{type(error).__name__}: {as_text(error)}", 1000)


class _Pieces:
    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send

    def write(self, data: bytes) -> None:
        whole = pickle.PickleBuffer(data).raw()
        for start in range(0, len(whole), _PIECE):
            self._send(bytes(whole[start : start + _PIECE]))


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
