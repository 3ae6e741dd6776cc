"""What a format offers: it detects a folder, reads it into a `Checkpoint`, and plans the files of a new one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..containers import Segment
from ..models import Checkpoint, Config, Layout, Naming
from ..storage import Folder, Storage

Files = dict[str, list[Segment]]


@dataclass(frozen=True)
class SourceOptions:
    """What the user says about a source that it does not say itself."""

    config: Config | None = None
    model_type: str | None = None


@dataclass(frozen=True)
class TargetOptions:
    """`storage` is for looking into side files."""

    layout: Layout
    max_shard_size: int
    storage: Storage | None = None


@dataclass(frozen=True)
class Output:
    """Every file of a checkpoint to be written, by its path within the destination.

    The files of a group are written side by side. Where they hold slices of one tensor, each should hold its
    slice at the same position among its tensors: the slices then come from one read.
    In `how_to_load`, `{destination}` stands for the location.
    """

    groups: list[Files]
    how_to_load: str
    warnings: tuple[str, ...] = ()

    def files(self) -> Iterator[tuple[str, list[Segment]]]:
        for group in self.groups:
            yield from group.items()


@dataclass(frozen=True)
class Format:
    """`read` and `plan` touch headers only, and refuse all that the headers show to be wrong."""

    name: str
    naming: Naming
    has_ranks: bool
    detect: Callable[[Folder], bool]
    read: Callable[[Folder, SourceOptions], Checkpoint]
    plan: Callable[[Checkpoint, TargetOptions], Output]
    default_layout: Layout = field(default_factory=Layout)
