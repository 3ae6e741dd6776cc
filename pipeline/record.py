"""`ckptflow.json`: what an output was made from, the hashes of its files, and the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..checks import Report
from ..containers import limits
from ..formats.files.side_files import RECORD
from ..storage import File, Folder
from .manifest import HashedRange, parts_match


def record_name(file_name: str | None) -> str:
    """Beside an output that is one file, the record takes its name, so that several can share a folder."""
    return f"{file_name}.{RECORD}" if file_name else RECORD


class RecordedSource(BaseModel):
    location: str
    revision: str | None
    format: str


class RecordedFile(BaseModel):
    """`stamp` is the ETag on S3 or the checksum on the Hub, with which the file was published."""

    size: int
    fingerprint: str
    parts: list[HashedRange]
    stamp: str | None = None

    def has_size_of(self, file: File) -> bool:
        """And whether the parts cover all of it."""
        stops = [0, *(part.offset + part.size for part in self.parts)]
        return file.size == self.size and [*(part.offset for part in self.parts), self.size] == stops


class Record(BaseModel):
    """`inputs` holds hashes of what the job read. The first release wrote none."""

    format_version: Literal[1] = 1
    ckptflow_version: str
    fingerprint: str
    source: RecordedSource
    adapter: RecordedSource | None = None
    inputs: dict[str, str] | None = None
    recipe: dict[str, Any]
    format: str
    files: dict[str, RecordedFile]
    report: Report

    @classmethod
    def parse(cls, content: bytes | None) -> "Record | None":
        """None if the file is absent, damaged, or from a newer release: it then vouches for nothing."""
        try:
            return cls.model_validate_json(content or b"")
        except ValidationError:
            return None

    @classmethod
    def load(cls, path: Path) -> "Record | None":
        try:
            return cls.parse(path.read_bytes())
        except OSError:
            return None

    @classmethod
    def read(cls, folder: Folder) -> "Record | None":
        is_file = folder.directory is not folder
        file = folder.directory.find(record_name(next(iter(folder.listing.files)) if is_file else None))
        return cls.parse(limits.INDEX.read(folder.storage, file.whole)) if file else None

    def render(self) -> bytes:
        return (self.model_dump_json(indent=2) + "\n").encode()


def is_intact(folder: Folder, name: str, recorded: RecordedFile, advance: Callable[[int], None]) -> bool:
    """Hash a file of an output again."""
    file = folder.directory.find(name)
    return bool(file and recorded.has_size_of(file) and parts_match(folder.storage, file, recorded.parts, advance))
