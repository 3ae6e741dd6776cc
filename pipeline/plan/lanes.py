"""A file as lanes of runs. A run is a tensor and the glue that follows it, and a file's first run has no tensor.

Only numbers are kept, once for all files of one pattern. Pieces and glue are made when a unit asks for them.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import Literal, NamedTuple

from ...containers import Crc, Segment, limits, size_of
from ...containers.lazy_files import Content, Rendered, Sharded
from ...containers.segments import FileCrc
from ...formats.base import Laned
from ...tensors import Tensor
from .fingerprints import as_json

OUTPUT = "The output that the config describes"
ABSENT = -1
NEVER = (1 << 63) - 1  # beyond every offset

# Of a run: its tensor's offset and size, its glue's size, and the first offset that its CRCs cover.
Measures = tuple[int, int, int, int]


class CrcOf(NamedTuple):
    """The CRC-32 of a range of the same file. `literals` are the range's bytes between tensors, by their offsets."""

    start: int
    stop: int
    literals: tuple[tuple[int, bytes], ...] = ()
    byte_order: Literal["little", "big"] = "little"


class Lane(NamedTuple):
    """A stretch of a file that is written in order. Most files are one lane."""

    file: str
    number: int


class Piece(NamedTuple):
    """A tensor, or consecutive rows of one, at its place in a file."""

    lane: Lane
    offset: int
    tensor: Tensor
    needs_crc: bool


class Glue(NamedTuple):
    """What lies between tensors: headers, padding and checksums."""

    lane: Lane
    offset: int
    content: bytes | CrcOf


class Outline:
    """Where segments and runs lie. Run `n` has the segments from `bounds[n]`, its tensor, to `bounds[n + 1]`."""

    def __init__(self, segments: Sequence[Segment], sizes: Iterable[int]) -> None:
        self.segments = segments
        self.offsets = offsets = array("q", accumulate(sizes, initial=0))
        self.bounds, self.checksummed = array("q", [ABSENT]), bytearray(len(segments))
        self._crc_starts = array("q", [NEVER])
        for at, segment in enumerate(segments):
            if isinstance(segment, FileCrc):
                self._crc_starts[-1], self.checksummed = 0, bytearray([True]) * len(segments)
            elif isinstance(segment, Crc):
                self._crc_starts[-1] = min(self._crc_starts[-1], offsets[at - segment.back])
                self.checksummed[at - segment.back] = True
            elif not isinstance(segment, bytes):
                self.bounds.append(at)
                self._crc_starts.append(NEVER)
        self.bounds.append(len(segments))
        self._starts = array("q", [ABSENT, *(offsets[at] for at in self.bounds[1:-1])])
        self._sizes = array("q", [0, *(offsets[at + 1] - offsets[at] for at in self.bounds[1:-1])])
        glue = (offsets[stop] - offsets[at + 1] if at + 1 < stop else ABSENT for at, stop in pairwise(self.bounds))
        self._glue_sizes = array("q", glue)

    def measures(self) -> Iterator[Measures]:
        return zip(self._starts, self._sizes, self._glue_sizes, self._crc_starts, strict=True)


@dataclass(frozen=True)
class PlannedFile:
    size: int
    fingerprint: str
    content: Content = field(compare=False, repr=False)
    outline: Outline = field(compare=False, repr=False)

    def segments(self, start: int, stop: int) -> Iterator[tuple[int, int, Segment]]:
        """Those with bytes in this range, each after its own start and stop. A rank's slices are only stand-ins."""
        segments: Sequence[Segment] | Rendered = self.outline.segments
        offsets = self.outline.offsets
        if isinstance(self.content, Rendered):
            segments, offsets = self.content, array("q", accumulate(self.content.sizes, initial=0))
        for at in range(bisect_right(offsets, start) - 1, bisect_left(offsets, min(stop, self.size))):
            if offsets[at] < offsets[at + 1]:
                yield offsets[at], offsets[at + 1], segments[at]


