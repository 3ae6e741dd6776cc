"""What `torch.save` wrote before it used a zip: five pickles in a row, then each storage behind its length."""

import io
from collections.abc import Mapping
from typing import NamedTuple

from ...errors import BadInputError
from ...storage import Range, Storage
from ...tensors import DType
from .. import limits
from . import pickle_reader

SIGNATURE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
LENGTH_FIELD = 8
FIRST_READ = 16 << 10
VERSION = 1001


class Header(NamedTuple):
    """`keys` are in the order of the storages, the first of which lies at `data_start` within the file."""

    pickled_object: bytes
    keys: list[str]
    data_start: int


def read_header(storage: Storage, span: Range, where: str) -> Header:
    content, header = b"", None
    while header is None:  # nothing says how long the pickles are
        limits.PICKLE.require(len(content) + 1, where)
        size = min(max(3 * len(content), FIRST_READ), min(span.size, limits.PICKLE.most) - len(content))
        content += storage.read(span.file, span.start + len(content), size)
        try:
            header = _parse(content, span, where)
        except pickle_reader.CutOffError:
            if len(content) == span.size:
                raise
    return header


def locate(
    storage: Storage, header: Header, contents: Mapping[str, tuple[DType, int]], span: Range, where: str
) -> dict[str, Range]:
    """Where each storage lies, given its dtype and its count of values. Together they must fill the file exactly."""
    if sorted(header.keys) != sorted(contents):
        raise _damaged(where, "the storages that it lists are not those of its tensors")
    places, position = {}, header.data_start
    for key in header.keys:
        start, (dtype, count) = position + LENGTH_FIELD, contents[key]
        position = start + count * dtype.itemsize
        places[key] = Range(span.file, start, position)
    if position != span.stop:
        raise _damaged(where, f"it has {span.size} bytes, but its storages need {position - span.start}")
    for key, place in places.items():
        stated = int.from_bytes(storage.read(span.file, place.start - LENGTH_FIELD, LENGTH_FIELD), "little")
        if stated != contents[key][1]:
            raise _damaged(where, f"the storage {key:.80} is not where its list says")
    return places


def _parse(content: bytes, span: Range, where: str) -> Header:
    stream = io.BytesIO(content)
    _signature, version, machine = (pickle_reader.load_from(stream, where) for _ in range(3))
    start = stream.tell()
    pickle_reader.load_from(stream, where, persistent=lambda _identifier: None)
    pickled_object = content[start : stream.tell()]
    keys = pickle_reader.load_from(stream, where)
    is_listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not (version == VERSION and isinstance(machine, dict) and is_listed):
        raise _damaged(where, "it does not list its storages")
    if not machine.get("little_endian"):
        raise BadInputError(f"{where} was saved on a big-endian machine, and ckptflow reads only little-endian data.")
    return Header(pickled_object, keys, span.start + stream.tell())


def _damaged(where: str, cause: str) -> BadInputError:
    return BadInputError(f"{where} is cut off or damaged: {cause}. Download or copy it again.")
