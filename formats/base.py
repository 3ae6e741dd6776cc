"""What a format offers: a `Reader` that detects and reads a checkpoint, and a `Writer` that plans the files of one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ..containers import Segment
from ..containers.lazy_files import Content
from ..hazards import Hazard
from ..model import ROLES, Checkpoint, Config, Layout, Naming
from ..storage import File, Folder, Storage
from ..transforms.encodings import Quantiser
from ..transforms.merge.adapter import Adapter

Files = dict[str, Content]
TRANSFORMERS, MEGATRON_CORE = "transformers", "Megatron-Core"  # the frameworks that a check can run


class Laned(list[Segment]):
    """A file that holds several ranks, one after the other. Each is a lane, and is written as if it were a file.

    `groups` says how many tensors each lane has, in the file's order, and which lanes are written side by side.
    """

    def __init__(self, segments: list[Segment], groups: list[list[int]]) -> None:
        super().__init__(segments)
        self.groups = groups


class Sureness(IntEnum):
    """The evidence that a folder is of a format. The best wins, and only the winner may call it damaged."""

    NONE = 0
    HINT = 1  # files that other formats have too
    CLEAR = 2  # the format's own files
    CERTAIN = 3  # and what tells them from those of a format that looks the same

    @classmethod
    def of(cls, is_clear: object) -> "Sureness":
        return cls.CLEAR if is_clear else cls.NONE


@dataclass(frozen=True)
class SourceOptions:
    """What the user says about a source that it does not say itself. `own` has those options that only some take.

    --config is `config` if it is a config.json, and else the option `params`, `hparams` or `adapter_config`.
    `tokenizer` is for a reader that cannot do without one. For the others it is swapped in afterwards.
    A job that writes float32 `wants_masters`, where a run keeps such a copy of its weights.
    """

    config: Config | None = None
    model_type: str | None = None
    tokenizer: Mapping[str, File] | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    wants_masters: bool = False
    exclude: tuple[str, ...] = ()
    pinned_base: str | None = None


@dataclass(frozen=True)
class Adapted(Checkpoint):
    """What a reader gives for a LoRA run: the adapter is still to be merged. Without tensors, the base is elsewhere."""

    adapter: Adapter = field(kw_only=True)

    @classmethod
    def of(cls, base: Checkpoint, adapter: Adapter) -> "Adapted":
        return cls(**vars(base), adapter=adapter)

    @property
    def unmerged(self) -> Checkpoint:
        return Checkpoint(**{name: value for name, value in vars(self).items() if name != "adapter"})


@dataclass(frozen=True)
class TargetOptions:
    """`storage` is for looking into side files. `own` has the options that the writer takes."""

    layout: Layout
    storage: Storage | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    quantiser: Quantiser | None = None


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
    serving: str | None = None  # where it can be served, if that depends on the options

    def files(self) -> Iterator[tuple[str, Content]]:
        for group in self.groups:
            yield from group.items()


@dataclass(frozen=True)
class Reader:
    """`read` touches headers only, and refuses all that they show to be wrong."""

    name: str
    framework: str
    naming: Naming  # of the stored tensors
    detect: Callable[[Folder], Sureness]
    read: Callable[[Folder, SourceOptions], Checkpoint[Any]]
    takes: tuple[str, ...] = ()  # of `SourceOptions.own`, and perhaps `tokenizer`
    reads_named_file: bool = False  # among the several weight files of a folder
    written_as: str | None = None  # the default target, if that has another name
    # The config and side files of a folder whose weights are not needed. None if it takes the weights to tell.
    describe: Callable[[Folder, SourceOptions], Checkpoint[Any] | None] = lambda _folder, _options: None
    # Checks what `read` had to assume against samples of the weights.
    examine: Callable[[Checkpoint[Any], Storage], Checkpoint[Any]] = lambda checkpoint, _storage: checkpoint
    # For another framework: keyed by role, or under Hugging Face's names.
    export: Callable[[Checkpoint[Any]], Checkpoint[Any]] = lambda checkpoint: checkpoint
    # Refuses a choice of side files, made from those that were found, which the format cannot do with.
    require_files: Callable[[Checkpoint[Any], Checkpoint[Any]], None] = lambda _chosen, _found: None
    # The TP, PP and EP that a model of no family can be written at.
    allowed_sizes: Callable[[Checkpoint[Any]], dict[str, list[int]] | None] | None = None


@dataclass(frozen=True)
class Writer:
    """`plan` is given tensors under `naming`, and refuses all that their headers show to be wrong."""

    reader: Reader
    plan: Callable[[Checkpoint[Any], TargetOptions], Output]
    naming: Naming = ROLES
    takes: tuple[str, ...] = ()  # the fields of a recipe that it heeds, of its `Layout` too
    default_layout: Layout = field(default_factory=Layout)
    implied_by: str | None = None  # a destination's suffix
    may_have: str | None = None  # a suffix that implies another format only for other sources
    # Brings a checkpoint under `naming`, if that is its own, and says where the framework computes otherwise.
    adopt: Callable[[Checkpoint[Any], Storage, Reader], Checkpoint[Any]] = lambda checkpoint, _storage, _reader: (
        checkpoint
    )
    require_tokenizer: Callable[[Storage, Mapping[str, File]], object] = lambda _storage, _files: None
    # Raises `CheckFailedError` for what is wrong with an output that was read back, beside its tensors.
    check: Callable[[Checkpoint[Any], Layout], None] = lambda _checkpoint, _layout: None
    quantisers: tuple[Quantiser, ...] = ()  # the choices of --quantize
    widens_vectors: bool = False  # it stores vectors and routers in float32, so --dtype need not round them
    is_final: bool = False  # no job starts from it, and its reader gives only the tensors of an output
    # For a model that cannot be keyed by role. Its own reader says from which sources, and keeps their stored keys.
    as_stored: "Writer | None" = None

    @property
    def name(self) -> str:
        return self.reader.name

    @property
    def framework(self) -> str:
        return self.reader.framework

    @property
    def for_transformers(self) -> bool:
        return self.framework == TRANSFORMERS

    @property
    def has_ranks(self) -> bool:
        return "tp" in self.takes
