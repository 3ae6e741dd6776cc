"""What a reader of an archive or of a Lightning checkpoint has found, before it is made a `Checkpoint`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...model import Config, Dropped, Layout
from ...storage import File, Storage
from .merging import Rank, Whole
from .tokenizers.artifacts import ArtifactField, Members


@dataclass
class Found:
    """The weights are either `ranks`, at `layout`, or `whole`. `find` looks for a file that is not a member."""

    storage: Storage
    where: str
    fields: Config
    ranks: list[Rank] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)
    whole: Whole | None = None
    members: Members = field(default_factory=dict)
    find: Callable[[ArtifactField], File | None] | None = None
    dropped: list[Dropped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
