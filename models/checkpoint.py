"""A model in memory: whole lazy tensors, a config, side files, and an account of all that was left out."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..storage import File
from ..tensors import Tensor
from .architecture import Config

if TYPE_CHECKING:
    from .naming import Naming


@dataclass(frozen=True)
class Layout:
    """Tensor- and pipeline-parallel sizes, and the settings that go with them."""

    tp: int = 1
    pp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    vocab_multiple: int = 128


@dataclass(frozen=True)
class Copy:
    """A second stored instance of the tensor `name`, which is dropped on the understanding that it is equal."""

    name: str
    where: str
    kept: Tensor
    other: Tensor


@dataclass(frozen=True)
class Dropped:
    name: str
    rule: str


@dataclass(frozen=True)
class Checkpoint:
    """`config` is in Hugging Face's spelling, whatever the format. Vocabulary padding is already cut off.

    `obstacle` says why the checkpoint can be inspected but not converted. `vocab_is_padded` is set when the source
    does not say where its padding starts, so that `vocab_size` counts the padding too.
    """

    naming: "Naming"
    tensors: dict[str, Tensor]
    config: Config
    side_files: dict[str, File] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    copies: tuple[Copy, ...] = ()
    padding: dict[str, Tensor] = field(default_factory=dict)
    dropped: tuple[Dropped, ...] = ()
    warnings: tuple[str, ...] = ()
    obstacle: str | None = None
    vocab_is_padded: bool = False

    def warn(self, *warnings: str) -> "Checkpoint":
        return replace(self, warnings=self.warnings + warnings)
