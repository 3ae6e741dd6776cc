"""What every block is."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from ...tensors.expressions import Shape
from ..partition import COPY, ROWS, Partition

Stated = Mapping[str, Any]
# Every fact of the blocks that have been imported, with its value where a model does not state it.
NEUTRAL: dict[str, Any] = {"num_hidden_layers": None, "num_nextn_predict_layers": 0}
NEUTRAL |= {"layer_blocks": None, "predictor_blocks": None}  # the slots, where each layer is one block
KINDS: list[type["Block"]] = []
Kind = TypeVar("Kind", bound="Block")


class Part(NamedTuple):
    """One tensor of a block, or one for each of `experts`. Matrices are [out, in].

    A part that is `unused` has no effect. Hugging Face leaves it out, and a framework that has room for it gets zeros
    or the part named by `like`.
    """

    name: str
    shape: Shape
    partition: Partition
    parameter: str = "weight"
    experts: int = 0
    unused: bool = False
    like: str | None = None


def linear(name: str, shape: Shape, partition: Partition, bias: bool = False, experts: int = 0) -> Iterator[Part]:
    yield Part(name, shape, partition, experts=experts)
    if bias:
        yield Part(name, shape[:1], ROWS if partition == ROWS else COPY, "bias", experts)


@dataclass(frozen=True, kw_only=True)
class Block:
    slot: ClassVar[str]  # its name in a role; a layer has at most one block for each
    layer_lists: ClassVar[tuple[str, ...]] = ()  # the facts that `marks` can give

    @classmethod
    def of(cls, config: object, **given: Any) -> Self:
        """Fields that are not given are the config's of the same name, if it has them."""
        stated = {field.name: getattr(config, field.name) for field in fields(cls) if hasattr(config, field.name)}
        return cls(**stated | given)

    def parts(self, stream: "Stream") -> Iterable[Part]:
        """In the order of the forward pass."""
        return ()

    def facts(self) -> dict[str, Any]:
        return dict(vars(self))

    def marks(self) -> Iterable[str]:
        """The lists of layers that this block's layer is in, such as `moe_layers`."""
        return self.layer_lists

    def tp_obstacle(self, tp: int) -> str | None:
        """Why so many ranks cannot share it, even where they divide every part."""
        return None

    @classmethod
    def idle(cls, facts: Stated) -> Iterable[str]:
        """The facts that have no effect, given the others."""
        return ()

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        """Those that are handed on, but in which two equal models may differ."""
        return ()


@dataclass_transform(frozen_default=True, kw_only_default=True)
def block(kind: type[Kind]) -> type[Kind]:
    """Makes a frozen dataclass, whose fields become facts."""
    kind = dataclass(frozen=True, kw_only=True)(kind)
    KINDS.append(kind)
    NEUTRAL.update(dict.fromkeys(kind.layer_lists, ()))
    for field in fields(kind):
        NEUTRAL.setdefault(field.name, None if field.default is MISSING else field.default)
    return kind


@block
class Stream(Block):
    """What all blocks of a component share: the width of its hidden state, and how that is normalised."""

    hidden_size: int
    rms_norm_eps: float  # of either kind of norm
    normalization: str = "RMSNorm"  # or LayerNorm, which has a bias
    zero_centered_norm: bool = False  # what is stored is the gain minus 1

    def norm(self, name: str, size: int | None = None, partition: Partition = COPY) -> Iterator[Part]:
        return linear(name, (size or self.hidden_size,), partition, self.normalization == "LayerNorm")
