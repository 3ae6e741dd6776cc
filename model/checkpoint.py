"""A model in memory: whole lazy tensors, a config, side files, and an account of all that was left out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from ..hazards import Hazard, HazardName
from ..storage import File, Range
from ..tensors import Tensor, cast, pad
from .config_parts import Config
from .naming import Naming
from .structure import EMBEDDING, HEAD, Model, Role

Key = TypeVar("Key", default=str)


@dataclass(frozen=True)
class Layout:
    """Tensor- and pipeline-parallel sizes, and the settings that go with them."""

    tp: int = 1
    pp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    vocab_multiple: int = 128
    ep: int = 1
    pp_split_rank: int | None = None  # an encoder-decoder's first decoder stage
    etp: int | None = None  # the experts' own TP; None where there are none


@dataclass(frozen=True)
class Copy:
    """A second stored instance of the tensor `name`, which is dropped on the understanding that it is equal."""

    name: str
    where: str
    kept: Tensor
    other: Tensor
    layer: int | None = None  # where the name is not one that a cut would know
    may_differ: bool = False  # no logit depends on it, so a difference is only warned of


@dataclass(frozen=True)
class Padding:
    """Rows beyond the vocabulary that belong to the tensor `name`, as stored in the tensor `where`."""

    name: Any  # as the checkpoint's tensors are keyed
    where: str
    rows: Tensor


@dataclass(frozen=True)
class Dropped:
    name: str
    rule: str


DERIVED_RULE = "buffer that is derived from the config"
TIED_RULE = "copy of the tied embedding"


class Checksum(NamedTuple):
    """The CRC-32 that a file states for some of its bytes."""

    content: Range
    crc32: int


MASTER = "param"
STATE_KINDS = (MASTER, "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Run:
    """What a training run needs beside its weights.

    `state` has each of `STATE_KINDS` for every parameter, the tables with all their stored rows. `progress` has the
    counters, the schedule and the optimizer's settings, and `settings` are those that a writer hands on.
    """

    state: dict[str, dict[Role, Tensor]]
    progress: dict[str, Any]
    settings: dict[str, Any]


@dataclass(frozen=True)
class SavedRun:
    """A run that a reader has found. `layouts` are those at which its framework resumes it as it is."""

    form: str
    layouts: str | None
    read: Callable[["Checkpoint[Role]"], "Checkpoint[Role]"]  # gives the checkpoint its `run`, or refuses


@dataclass(frozen=True)
class Checkpoint(Generic[Key]):
    """Tensors are keyed by `Role` where there is a `model`, and else by their names under `naming`.

    `config` is in Hugging Face's spelling, whatever the format. Vocabulary padding is set apart.

    `obstacle` says why the checkpoint can be inspected but not converted. `config_is_derived` is set when the source
    had no such config, and `vocab_is_padded` when it does not say where its padding starts, so that `vocab_size`
    counts the padding too. `settings` are those of the source's framework that change no output, for a writer of the
    same framework to hand on.
    """

    naming: Naming
    tensors: dict[Key, Tensor]
    config: Config
    side_files: dict[str, File] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    copies: tuple[Copy, ...] = ()
    padding: tuple[Padding, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    warnings: tuple[str, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    obstacle: str | None = None
    config_is_derived: bool = False
    vocab_is_padded: bool = False
    is_trained: bool = False  # in the framework that saved it, and not just converted for that
    settings: dict[str, Any] = field(default_factory=dict)
    checksums: tuple[Checksum, ...] = ()
    model: Model | None = None
    saved_run: SavedRun | None = None
    run: Run | None = None

    @property
    def known_model(self) -> Model:
        assert self.model, "its tensors are not keyed by role"
        return self.model

    def weight_files(self) -> set[File]:
        return {source.file for tensor in self.tensors.values() for source in tensor.ranges()}

    def padding_for(self, name: Key, like: Tensor, count: int) -> Tensor:
        """`count` rows of the dtype and width of `like`: the source's own, which training may have used, then zeros."""
        own = next((item.rows for item in self.padding if item.name == name), like.slice(0, 0, 0))
        return pad(cast(own.slice(0, 0, min(count, own.shape[0])), like.dtype, "padding"), 0, count)

    def state(self: "Checkpoint[Role]", kind: str) -> "Checkpoint[Role]":
        """With one kind of the optimizer's state in place of the weights. What is no parameter is left out."""
        assert self.run, "it has no optimizer state"
        tensors, padding, size = dict(self.run.state[kind]), [], self.known_model.facts.vocab_size
        for role in (role for role in (EMBEDDING, HEAD) if role in tensors):
            table = tensors[role]
            tensors[role], rows = table.slice(0, 0, size), table.slice(0, size, table.shape[0])
            padding += [replace(item, rows=rows) for item in self.padding if item.name == role][:1]
        return replace(self, tensors=tensors, padding=tuple(padding), copies=(), run=None)

    def without(self, names: Collection[str], rule: str) -> "Checkpoint[Key]":
        return replace(
            self,
            tensors={name: tensor for name, tensor in self.tensors.items() if name not in names},
            dropped=(*self.dropped, *(Dropped(name, rule) for name in names)),
        )

    def warn(self, *warnings: str) -> "Checkpoint[Key]":
        return replace(self, warnings=self.warnings + warnings)

    def risk(self, name: HazardName, cause: str) -> "Checkpoint[Key]":
        return replace(self, hazards=(*self.hazards, Hazard(name, cause)))
