"""Manifest entries, which say that a unit is on disk, and the hashes by which that claim is checked."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel

from ..storage.local import read_fully

HASH_BLOCK = 1 << 20


class Part(BaseModel):
    """A range of a file, with its XXH3-128 hash. Files are hashed in parts because units write them in parts."""

    offset: int
    size: int
    xxh3: str


class PieceCrc(BaseModel):
    offset: int
    size: int
    crc32: int


class WrittenRanges(BaseModel):
    parts: list[Part]
    crcs: list[PieceCrc]


class Entry(BaseModel):
    """Written once all of a unit's bytes are durable."""

    format_version: Literal[1] = 1
    fingerprint: str
    files: dict[str, WrittenRanges]


def parts_match(path: Path, parts: Iterable[Part], advance: Callable[[int], None]) -> bool:
    """Whether the file still holds these parts. Sizes and times can lie, so the bytes are read."""
    buffer = memoryview(bytearray(HASH_BLOCK))
    try:
        with path.open("rb", buffering=0) as stream:
            for part in parts:
                digest, stop = xxhash.xxh3_128(), part.offset + part.size
                for offset in range(part.offset, stop, HASH_BLOCK):
                    block = buffer[: stop - offset]
                    if not read_fully(stream.fileno(), offset, block):
                        return False
                    digest.update(block)
                    advance(len(block))
                if digest.hexdigest() != part.xxh3:
                    return False
    except OSError:
        return False
    return True
