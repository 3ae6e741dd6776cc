"""FP8 weights, each with a scale for every block, channel or tensor."""

from dataclasses import dataclass
from functools import lru_cache

from ...errors import BadInputError, some
from ...storage import Storage
from ...tensors import DType, Tensor
from ...tensors.expressions import Shape
from ...tensors.floats import EXPONENT_KINDS, FP8_KINDS
from ...tensors.operations.scaled import Scaled
from . import Decoded, Encoding, Tensors

USUAL_BLOCK = (128, 128)
SCALE_DTYPES = (DType.F32, DType.BF16, DType.F16, *EXPONENT_KINDS)


@dataclass(frozen=True)
class Fp8(Encoding):
    """A weight has a scale per block of a size in `blocks` or, if `unblocked`, one per channel or one in all."""

    title = "FP8"

    blocks: frozenset[tuple[int, int]] = frozenset()
    unblocked: bool = False

    def __or__(self, other: "Fp8") -> "Fp8":
        return Fp8(self.blocks | other.blocks, self.unblocked or other.unblocked)

    def decode(self, name: str, stored: Tensors, storage: Storage) -> Decoded | None:
        if (weight := stored[name]).dtype not in FP8_KINDS:
            return None
        scale = _scale_name(name, stored)
        return Decoded(name, _scaled(name, weight, scale, stored[scale], self), weight.shape, (scale,))


def _scale_name(name: str, tensors: Tensors) -> str:
    module = name.removesuffix("weight")
    names = (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{module}scale", f"{module}qscale_weight")
    found = [scale for scale in names if scale in tensors]
    if not found:
        raise BadInputError(f"{name} is FP8, but has no scale: the source has neither {names[0]} nor {names[1]}.")
    if len(found) > 1:
        raise BadInputError(f"{name} has more than one scale: {some(found)}. Remove the one that is stale.")
    return found[0]


def _scaled(name: str, weight: Tensor, scale_name: str, scale: Tensor, scheme: Fp8) -> Scaled:
    if scale.dtype not in SCALE_DTYPES:
        raise BadInputError(f"{scale_name} is {scale.dtype}, and an FP8 scale must be a float or an E8M0 exponent.")
    if len(weight.shape) >= 2 and len(scale.shape) == len(weight.shape) + 2 and scale.shape[-3::2] == (1, 1):
        return _scaled_as_by_modelopt(name, weight, scale_name, scale, scheme)
    blocks = _blocks(weight.shape, scale.shape, scheme)
    if blocks and len(weight.shape) == 3 and name.endswith("feed_forward.experts.down_proj") and blocks[1] == 1:
        blocks = None  # fbgemm scales the last axis of Llama 4's, but stores the scales along the middle one
    if not blocks:
        fitting = [f"{list(_grid(weight.shape, block))} for blocks of {list(block)}" for block in sorted(scheme.blocks)]
        fitting += ["one value for each output channel", "one in all"] if scheme.unblocked else []
        raise BadInputError(
            f"{scale_name} has the shape {list(scale.shape)}, but {name}, of shape {list(weight.shape)}, calls for "
            f"{' or '.join(fitting) or 'none'}. Check that the quantization_config belongs to these weights."
        )
    return Scaled(weight, scale, blocks, name)


def _scaled_as_by_modelopt(name: str, weight: Tensor, scale_name: str, scale: Tensor, scheme: Fp8) -> Scaled:
    """Its scale is [blocks down, 1, blocks across, 1], which no scale of another kind is, and no size is stated."""
    axes = len(scale.shape)
    scale = scale.without_axes(axes - 3, axes - 1)
    (rows, columns), (down, across) = weight.shape[-2:], scale.shape[-2:]
    if not _blocks(weight.shape, scale.shape, scheme) and scale.count and not (rows % down or columns % across):
        scheme |= Fp8(frozenset([(rows // down, columns // across)]))
    return _scaled(name, weight, scale_name, scale, scheme)


@lru_cache(maxsize=256)
def _blocks(weight: Shape, scale: Shape, scheme: Fp8) -> Shape | None:
    """How far one scale reaches on each axis of the weight. Edge blocks are partial, so the config must say."""
    if len(weight) < 2 or len(scale) > len(weight) or 0 in weight:
        return None
    stacked = (1,) * (len(weight) - 2)
    fitting = [(*stacked, *block) for block in scheme.blocks if _grid(weight, block) == scale]
    if fitting:
        readings = {tuple(map(min, blocks, weight)) for blocks in fitting}
        return readings.pop() if len(readings) == 1 else None
    if scale in ((), (1,)):
        return weight
    padded = scale + (1,) * (len(weight) - len(scale))
    is_broadcast = all(count in (1, length) for count, length in zip(padded, weight, strict=True))
    is_by_output = padded[-1] == 1 or (len(weight) == 3 and padded[1] == 1)  # stacked experts may be [E, in, out]
    if scheme.unblocked and is_broadcast and is_by_output:
        return tuple(length // count for count, length in zip(padded, weight, strict=True))
    return None


def _grid(weight: Shape, block: tuple[int, int]) -> Shape:
    return (*weight[:-2], *(-(-length // size) for length, size in zip(weight[-2:], block, strict=False)))
