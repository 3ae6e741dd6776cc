"""Files that huggingface_hub has downloaded already are read from its cache, which is never written to."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from huggingface_hub import constants, is_offline_mode

from ...errors import BadInputError, StoppedError
from ..files import Backend, File, Listing, Range, matches_checksum
from ..local.disk import LocalDisk, pin

CHUNK = 1 << 20
HASHED_FOR_A_HEADER = 64 << 20  # for a larger file it is quicker to download the header


class WithHubCache:
    """A copy is used only once it has matched the Hub's checksum. Everything else goes to `remote`."""

    def __init__(self, remote: Backend, stop: threading.Event) -> None:
        self._remote = remote
        self._stop = stop
        self._disk = LocalDisk()
        self._copies: dict[File, File | None] = {}
        self._locks: dict[File, threading.Lock] = {}

    def list_folder(self, location: str) -> Listing:
        return self._remote.list_folder(location)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        copy = self._verified(file) if file.size <= HASHED_FOR_A_HEADER else self._copies.get(file)
        if not copy and is_offline_mode() and file not in self._copies:  # a header: `fetch` checks a file that is used
            copy = _candidate(file)
        if copy:
            try:
                return self._disk.read_into(copy, offset, buffer)
            except BadInputError:  # it was deleted or changed meanwhile
                self._copies[file] = None
        return self._remote.read_into(file, offset, buffer)

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        present = {file for file in {item.file for item in ranges} if self._copies.get(file, _candidate(file))}
        return self._remote.bytes_to_fetch([item for item in ranges if item.file not in present])

    def fetch(self, ranges: Sequence[Range]) -> None:
        self._remote.fetch([item for item in ranges if not self._verified(item.file)])

    def bytes_to_confirm(self, file: File) -> int:
        return 0 if self._copies.get(file) else self._remote.bytes_to_confirm(file)

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        return bool(self._verified(file) if is_offline_mode() else self._copies.get(file)) or self._remote.confirm(
            file, advance
        )

    def distrust(self) -> None:
        self._remote.distrust()

    def _verified(self, file: File) -> File | None:
        with self._locks.setdefault(file, threading.Lock()):
            if file not in self._copies:
                copy = _candidate(file)
                try:
                    self._copies[file] = copy if copy and matches_checksum(file, self._chunks(copy)) else None
                except OSError:
                    self._copies[file] = None
            if not self._copies[file] and is_offline_mode():
                raise BadInputError(
                    f"The cached copy of {file.location} does not match its checksum, and HF_HUB_OFFLINE is set. "
                    "Unset it, or download the file again."
                )
            return self._copies[file]

    def _chunks(self, copy: File) -> Iterator[bytes]:
        with open(copy.location, "rb") as stream:
            while chunk := stream.read(CHUNK):
                if self._stop.is_set():
                    raise StoppedError("The job was stopped.")
                yield chunk


def folder_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _candidate(file: File) -> File | None:
    """Blobs are named by checksum, so any revision's will do. Without symbolic links, there are only snapshots."""
    repository, _, rest = file.location.removeprefix("hf://").partition("@")
    folder = folder_of(repository)
    for path in (folder / "blobs" / file.identity.partition(":")[2], folder / "snapshots" / rest):
        if os.path.isfile(path) and (status := path.stat()).st_size == file.size:
            return pin(str(path), status)
    return None
