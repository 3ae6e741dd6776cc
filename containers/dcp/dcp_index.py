"""Parses the pickle of `.metadata`, which with a thousand ranks has millions of objects of three classes.

Those are matched whole, as Python spells them, and kept compactly. Any other spelling is parsed opcode by opcode.
"""

import io
import re
from array import array
from collections import defaultdict
from typing import Any

from ..torch import pickle_reader
from ..torch.pickle_reader import Inert, Machine, origin_of

MODULE = "torch.distributed.checkpoint."
GET = rb"(?:h.|j....)"
NUMBER = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f])"
TEXT = rb"(?:%b|\x8c.[ -~]*+\x94)" % GET
TUPLE = rb"(?:\)|(?:%b{1,3}+[\x85-\x87]|\(%b{4,32}+t)\x94)" % (NUMBER, NUMBER)
SIZE = rb"%b(?:%b\x85\x94R\x94)?" % (GET, TUPLE)
NEW = rb"\)\x81\x94}\x94\("  # an object, and the dictionary of its fields
CHUNK = re.compile(NEW + (GET + SIZE) * 2 + b"ub", re.DOTALL)
ITEM = re.compile(
    rb"%b(%b)(%b)(%b)%b(%b)(%b)ub" % (NEW, GET, TEXT, GET, NUMBER, GET, SIZE)
    + rb"(%b)%b(%b)(%b)(%b)(%b)(%b)(%b)(?:%bN)?ub" % (GET, NEW, GET, TEXT, GET, NUMBER, GET, NUMBER, GET),
    re.DOTALL,
)
CHUNK_CLASS = f"c{MODULE}metadata\nChunkStorageMetadata\n".encode()
ITEM_NAMES = ("fqn", "index", "offset", f"{MODULE}filesystem._StorageInfo", "relative_path", "offset", "length")
UNBUILT = (Inert(""),) * 2  # in the memo, for an object and its fields


class Items:
    """Where the chunks of one key lie, as columns. Its one item has no offsets if it is no tensor."""

    __slots__ = ("lengths", "offsets", "paths", "starts")

    def __init__(self) -> None:
        self.offsets: list[Any] = []
        self.paths: list[Any] = []
        self.starts, self.lengths = array("q"), array("q")

    def add(self, offsets: Any, path: Any, start: int, length: int) -> None:
        self.offsets.append(offsets)
        self.paths.append(path)
        self.starts.append(start)
        self.lengths.append(length)


def load(content: bytes, where: str) -> tuple[Any, defaultdict[str, Items]]:
    """The index, and the items that were taken out of its `storage_data`."""
    stream, items, fitting = io.BytesIO(content), defaultdict[str, Items](Items), dict[tuple[bytes, ...], bool]()

    def chunk(machine: Machine) -> bool:
        if not (match := CHUNK.match(content, stream.tell() - 1)):
            return False
        machine.stack[-1] = machine.value_of(CHUNK_CLASS + match[0])
        stream.seek(match.end())
        return True

    def item(machine: Machine) -> bool:
        if not (match := ITEM.match(content, stream.tell() - 1)):
            return False
        names, memo = match.group(1, 3, 4, 6, 7, 9, 11), machine.memo
        if names not in fitting:
            fitting[names] = tuple(origin_of(own := machine.value_of(name)) or own for name in names) == ITEM_NAMES
        if not fitting[names]:
            return False
        key, offsets, path, start, length = match.group(2, 5, 8, 10, 12)
        memo += UNBUILT
        key, offsets = machine.value_of(key), machine.value_of(offsets)
        memo += UNBUILT
        if type(key) is not str:
            raise ValueError("an item has no name")
        items[key].add(offsets, machine.value_of(path), _number(start), _number(length))
        machine.stack.pop()
        stream.seek(match.end())
        return True

    shortcuts = {f"{MODULE}metadata.ChunkStorageMetadata": chunk, f"{MODULE}metadata.MetadataIndex": item}
    return pickle_reader.load_from(stream, where, shortcuts=shortcuts), items


def _number(opcode: bytes) -> int:
    return int.from_bytes(opcode[2 if opcode[0] == 0x8A else 1 :], "little")
