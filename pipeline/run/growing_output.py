"""An output that is still being written, as a folder that a format's reader can open."""

from collections import defaultdict
from functools import partial

from ...containers import Crc, Segment
from ...errors import CheckFailedError
from ...storage import File, Folder, Range, Storage
from ...tensors import DType, Stored
from ..manifest import Entry
from ..plan.units import Plan
from ..staging import Staging


class GrowingOutput:
    """At first it has the planned headers and side files, and zeros for weights. `show` puts in what is staged.

    From then on a tensor that is not staged cannot be read, so that no check passes on anything but staged bytes.
    """

    def __init__(self, storage: Storage, plan: Plan, staging: Staging) -> None:
        self._storage, self._plan, self._staging = storage, plan, staging
        self._staged: dict[str, list[tuple[int, Range]]] = defaultdict(list)
        self._planned = {
            name: storage.outputs.derive(File(name, file.size, file.fingerprint), "planned", file.size, read)
            for name, file in plan.files.items()
            for read in [partial(self._read_planned, name)]
        }
        self.folder = Folder(storage, storage.join({name: [file.whole] for name, file in self._planned.items()}))

    def show(self, entry: Entry) -> None:
        for name, written in entry.files.items():
            planned, staged, ranges, position = self._planned[name], self._staged[name], [], 0
            staged += zip(
                (part.offset for part in written.parts), self._staging.parts(name, planned.size, written), strict=True
            )
            for offset, span in sorted(staged):
                ranges += [Range(planned, position, offset), span]
                position = offset + span.size
            ranges.append(Range(planned, position, planned.size))
            self._storage.rejoin(self.folder.require(name, "it is planned"), [span for span in ranges if span.size])

    def release(self, entry: Entry) -> None:
        for name, written in entry.files.items():
            self._staging.release(self._staging.parts(name, self._planned[name].size, written))

    def _read_planned(self, name: str, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        for start, stop, segment in self._plan.files[name].segments(offset, end):
            self._read_segment(segment, max(offset - start, 0), buffer[max(start - offset, 0) : stop - offset])

    def _read_segment(self, segment: Segment, offset: int, buffer: memoryview) -> None:
        if isinstance(segment, bytes):
            buffer[:] = segment[offset : offset + len(buffer)]
        elif self._staged and not isinstance(segment, Crc):
            raise CheckFailedError("These bytes are not written yet.")
        elif isinstance(segment, Stored) and segment.dtype == DType.U8 and segment.span == segment.file.whole:
            self._storage.read_into(segment.file, segment.offset + offset, buffer)
        else:
            buffer[:] = bytes(len(buffer))
