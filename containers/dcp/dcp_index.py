"""Parses the pickle of `.metadata`, which with a thousand ranks has millions of objects of three classes.

Those are matched whole, as Python or we spell them, and kept compactly. Any other spelling is parsed opcode by opcode.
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
CHUNK = NEW + (GET + SIZE) * 2 + b"ub"
ITEM = rb"%b(%b)(%b)(%b)%b(%b)(%b)ub" % (NEW, GET, TEXT, GET, NUMBER, GET, SIZE)
ITEM += rb"(%b)%b(%b)(%b)(%b)(%b)(%b)(%b)(?:%bN)?ub" % (GET, NEW, GET, TEXT, GET, NUMBER, GET, NUMBER, GET)
# Our own spelling memoises nothing.
OUR_NEW = rb"\)\x81}\("
OUR_NUMBER = rb"(?:J...[\0-\x7f]|\x8a\x08.......[\0-\x3f])"
OUR_TEXT = rb"X.\0\0\0[ -~]*"
OUR_SIZE = rb"ctorch\nSize\n\(\(%b{0,32}+ttR" % OUR_NUMBER
OUR_CHUNK = rb"%bX\x07\0\0\0offsets%bX\x05\0\0\0sizes%bub" % (OUR_NEW, OUR_SIZE, OUR_SIZE)
OUR_ITEM = rb"%bX\x03\0\0\0fqn(%b)(?:X\x06\0\0\0offset(%b))?X\x05\0\0\0indexNub" % (OUR_NEW, OUR_TEXT, OUR_SIZE)
OUR_ITEM += rb"c%bfilesystem\n_StorageInfo\n%b" % (re.escape(MODULE).encode(), OUR_NEW)
OUR_ITEM += rb"X\r\0\0\0relative_path(%b)X\x06\0\0\0offset(%b)X\x06\0\0\0length(%b)ub" % (OUR_TEXT, *[OUR_NUMBER] * 2)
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
    any_chunk, pythons, ours = (re.compile(own, re.DOTALL) for own in (b"%b|%b" % (CHUNK, OUR_CHUNK), ITEM, OUR_ITEM))

    def chunk(machine: Machine) -> bool:
        if not (match := any_chunk.match(content, stream.tell() - 1)):
            return False
        machine.stack[-1] = machine.value_of(CHUNK_CLASS + match[0])
        stream.seek(match.end())
        return True

    def item(machine: Machine) -> bool:
        if not (match := pythons.match(content, stream.tell() - 1)):
            return our_item(machine)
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

    def our_item(machine: Machine) -> bool:
        if not (match := ours.match(content, stream.tell() - 1)):
            return False
        key, offsets, path, start, length = match.groups()
        if (key[1], path[1]) != (len(key) - 5, len(path) - 5):
            return False
        place = machine.value_of(path), _number(start), _number(length)
        items[key[5:].decode()].add(offsets and machine.value_of(offsets), *place)
        machine.stack.pop()
        stream.seek(match.end())
        return True

    shortcuts = {f"{MODULE}metadata.ChunkStorageMetadata": chunk, f"{MODULE}metadata.MetadataIndex": item}
    return pickle_reader.load_from(stream, where, shortcuts=shortcuts), items


def _number(opcode: bytes) -> int:
    return int.from_bytes(opcode[2 if opcode[0] == 0x8A else 1 :], "little")
