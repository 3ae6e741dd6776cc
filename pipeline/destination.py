"""A local destination: what it holds now, and whether a job may replace that."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import BadInputError, some
from ..formats.side_files import RECORD
from ..storage.local import disk_errors
from .manifest import parts_match
from .plan import Plan
from .record import Record, RecordedFile


def resolve(location: str, inputs: Iterable[str], cache_dir: Path) -> Path:
    """The destination's real path. `inputs` are the local folder and files that the job reads."""
    if "://" in location:
        raise BadInputError(f"Cannot write to {location.partition('://')[0]}:// locations. Give a local folder.")
    with disk_errors("use the destination", location):
        path = Path(os.path.realpath(os.path.expanduser(location)))
        for used in (Path(os.path.realpath(name)) for name in inputs):
            if used.is_relative_to(path) or path.is_relative_to(used):
                raise BadInputError(f"The destination {path} overlaps the source {used}, which is never written to.")
        # The whole folder is replaced by a rename.
        for what, kept in (("the working directory", Path.cwd()), ("the download cache", cache_dir)):
            if kept.is_relative_to(path):
                raise BadInputError(f"The destination {path} holds {what}. Choose a folder of its own.")
        if os.path.lexists(path) and not (path.is_dir() or path.is_file()):
            raise BadInputError(f"The destination {path} is a device, a pipe or a loop of links. Give a folder.")
        if os.path.ismount(path):
            raise BadInputError(
                f"The destination {path} is a mount point, which cannot be renamed. Choose a folder in it."
            )
        parent = existing_parent(path.parent)
        if not parent.is_dir():
            raise BadInputError(f"Cannot make the destination {path}: {parent} is not a folder.")
    return path


def existing_parent(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


class Destination:
    """The destination as it was when this object was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = Record.load(path / RECORD)
        self.content = {"."} if path.is_file() else _files_under(path)

    def __str__(self) -> str:
        return str(self.path)

    def is_unchanged(self) -> bool:
        now = Destination(self.path)
        return (now.record, now.content) == (self.record, self.content)

    def holds(self, plan: Plan) -> bool:
        """Whether it was made by the same plan, whatever has happened to its files since."""
        return self.record is not None and self.record.fingerprint == plan.fingerprint

    def require_replaceable(self, plan: Plan) -> None:
        """Without --overwrite, a job may only fill an empty place or repair its own output."""
        if not self.content:
            return
        if self.record and self.holds(plan):
            if foreign := sorted(self.content - {RECORD, *plan.files}):
                raise BadInputError(
                    f"{self.path} has been changed, and writing it again would delete {some(foreign)}. "
                    "Move those away, or pass --overwrite."
                )
            return
        if self.record:
            held = f"the output of another recipe, or of another version of the source ({self.record.source.location})"
        else:
            held = "a file" if self.path.is_file() else some(sorted(self.content))
        raise BadInputError(f"The destination {self.path} already holds {held}. Pass --overwrite to replace it.")

    def candidates(self, plan: Plan) -> dict[str, RecordedFile]:
        """Files that the record says are what the plan would write."""
        recorded = self.record.files if self.record else {}
        return {
            name: file
            for name, file in recorded.items()
            if name in self.content and name in plan.files and file.fingerprint == plan.files[name].fingerprint
        }

    def is_intact(self, name: str, file: RecordedFile, advance: Callable[[int], None]) -> bool:
        path = self.path / name
        right_size = path.is_file() and path.stat().st_size == file.size == sum(part.size for part in file.parts)
        return right_size and parts_match(path, file.parts, advance)


def _files_under(path: Path) -> set[str]:
    def refuse(error: OSError) -> None:
        raise error

    found: set[str] = set()
    with disk_errors("read the destination", path):
        for folder, subfolders, names in os.walk(path, onerror=refuse) if path.is_dir() else ():
            links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
            found.update(os.path.relpath(os.path.join(folder, name), path) for name in names + links)
    return found
