"""Where the next records of a remote `.ckpt` must lie. It has no index, but its layers repeat but for their numbers."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..storage import Range
from ..tensors.expressions import Shape

LAYER = re.compile(r"(.*?\.)(0|[1-9][0-9]{0,5})(\..*)", re.DOTALL)
LONGEST_LAYER = 1 << 12  # in records


class Record(NamedTuple):
    """`fields` are the bytes between its name and its content."""

    name: str
    dtype: str
    shape: Shape
    fields: bytes
    content: Range


class Guess(NamedTuple):
    record: Record
    header: bytes

    @property
    def place(self) -> Range:
        file, start, _ = self.record.content
        return Range(file, start - len(self.header), start)


def last_layer(records: Sequence[Record]) -> Sequence[Record]:
    """If the newest record begins a layer as the one before it began: one layer's length of records, up to it."""
    stack = LAYER.fullmatch(records[-1].name)
    if not stack or len(records) < 2:
        return ()
    earlier, length = f"{stack[1]}{int(stack[2]) - 1}.", 0
    while length < min(len(records) - 1, LONGEST_LAYER) and records[-2 - length].name.startswith(earlier):
        length += 1
    first, newest = records[-1 - length], records[-1]
    is_alike = length and first.name == earlier + stack[3][1:] and first.fields == newest.fields
    return records[-length:] if is_alike else ()


def repeated(layer: Sequence[Record], header_of: Callable[[str, Record], bytes], end: int) -> Iterator[Guess]:
    """The records that follow if every layer is like this one, as far as they fit before `end`."""
    file, _, position = layer[-1].content
    names = [match for record in layer if (match := LAYER.fullmatch(record.name))]
    for step in range(1, end if len(names) == len(layer) else 0):
        for record, match in zip(layer, names, strict=True):
            header = header_of(name := f"{match[1]}{int(match[2]) + step}{match[3]}", record)
            start, position = position + len(header), position + len(header) + record.content.size
            if position > end:
                return
            yield Guess(record._replace(name=name, content=Range(file, start, position)), header)


def borne_out(guesses: Iterator[Guess], holds: Callable[[Guess], bool], stride: int) -> list[Guess]:
    """Those before the first that fails, from a few samples: a record of another size would shift all that follow."""
    found: list[Guess] = []
    while batch := list(islice(guesses, stride)):
        if not holds(batch[-1]):
            return found + batch[: bisect_left(batch, True, hi=len(batch) - 1, key=lambda guess: not holds(guess))]
        found += batch
        stride *= 8
    return found
