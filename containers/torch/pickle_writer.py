"""Emits pickles that name classes without importing them, in the opcodes that `weights_only=True` accepts."""

import pickle
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    origin: str  # such as "torch.float32"


@dataclass(frozen=True, slots=True)
class Call:
    origin: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)  # hashed by identity, so that it can be a key whatever its state
class Instance:
    origin: str
    state: Any = None


@dataclass(frozen=True, slots=True)
class Persistent:
    identifier: tuple[Any, ...]


START, END = pickle.PROTO + b"\x02", pickle.STOP
GAP = Global("to be.filled")


def dump(value: Any, reduce: Callable[[Any], Any] | None = None) -> bytes:
    """`reduce` turns a value of another type into one of those above."""
    writer = _Writer(reduce)
    writer.enclose(START, [value], END)
    return bytes(writer.content)


def around_gaps(*values: Any) -> list[bytes]:
    """Their opcodes, cut at each `GAP`. Nothing is memoised, so those of any other values fit in between."""
    writer = _Writer(None)
    writer.enclose(b"", values, b"")
    return bytes(writer.content).split(_global(GAP.origin))


class _Writer:
    """A large checkpoint has many values, most of them repeated names and numbers."""

    def __init__(self, reduce: Callable[[Any], Any] | None) -> None:
        self.content = bytearray()
        self._reduce = reduce
        self._encoded: dict[int | str, bytes] = {}

    def enclose(self, before: bytes, members: Iterable[Any], after: bytes) -> None:
        content, encoded = self.content, self._encoded
        content += before
        for member in members:
            if type(member) is str or type(member) is int:
                content += encoded.get(member) or encoded.setdefault(member, scalar(member))
            else:
                self._emit(member)
        content += after

    def _emit(self, item: Any) -> None:
        if isinstance(item, tuple):
            self.enclose(pickle.MARK, item, pickle.TUPLE)
        elif isinstance(item, Call):
            self.enclose(_global(item.origin) + pickle.MARK, item.args, pickle.TUPLE + pickle.REDUCE)
        elif isinstance(item, dict):
            self.enclose(pickle.EMPTY_DICT + pickle.MARK, chain.from_iterable(item.items()), pickle.SETITEMS)
        elif isinstance(item, Instance):
            self.content += _global(item.origin) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            if item.state is not None:
                self.enclose(b"", [item.state], pickle.BUILD)
        elif item is None or isinstance(item, int | float | str):
            self.content += scalar(item)
        elif isinstance(item, list):
            self.enclose(pickle.EMPTY_LIST + pickle.MARK, item, pickle.APPENDS)
        elif isinstance(item, Global):
            self.content += _global(item.origin)
        elif isinstance(item, Persistent):
            self.enclose(b"", [item.identifier], pickle.BINPERSID)
        elif self._reduce:
            self._emit(self._reduce(item))
        else:
            raise TypeError(f"cannot pickle {type(item).__name__}")


@cache
def _global(origin: str) -> bytes:
    module, _, name = origin.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def scalar(value: bool | int | float | str | None) -> bytes:
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, str):
        encoded = value.encode()
        return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
    return integer(value)


def integer(value: int) -> bytes:
    if -(2**31) <= value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
