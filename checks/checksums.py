"""Where a file states a CRC-32 of its own content, the content must have it."""

from collections.abc import Callable, Iterable
from contextlib import closing

from zlib_ng import zlib_ng

from ..models.checkpoint import Checksum
from ..storage import Storage
from ..tensors import DType, Stored, evaluate


def first_wrong(
    checksums: Iterable[Checksum], storage: Storage, memory: int, advance: Callable[[int], None]
) -> str | None:
    """The location of the first file that fails."""
    for content, stated in checksums:
        storage.fetch([content])
        crc, octets = 0, Stored.dense(DType.U8, (content.size,), content.file, content.start)
        with closing(evaluate([[(None, octets)]], storage.read_into, memory)) as blocks:
            for (block,) in blocks:
                crc = zlib_ng.crc32(block.data, crc)
                advance(len(block.data))
        if crc != stated:
            return content.file.location
    return None
