"""What a format offers: it detects a folder, reads it into a `Checkpoint`, and plans the files of a new one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..containers import Segment
from ..hazards import Hazard
from ..model import Checkpoint, Config, Layout, Naming
from ..storage import File, Folder, Storage

Files = dict[str, list[Segment]]
FusedOrder = Literal["interleaved", "stacked"]


class Laned(list[Segment]):
    """A file that holds several ranks, one after the other. Each is a lane, and is written as if it were a file.

    `groups` says how many tensors each lane has, in the file's order, and which lanes are written side by side.
    """

    def __init__(self, segments: list[Segment], groups: list[list[int]]) -> None:
        super().__init__(segments)
        self.groups = groups


@dataclass(frozen=True)
class SourceOptions:
    """What the user says about a source that it does not say itself.

    --config fills one of three fields: `config` for a config.json, `params` for a params.json, and `hparams` for YAML.
    `tokenizer` is for a reader that cannot do without one. For the others it is swapped in afterwards.
    """

    config: Config | None = None
    model_type: str | None = None
    params: Config | None = None
    hparams: Config | None = None
    checkpoint_name: str | None = None
    megatron_legacy: bool = False
    old_rotary_layout: bool = False
    fused_order: FusedOrder | None = None
    tokenizer: Mapping[str, File] | None = None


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
    `how_to_load` names its paths with the marks of `load_line`.
    """

    groups: list[Files]
    how_to_load: str
    warnings: tuple[str, ...] = ()
    hazards: tuple[Hazard, ...] = ()

    def files(self) -> Iterator[tuple[str, list[Segment]]]:
        for group in self.groups:
            yield from group.items()


@dataclass(frozen=True)
class Format:
    """`read` and `plan` touch headers only, and refuse all that the headers show to be wrong.

    `takes` names the fields of `SourceOptions`, beside `config` and `model_type`, that `read` heeds.
    `examine` checks what `read` had to assume against samples of the weights, before a job converts them.
    `written_as` names the default target of a format that is only read.
    A naming without rules, whose models need not be of a family, has a way of its own to and from the other namings:
    `adopt` brings a checkpoint under it, and `export` brings one under a naming with rules or under Hugging Face's.
    """

    name: str
    naming: Naming
    has_ranks: bool
    detect: Callable[[Folder], bool]
    read: Callable[[Folder, SourceOptions], Checkpoint]
    plan: Callable[[Checkpoint, TargetOptions], Output]
    default_layout: Layout = field(default_factory=Layout)
    takes: tuple[str, ...] = ()
    examine: Callable[[Checkpoint, Storage], Checkpoint] = lambda checkpoint, _storage: checkpoint
    written_as: str | None = None
    adopt: Callable[[Checkpoint, Storage], Checkpoint] = lambda checkpoint, _storage: checkpoint
    export: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
