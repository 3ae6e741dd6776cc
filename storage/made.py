"""A small file that a job makes in memory, to stand in for a side file that it had to edit."""

from dataclasses import dataclass, field

import xxhash

from .files import File


@dataclass(frozen=True, slots=True)
class MadeFile(File):
    content: bytes = field(repr=False)

    @classmethod
    def in_place_of(cls, original: File, content: bytes) -> "MadeFile":
        return cls(original.location, len(content), f"xxh3:{xxhash.xxh3_128_hexdigest(content)}", content)
