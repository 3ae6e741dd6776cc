"""Reads any range of a gzipped file without unpacking it, by restarting the decompressor from saved states."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ...errors import BadInputError, StoppedError
from ...storage import File, Storage
from .. import limits

SIGNATURE = b"\x1f\x8b"
GZIP = 31  # zlib's name for the gzip wrapper, whose CRC it checks
INPUT = 32 << 10  # a saved state keeps the input that it has not used yet
STEP = 1 << 20
USUAL_RATIO = 100  # at most; weights hardly shrink at all
MOST_STATES = 512  # of each kind; one takes at most 100 kB


class _State(NamedTuple):
    produced: int
    consumed: int
    decompressor: Any


class _Index:
    """`lasting` states are spread over the whole file. `recent` ones let a reader go on near where it stopped."""

    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file = storage, file
        self._lock = threading.Lock()
        self._recent: deque[_State] = deque(maxlen=MOST_STATES)
        self._lasting = [_State(0, 0, zlib_ng.decompressobj(GZIP))]
        self.size, spacing = 0, STEP
        for _, state in self._inflate(self._lasting[0]):
            self.size = state.produced
            limits.INFLATED.require(state.produced - USUAL_RATIO * state.consumed, file.location)
            if state.produced - self._lasting[-1].produced >= spacing:
                self._lasting.append(_saved(state))
            if len(self._lasting) > MOST_STATES:
                self._lasting, spacing = self._lasting[::2], 2 * spacing

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            earlier = (state for state in (*self._lasting, *self._recent) if state.produced <= offset)
            start = max(earlier, key=lambda state: state.produced)
        stop = offset + len(buffer)
        for data, state in self._inflate(start):
            first = state.produced - len(data)
            low, high = max(first, offset), min(state.produced, stop)
            if low < high:
                buffer[low - offset : high - offset] = memoryview(data)[low - first : high - first]
            if state.produced >= stop:
                return
            if state.produced - start.produced >= STEP:
                start = _saved(state)
                with self._lock:
                    self._recent.append(start)

    def _inflate(self, state: _State) -> Iterator[tuple[bytes, _State]]:
        """Each piece of output, and the state after it, which holds until the next piece is asked for."""
        produced, consumed, decompressor = _saved(state)
        pending = b""
        while True:
            if self._storage.stop.is_set():
                raise StoppedError
            pending = pending or self._storage.read(self._file, consumed, min(INPUT, self._file.size - consumed))
            if decompressor is None:
                if not pending.strip(b"\0"):
                    return
                decompressor = zlib_ng.decompressobj(GZIP)  # pigz and bgzip write several streams in a row
            try:
                data = decompressor.decompress(pending, STEP)
            except zlib_ng.error as error:  # type: ignore[misc]
                raise self._damaged(str(error)) from None
            if not (data or pending or decompressor.eof):
                raise self._damaged("its gzip stream does not end")
            rest = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            produced, consumed, pending = produced + len(data), consumed + len(pending) - len(rest), rest
            decompressor = None if decompressor.eof else decompressor
            yield data, _State(produced, consumed, decompressor)

    def _damaged(self, cause: str) -> BadInputError:
        return BadInputError(f"{self._file.location} is cut off or damaged: {cause}. Download or copy it again.")


def _saved(state: _State) -> _State:
    return state._replace(decompressor=state.decompressor and state.decompressor.copy())


def opened(storage: Storage, file: File) -> File:
    """The decompressed content, as a file. This reads the whole source once."""
    if not storage.is_streaming:
        storage.fetch([file.whole])
    index = _Index(storage, file)
    return storage.derive(file, "gunzip", index.size, index.read_into)