class Track:
    """The runs of one lane. The glue of those that are `deferred` is left to the last unit."""

    __slots__ = ("content", "deferred", "lane", "opening", "outline", "runs")

    def __init__(self, lane: Lane, content: Content, outline: Outline, runs: range) -> None:
        self.lane, self.content, self.outline, self.runs = lane, content, outline, runs
        self.deferred: set[int] = set()
        self.opening = f"[{as_json(lane.file)},"  # of a place in this file, as JSON

    def measures(self) -> Iterator[Measures]:
        return islice(self.outline.measures(), self.runs.start, self.runs.stop)

    def piece(self, run: int) -> Piece:
        outline, at = self.outline, self.outline.bounds[run]
        tensor = self.content.tensor(run - 1) if isinstance(self.content, Sharded) else outline.segments[at]
        assert isinstance(tensor, Tensor)
        return Piece(self.lane, outline.offsets[at], tensor, bool(outline.checksummed[at]))

    def wholes(self) -> Iterable[Tensor]:
        """The tensors that its own are cut from."""
        if isinstance(self.content, Sharded):
            return (share.whole for share in self.content.shares)
        return (self.piece(run).tensor for run in self.runs if run)

    def glue(self, run: int) -> Iterator[Glue]:
        if isinstance(self.content, Rendered):
            offset = 0
            for block in self.content:
                yield Glue(self.lane, offset, block)
                offset += len(block)
            return
        segments, offsets, bounds = self.outline.segments, self.outline.offsets, self.outline.bounds
        for at in range(bounds[run] + 1, bounds[run + 1]):
            if isinstance(segment := segments[at], bytes):
                yield Glue(self.lane, offsets[at], segment)
            elif isinstance(segment, FileCrc):
                covered = zip(offsets, segments[: at - segment.back], strict=False)
                literals = tuple((offset, own) for offset, own in covered if isinstance(own, bytes) and own)
                yield Glue(self.lane, offsets[at], CrcOf(0, offsets[at - segment.back], literals, "big"))
            elif isinstance(segment, Crc):
                yield Glue(self.lane, offsets[at], CrcOf(offsets[at - segment.back], offsets[at - segment.back + 1]))

    def has_glue(self, run: int) -> bool:
        return self.outline.bounds[run] + 1 < self.outline.bounds[run + 1]

    def start_of(self, run: int) -> int:
        return self.outline.offsets[max(self.outline.bounds[run], 0)]

    def glue_span(self, run: int) -> tuple[int, int]:
        return self.outline.offsets[self.outline.bounds[run] + 1], self.start_of(run + 1)

    def glue_places(self, run: int) -> str:
        """As JSON, the file and offset of each piece of the run's glue."""
        bounds, opening = self.outline.bounds, self.opening
        offsets = self.outline.offsets[bounds[run] + 1 : bounds[run + 1]]
        return ",".join([f"{opening}{offset}]" for offset in offsets])


def outlines_of(files: Iterable[tuple[str, Content]]) -> dict[str, Outline]:
    """Files of one pattern have one outline. An output that is too large is refused."""
    outlines, known, total = {}, dict[int, Outline](), 0
    for name, content in files:
        pattern = content.pattern if isinstance(content, Sharded) else content
        if not (outline := known.get(id(pattern))):
            sizes = [pattern.size] if isinstance(pattern, Rendered) else [*map(size_of, pattern)]
            limits.OUTPUT.require(total + sum(sizes), OUTPUT)
            outline = known[id(pattern)] = Outline([b""] if isinstance(pattern, Rendered) else pattern, sizes)
        outlines[name], total = outline, total + outline.offsets[-1]
    limits.OUTPUT.require(total, OUTPUT)
    return outlines


def side_by_side(group: Iterable[str], files: Mapping[str, PlannedFile]) -> list[list[Track]]:
    """The lanes of a group of files, in sets that advance together."""
    sets: list[list[Track]] = [[]]
    for name in group:
        content, outline = files[name].content, files[name].outline
        if isinstance(content, Laned):
            stops = [1 + stop for stop in accumulate(count for counts in content.groups for count in counts)]
            runs = (range(start, min(stop, len(outline.bounds) - 1)) for start, stop in pairwise([0, *stops]))
            tracks = (Track(Lane(name, number), content, outline, own) for number, own in enumerate(runs))
            sets += [[next(tracks) for _ in counts] for counts in content.groups]
        else:
            sets[0].append(Track(Lane(name, 0), content, outline, range(len(outline.bounds) - 1)))
    return sets
