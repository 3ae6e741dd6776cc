"""Entries, which say that a unit is staged, the hashes by which that claim is checked, and the receipts of checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel

from ..checks.report import QuantisationErrors
from ..storage import File, Range, Storage
from ..storage.local.disk import read_fully

HASH_BLOCK = 1 << 20


class HashedRange(BaseModel):
    """A range of a file, with its XXH3-128 hash. Files are hashed in parts because units write them in parts."""

    offset: int
    size: int
    xxh3: str


@dataclass(slots=True)  # a large job has one for each rank of each tensor, and a model takes four times the memory
class PieceCrc:
    offset: int
    size: int
    crc32: int


class StagedObject(BaseModel):
    """On S3, the object that holds a part."""

    offset: int
    size: int
    name: str
    etag: str


class WrittenRanges(BaseModel):
    parts: list[HashedRange]
    crcs: list[PieceCrc]
    objects: list[StagedObject] = []


class Entry(BaseModel):
    """Written once all of a unit's bytes are durable. `is_finite` is set if writing saw no NaN or infinity.

    `stamp` tells one writing of the unit from another, so that a check of the first does not count for the second.
    """

    format_version: Literal[1] = 1
    fingerprint: str
    files: dict[str, WrittenRanges]
    is_finite: bool = False
    stamp: str = ""


class Receipt(BaseModel):
    """A unit of the bytes check has passed. It read the source files in `unconfirmed` without the Hub's checksum."""

    format_version: Literal[1] = 1
    fingerprint: str
    non_finite: list[str] = []
    errors: QuantisationErrors = QuantisationErrors()
    unconfirmed: list[str] = []
    crc32: int = 0  # of its part of a file that states a CRC


def lie_end_to_end(ordered: Sequence[HashedRange] | Sequence[StagedObject], size: int) -> bool:
    """Whether they make up a file of this size, with no gap and no overlap."""
    return [*(part.offset for part in ordered), size] == [0, *(part.offset + part.size for part in ordered)]


def parts_match(storage: Storage, file: File, parts: Sequence[HashedRange], advance: Callable[[int], None]) -> bool:
    """Whether the file still holds these parts. Sizes and times can lie, so the bytes are read."""
    storage.fetch(Range(file, part.offset, part.offset + part.size) for part in parts)
    return _match(partial(storage.read_into, file), parts, advance)


def parts_match_on_disk(path: Path, parts: Iterable[HashedRange], advance: Callable[[int], None]) -> bool:
    """Other ranges of the file may be written meanwhile. A file that cannot be read does not match."""

    def read(offset: int, block: memoryview) -> None:
        if not read_fully(stream.fileno(), offset, block):
            raise EOFError

    try:
        with path.open("rb", buffering=0) as stream:
            return _match(read, parts, advance)
    except (OSError, EOFError):
        return False


def _match(
    read: Callable[[int, memoryview], None], parts: Iterable[HashedRange], advance: Callable[[int], None]
) -> bool:
    buffer = memoryview(bytearray(HASH_BLOCK))
    for part in parts:
        digest, stop = xxhash.xxh3_128(), part.offset + part.size
        for offset in range(part.offset, stop, HASH_BLOCK):
            read(offset, block := buffer[: stop - offset])
            digest.update(block)
            advance(len(block))
        if digest.hexdigest() != part.xxh3:
            return False
    return True
