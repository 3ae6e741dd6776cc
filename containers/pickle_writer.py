"""Emits pickles that name classes without importing them, in the opcodes that `weights_only=True` accepts."""

import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Global:
    origin: str  # such as "torch.float32"


@dataclass(frozen=True)
class Call:
    origin: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a key whatever its state
class Instance:
    origin: str
    state: Any = None


@dataclass(frozen=True)
class Persistent:
    identifier: tuple[Any, ...]


def dump(value: Any, reduce: Callable[[Any], Any] | None = None) -> bytes:
    """`reduce` turns a value of another type into one of those above."""

    def emit(item: Any) -> Iterator[bytes]:
        match item:
            case None | bool() | int() | float() | str():
                yield _scalar(item)
            case tuple():
                yield from enclose(pickle.MARK, item, pickle.TUPLE)
            case list():
                yield from enclose(pickle.EMPTY_LIST + pickle.MARK, item, pickle.APPENDS)
            case dict():
                flat = [member for pair in item.items() for member in pair]
                yield from enclose(pickle.EMPTY_DICT + pickle.MARK, flat, pickle.SETITEMS)
            case Global(origin):
                yield _global(origin)
            case Call(origin, args):
                yield from enclose(_global(origin), [args], pickle.REDUCE)
            case Instance(origin, state):
                yield _global(origin) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
                if state is not None:
                    yield from enclose(b"", [state], pickle.BUILD)
            case Persistent(identifier):
                yield from enclose(b"", [identifier], pickle.BINPERSID)
            case _ if reduce:
                yield from emit(reduce(item))
            case _:
                raise TypeError(f"cannot pickle {type(item).__name__}")

    def enclose(before: bytes, members: Any, after: bytes) -> Iterator[bytes]:
        yield before
        for member in members:
            yield from emit(member)
        yield after

    return b"".join(enclose(pickle.PROTO + b"\x02", [value], pickle.STOP))


def _global(origin: str) -> bytes:
    module, _, name = origin.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _scalar(value: bool | int | float | str | None) -> bytes:
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, str):
        encoded = value.encode()
        return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
    if -(2**31) <= value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
