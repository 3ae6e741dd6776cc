"""What `torch.save` wrote before it used a zip: five pickles in a row, then each storage behind its length."""

import io
import pickletools
from typing import NamedTuple

from ..errors import BadInputError
from ..storage import Range, Storage
from . import pickle_reader

SIGNATURE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
LENGTH_FIELD = 8
FIRST_READ = 16 << 10
LONGEST_HEADER = 256 << 20


class Header(NamedTuple):
    """`keys` are in the order of the storages, the first of which lies at `data_start` within the file."""

    pickled_object: bytes
    keys: list[str]
    data_start: int


def read_header(storage: Storage, span: Range, where: str) -> Header:
    content, pickles = b"", None
    while pickles is None:  # nothing says how long the pickles are
        size = min(max(len(content), FIRST_READ), span.size - len(content))
        if not size or len(content) >= LONGEST_HEADER:
            raise damaged(where, "its pickles do not end")
        content += storage.read(span.file, span.start + len(content), size)
        pickles = _split(content, 5)
    machine, keys = (pickle_reader.load(pickles[at], where) for at in (2, 4))
    if not (isinstance(machine, dict) and isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise damaged(where, "it does not list its storages")
    if not machine.get("little_endian"):
        raise BadInputError(f"{where} was saved on a big-endian machine, and ckptflow reads only little-endian data.")
    return Header(pickles[3], keys, span.start + sum(map(len, pickles)))


def locate(header: Header, sizes: dict[str, int], span: Range, where: str) -> dict[str, Range]:
    """Where each storage lies, given its size in bytes. Together they must fill the file exactly."""
    if sorted(header.keys) != sorted(sizes):
        raise damaged(where, "the storages that it lists are not those of its tensors")
    places, position = {}, header.data_start
    for key in header.keys:
        places[key] = Range(span.file, position + LENGTH_FIELD, position + LENGTH_FIELD + sizes[key])
        position = places[key].stop
    if position != span.stop:
        raise damaged(where, f"it has {span.size} bytes, but its storages need {position - span.start}")
    return places


def damaged(where: str, cause: str) -> BadInputError:
    return BadInputError(f"{where} is cut off or damaged: {cause}. Download or copy it again.")


def _split(content: bytes, count: int) -> list[bytes] | None:
    """The first pickles, found by their opcodes alone. None if the content ends first."""
    stream, pickles = io.BytesIO(content), []
    for _ in range(count):
        start = stream.tell()
        try:
            for _opcode in pickletools.genops(stream):
                pass
        except (ValueError, MemoryError, OverflowError):
            return None
        pickles.append(content[start : stream.tell()])
    return pickles
