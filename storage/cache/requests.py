"""Turns the ranges that a reader needs into few requests."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from ..files import File, Range, merge_ranges

BRIDGED_SHARE = 0.01  # a gap is fetched to save a request only if it is this small beside what follows it
HEADER_GAP = 4 << 10  # or, up to this size, beside what precedes it
PADDING = 1 << 10  # or if it is no larger than this
CRUMB = 32 << 10
STAGE_ENDS = 16
START, STOP = attrgetter("start"), attrgetter("stop")


class Bounds(NamedTuple):
    """In bytes: what is needed at about one time, one request, one run of crumbs, and all crumbs."""

    stage: int
    request: int
    crumb_run: int
    crumbs: int


def bridged(ranges: Iterable[Range], widest: float = math.inf) -> list[Range]:
    """Joins sorted ranges over small gaps."""
    joined: list[Range] = []
    for item in ranges:
        if joined and _is_near(joined[-1], item, widest):
            joined[-1] = joined[-1]._replace(stop=item.stop)
        else:
            joined.append(item)
    return joined


def _is_near(run: Range, item: Range, widest: float) -> bool:
    allowed = max(item.size * BRIDGED_SHARE, min(run.size * BRIDGED_SHARE, HEADER_GAP), PADDING)
    return run.file == item.file and item.start - run.stop <= min(allowed, widest)


def in_order_of_need(needs: Sequence[Range], bounds: Bounds) -> Iterator[list[Range]]:
    """For each request, the needed ranges that it spans. Only what is needed in one stage shares a request."""
    crumbs = _Crumbs(needs, bounds)
    for stage in _stages(needs, bounds):
        wanted = merge_ranges(span for need in stage for span in crumbs.with_neighbours(need))
        requests = list(_requests(wanted, bounds.request))
        places: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for number, spans in enumerate(requests):
            places[spans[0].file].append((spans[-1].stop, number))
        order: dict[int, None] = {}
        for file, start, stop in stage:
            own = places[file]
            order.update((n, None) for _, n in own[bisect_left(own, (start + 1, 0)) : bisect_left(own, (stop, 0)) + 1])
        yield from (requests[number] for number in order | dict.fromkeys(range(len(requests))))


def _stages(needs: Iterable[Range], bounds: Bounds) -> Iterator[list[Range]]:
    stage: list[Range] = []
    size = 0
    for need in (part for whole in needs for part in _cut(whole, bounds.request)):
        stage.append(need)
        # Column slices overlap, so the plain sum only says when to measure.
        if (size := size + need.size) >= bounds.stage:
            size = _size(merge_ranges(stage))
            if size >= bounds.stage * 0.9:
                end = _best_end(stage)
                yield stage[:end]
                stage = stage[end:]
                size = _size(stage)
    yield stage


def _best_end(stage: list[Range]) -> int:
    """Ending amid the slices of a tensor would take a request for each."""

    def bytes_per_run(end: int) -> float:
        return _size(runs := bridged(merge_ranges(stage[:end]))) / len(runs)

    return max(range(len(stage), len(stage) // 2, -(len(stage) // (2 * STAGE_ENDS) + 1)), key=bytes_per_run)


def _size(spans: Iterable[Range]) -> int:
    return sum(span.size for span in spans)


def _requests(wanted: list[Range], largest: int) -> Iterator[list[Range]]:
    at = 0
    for file, start, stop in (part for run in bridged(wanted) for part in _cut(run, largest)):
        spans = []
        while at < len(wanted) and wanted[at].file == file and wanted[at].start < stop:
            spans.append(Range(file, max(start, wanted[at].start), min(stop, wanted[at].stop)))
            if wanted[at].stop > stop:
                break
            at += 1
        if spans:
            yield spans


def _cut(span: Range, largest: int) -> Iterator[Range]:
    step = -(-span.size // -(-span.size // largest)) if span.size else 1
    return (Range(span.file, at, min(at + step, span.stop)) for at in range(span.start, span.stop, step))


class _Crumbs:
    """Headers and vectors are needed out of the file's order. Each run of them goes with its first neighbour."""

    def __init__(self, needs: Iterable[Range], bounds: Bounds) -> None:
        self._runs: dict[File, list[Range]] = defaultdict(list)
        self._taken: set[Range] = set()
        small = sorted(dict.fromkeys(need for need in needs if need.size <= CRUMB), key=attrgetter("size"))
        fitting = bisect_right([*accumulate(need.size for need in small)], bounds.crumbs)
        for run in bridged(merge_ranges(small[:fitting])):
            self._runs[run.file] += _cut(run, bounds.crumb_run)

    def with_neighbours(self, need: Range) -> list[Range]:
        """What to fetch for this need: nothing, if it went with an earlier one."""
        runs = self._runs[need.file]
        first = bisect_left(runs, need.start - PADDING, key=STOP)
        near = runs[first : bisect_right(runs, need.stop + PADDING, key=START)]
        new = [run for run in near if run not in self._taken]
        self._taken.update(new)
        is_crumb = any(run.start <= need.start and need.stop <= run.stop for run in merge_ranges(near))
        return new if is_crumb else [need, *new]
