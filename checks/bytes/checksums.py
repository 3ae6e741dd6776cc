"""Where a file states a CRC-32 of its own content, the content must have it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from zlib_ng import zlib_ng

from ...model.checkpoint import Checksum
from ...storage import Range, Storage
from ...storage.files import merge_ranges
from ...storage.stated_crcs import Member
from ...tensors import DType, Stored, evaluate

MOSTLY = 0.5


def first_wrong(
    checksums: Iterable[Checksum], storage: Storage, memory: int, advance: Callable[[int], None]
) -> str | None:
    """The location of the first file that fails."""
    wrong = (content for content, stated in checksums if crc_of(content, storage, memory, advance) != stated)
    return next((content.file.location for content in wrong), None)


def crc_of(span: Range, storage: Storage, memory: int, advance: Callable[[int], None]) -> int:
    crc = 0
    for data in _blocks([span], storage, memory):
        crc = zlib_ng.crc32(data, crc)
        advance(len(data))
    return crc


def joined(whole: Range, parts: Iterable[tuple[Range, int]]) -> int:
    """The CRC of a range, from those of the parts that lie in it, in their order."""
    crc = 0
    for part, own in parts:
        if part.file == whole.file and whole.start <= part.start < whole.stop:
            crc = zlib_ng.crc32_combine(crc, own, part.size)
    return crc


def finish_members(
    units: Iterable[Iterable[Range]], storage: Storage, memory: int, advance: Callable[[int], None]
) -> None:
    """Read what is left of the zip members that no one unit reads whole, so that their CRCs are checked too.

    Another process may have written a unit, or the job may leave out a few rows. Such rows are not downloaded.
    """
    used: dict[Member, list[Range]] = defaultdict(list)
    readers: Counter[Member] = Counter()
    for ranges in units if storage.crcs.has_members else ():
        found = [(member, span) for span in ranges for member in storage.crcs.within(span) if not member.is_sound]
        readers.update({member for member, _ in found})
        for member, (file, start, stop) in found:
            used[member].append(Range(file, max(start, member.data.start), min(stop, member.data.stop)))
    left: list[Range] = []
    for member, spans in used.items():
        share = sum(span.size for span in merge_ranges(spans)) / member.data.size
        if readers[member] > 1 if share == 1 else share >= MOSTLY and member.data.file.is_local:
            left += member.unread(*member.data[1:])
    for data in _blocks(left, storage, memory):
        advance(len(data))


def _blocks(spans: list[Range], storage: Storage, memory: int) -> Iterator[memoryview]:
    storage.fetch(spans)
    bundles = ([(None, Stored.dense(DType.U8, (span.size,), span.file, span.start))] for span in spans)
    with closing(evaluate(bundles, storage.read_into, memory)) as blocks:
        yield from (block.data for (block,) in blocks)
