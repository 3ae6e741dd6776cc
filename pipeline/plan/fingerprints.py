"""Fingerprints: hashes of the JSON that describes a file or a unit. Stored ones depend on that exact text."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import add
from typing import Any

import xxhash

from ...containers import Crc, Segment
from ...containers.lazy_files import Content, Cut, Rendered, Sharded, Share
from ...containers.segments import FileCrc
from ...formats.base import Files
from ...storage import File
from ...tensors import Stored, Tensor
from ...tensors.computed import Computed, Operation
from ...tensors.expressions import Cast, Concatenated, Taken

# Raise this when a fix changes the bytes that an unchanged plan gives, so that older output is not reused.
WRITER_VERSION = 1
TEMPLATES_REMEMBERED = 256
FILE_BLANK = re.compile(r'"\{(\d+)\}",(-?\d+)')
OPERATION_BLANK = re.compile(r'\["(\{\d+\})"\]')

as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def digest(description: Any) -> str:
    return xxhash.xxh3_128_hexdigest(as_json(description).encode())


def fingerprint(description: Any) -> str:
    return digest([WRITER_VERSION, description])


def fingerprint_of_text(pieces: Iterable[str]) -> str:
    """The `fingerprint` of the description whose JSON these add up to."""
    hashed = xxhash.xxh3_128(f"[{WRITER_VERSION},".encode())
    for piece in pieces:
        hashed.update(piece.encode())
    hashed.update(b"]")
    return hashed.hexdigest()


def file_fingerprints(groups: Iterable[Files]) -> dict[str, str]:
    describer = _Describer()
    return {name: found for group in groups for name, found in describer.fingerprints(group)}


class _Describer:
    """Tensors that differ only in what they read are cut and described once, with blanks that each then fills in."""

    def __init__(self) -> None:
        self._glue: dict[int, list[str]] = {}  # by the id of a pattern
        self._templates: dict[tuple[Tensor, Cut], _Templates] = {}

    def fingerprints(self, group: Files) -> Iterator[tuple[str, str]]:
        forms: dict[int, list[tuple[_Templates, list[object]]]] = {}
        for name, content in group.items():
            if isinstance(content, Sharded):
                if id(content.shares) not in forms:
                    forms[id(content.shares)] = [*self._forms(content.shares)]
                rank = content.rank
                tensors = (templates[rank].format(*fillings) for templates, fillings in forms[id(content.shares)])
                yield name, fingerprint_of_text(self._among_glue(content.pattern, tensors))
            else:
                yield name, fingerprint(_describe_file(content))

    def _forms(self, shares: Iterable[Share]) -> Iterator[tuple["_Templates", list[object]]]:
        previous = None
        for whole, cut in shares:
            if whole is not previous:
                fillings: list[object] = []
                previous, form = whole, _with_blanks(whole, fillings, {})
            if (templates := self._templates.get((form, cut))) is None:
                if len(self._templates) >= TEMPLATES_REMEMBERED:
                    self._templates.clear()
                templates = self._templates[form, cut] = _Templates(form, cut)
            yield templates, fillings

    def _among_glue(self, pattern: Sequence[Segment], tensors: Iterable[str]) -> Iterator[str]:
        if id(pattern) not in self._glue:
            spelled = cache(lambda segment: as_json(_describe(segment)))
            listed = ",".join(["\0" if isinstance(own, Tensor) else spelled(own) for own in pattern])
            self._glue[id(pattern)] = [*map(sys.intern, f"[{listed}]".split("\0"))]
        glue = self._glue[id(pattern)]
        yield from map(add, glue, tensors)
        yield glue[-1]


class _Templates(dict[int, str]):
    """For each rank, the JSON of its part as a format string."""

    def __init__(self, form: Tensor, cut: Cut) -> None:
        self._form, self._cut = form, cut

    def __missing__(self, rank: int) -> str:
        text = as_json(self._cut(self._form, rank).describe())
        self[rank] = OPERATION_BLANK.sub(r"\1", FILE_BLANK.sub(r"{\1:\2}", text))
        return self[rank]


@dataclass(frozen=True, slots=True)
class _Blank(Operation):
    number: int

    def describe(self) -> list[Any]:
        return [f"{{{self.number}}}"]


@dataclass(slots=True)
class _Origin:
    """Fills a file's blank with its identity and an offset, which the blank gives relative to `offset`."""

    blank: File
    identity: str
    offset: int

    @classmethod
    def of(cls, view: Stored, number: int) -> "_Origin":
        *_, identity, offset, _ = view.describe()
        return cls(File("", 0, f"{{{number}}}"), as_json(identity), offset)

    def __format__(self, distance: str) -> str:
        return f"{self.identity},{self.offset + int(distance)}"


def _with_blanks(tensor: Tensor, fillings: list[object], origins: dict[File, _Origin]) -> Tensor:
    """Views of one file keep their distances, because those decide whether slices of them are joined."""
    if type(tensor) is Computed:
        fillings.append(as_json(tensor.operation.describe()))
        return Computed(tensor.dtype, tensor.shape, _Blank(len(fillings) - 1), tensor.region, tensor.axes)
    if type(tensor) is Stored:
        if not (origin := origins.get(tensor.file)):
            origin = origins[tensor.file] = _Origin.of(tensor, len(fillings))
            fillings.append(origin)
        return Stored(tensor.dtype, tensor.shape, origin.blank, tensor.offset - origin.offset, tensor.strides)
    if type(tensor) is Concatenated:
        parts = tuple([_with_blanks(part, fillings, origins) for part in tensor.parts])
        return Concatenated(tensor.dtype, tensor.shape, parts, tensor.axis)
    if isinstance(tensor, Cast | Taken):
        return replace(tensor, source=_with_blanks(tensor.source, fillings, origins))
    return tensor


def _describe_file(content: Content) -> list[Any]:
    return [content.digest] if isinstance(content, Rendered) else [_describe(segment) for segment in content]


def _describe(segment: Segment) -> Any:
    if isinstance(segment, Tensor):
        return segment.describe()
    if isinstance(segment, FileCrc):
        return ["file crc", segment.back]
    return segment.back if isinstance(segment, Crc) else xxhash.xxh3_128_hexdigest(segment)
