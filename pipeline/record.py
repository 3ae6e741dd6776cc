"""`ckptflow.json`: what an output was made from, the hashes of its files, and the report."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..checks import Report
from .manifest import Part


class RecordedSource(BaseModel):
    location: str
    revision: str | None
    format: str


class RecordedFile(BaseModel):
    size: int
    fingerprint: str
    parts: list[Part]


class Record(BaseModel):
    format_version: Literal[1] = 1
    ckptflow_version: str
    fingerprint: str
    source: RecordedSource
    recipe: dict[str, Any]
    format: str
    files: dict[str, RecordedFile]
    report: Report

    @classmethod
    def load(cls, path: Path) -> "Record | None":
        """None if the file is absent, damaged, or from a newer release: it then vouches for nothing."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None

    def render(self) -> bytes:
        return (self.model_dump_json(indent=2) + "\n").encode()
