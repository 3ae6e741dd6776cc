"""The arithmetic of S3's parts, of reading ahead and of joined files, at sizes that no test could upload."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptflow.storage import File, Folder, Range, Storage, merge_ranges
from ckptflow.storage.cache.read_ahead import ReadAhead
from ckptflow.storage.uploads.s3_assembly import plan_parts
from ckptflow.storage.uploads.s3_rehearsal import Abilities

MIB = 1 << 20
CONTENT = random.Random(0).randbytes(2 * MIB)
REMOTE = File("s3://bucket/file", len(CONTENT), "")


def check_parts(sizes, place="s3://bucket", copies=True, unequal=True):
    ranges = [File(f"{place}/{number:06}", size, "").whole for number, size in enumerate(sizes)]
    parts = list(plan_parts(ranges, Abilities(copies, copies, unequal), 128 * 10**6))
    pieces = [item for part in parts for item in part.ranges]
    assert (pieces, merge_ranges(pieces), sum(item.size for item in pieces)) == (sorted(pieces), ranges, sum(sizes))
    assert len(parts) <= 10_000
    assert all(part.size >= 5 * MIB for part in parts[:-1])
    assert all(part.size <= 5 << 30 for part in parts)
    assert all(len(part.ranges) == 1 for part in parts if part.is_copied)
    assert unequal or all(part.size == parts[0].size >= parts[-1].size for part in parts[:-1])
    return sum(part.size for part in parts if not part.is_copied) / sum(sizes)


@given(
    st.lists(st.integers(1, 100) | st.integers(4 * MIB, 11 * MIB) | st.integers(1, 7 << 30), min_size=1, max_size=20)
)
def test_any_objects_join_within_the_part_limits(sizes):
    check_parts(sizes)
    check_parts([min(size, 99 * MIB) for size in sizes], unequal=False)


def test_a_five_terabyte_file_fits_and_a_usual_one_is_copied_on_the_server():
    check_parts([10**9, 30] * 5400)
    check_parts([16 * 10**6] * 20_000)
    assert check_parts([5 << 40], place="/disk") == 1
    assert check_parts([10**9, 30] * 20) < 0.01
    assert check_parts([10**9, 30] * 5, unequal=False) < 0.02
    assert check_parts([10**9, 30] * 5, copies=False, unequal=False) == 1


class Source:
    def __init__(self):
        self.requests = []

    def download(self, _file, offset, buffer):
        self.requests.append(len(buffer))
        buffer[:] = CONTENT[offset : offset + len(buffer)]


def read(ahead, offset, size):
    ahead.read_into(REMOTE, offset, memoryview(buffer := bytearray(size)))
    assert buffer == CONTENT[offset : offset + size]


SPANS = st.lists(st.tuples(st.integers(0, MIB), st.integers(1, 9000) | st.integers(1, MIB)), max_size=12)


@given(SPANS, SPANS, st.integers(1, 4 * MIB))
def test_reads_are_right_whatever_was_announced(announced, reads, budget):
    ahead = ReadAhead(Source().download, budget)
    ahead.announce([Range(REMOTE, offset, offset + size) for offset, size in announced])
    for offset, size in reads:
        read(ahead, offset, size)


def interleaved(streams, step=16 << 10):
    length = len(CONTENT) // streams
    starts = (stream * length + offset for offset in range(0, length, step) for stream in range(streams))
    return [Range(REMOTE, start, start + step) for start in starts]


def requests_for(reads, *announcements):
    ahead = ReadAhead((source := Source()).download, MIB)
    for needs in announcements:
        ahead.announce(needs)
    for need in reads:
        read(ahead, need.start, need.size)
    return source.requests


@pytest.mark.parametrize(("streams", "most_requests"), [(1, 18), (2, 18), (4, 32)])
def test_streams_that_take_turns_fetch_each_byte_once(streams, most_requests):
    requests = requests_for(needs := interleaved(streams, 64 << 10), needs)
    assert (sum(requests), len(requests) <= most_requests) == (len(CONTENT), True)


@pytest.mark.parametrize("streams", [2, 16])
def test_another_order_than_was_announced_fetches_each_byte_about_once(streams):
    assert sum(requests_for(interleaved(streams, 32 << 10), [REMOTE.whole])) <= len(CONTENT) * 1.25


def test_two_units_at_once_fetch_each_byte_once():
    halves = Range(REMOTE, 0, MIB), Range(REMOTE, MIB, 2 * MIB)
    assert requests_for(interleaved(2), *([half] for half in halves)) == [MIB // 8] * 16


def test_headers_that_are_read_last_come_with_their_neighbours():
    headers = [Range(REMOTE, start, start + 500) for start in range(0, len(CONTENT), 64 << 10)]
    needs = [*(Range(REMOTE, header.stop, header.start + (64 << 10)) for header in headers), *headers]
    with_their_data = sorted(needs)
    for reads in (needs, [*with_their_data, *headers]):
        requests = requests_for(reads, needs)
        assert (sum(requests), len(requests) < len(headers)) == (len(CONTENT), True)


def test_what_is_announced_again_is_downloaded_again():
    """Validation relies on it to notice a download that was damaged."""
    ahead = ReadAhead((source := Source()).download, MIB)
    for size in (100, 50_000) * 2:
        ahead.announce([Range(REMOTE, 0, size)])
        read(ahead, 0, size)
    assert source.requests == [100, 50_000] * 2


def test_no_more_than_the_budget_is_fetched_ahead_of_readers_that_stop():
    parts = [Range(REMOTE, start, start + MIB // 8) for start in range(0, len(CONTENT), MIB // 8)]
    reads = [part._replace(stop=part.start + 20_000) for part in parts[::2]]
    ahead = ReadAhead(Source().download, MIB // 2)
    ahead.announce(parts)
    for need in reads:
        read(ahead, need.start, need.size)
        assert MIB // 8 <= ahead._held_bytes() <= MIB // 2


@given(st.lists(st.binary(max_size=9), max_size=6), st.data())
def test_a_joined_file_reads_as_its_ranges_end_to_end(contents, data):
    storage = Storage(Path("unused"))
    ranges = [Range(storage.outputs.hold("part", b"<" + content + b">"), 1, 1 + len(content)) for content in contents]
    whole, file = b"".join(contents), Folder(storage, storage.join({"a/b": ranges})).find("a/b")
    start = data.draw(st.integers(0, len(whole)))
    size = data.draw(st.integers(0, len(whole) - start))
    assert (file.size, storage.read(file, start, size)) == (len(whole), whole[start : start + size])
