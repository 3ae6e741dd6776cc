"""Test weights: a constant per tensor, or seeded noise, in place of a checkpoint's own values."""

import math
import re
from dataclasses import replace

from ..model.checkpoint import Checkpoint
from ..model.tensor_names import natural_order
from ..tensors import Tensor
from ..tensors.operations.generated import constant, uniform

MULTIPLIER = re.compile(r"(weight|gamma|scale|scalar|_var|_std|\.g|\.D)$")
SPREAD_OF_MULTIPLIERS = 0.1
SPREAD_OF_OFFSETS = 0.02


def fill_constant(checkpoint: Checkpoint) -> Checkpoint:
    """The i-th of n tensors holds i/n. Counting from 1 keeps the first from silencing the model."""
    weights = _weights(checkpoint)
    filled = {
        name: constant(number / len(weights), tensor.dtype, tensor.shape)
        for number, (name, tensor) in enumerate(weights.items(), 1)
    }
    return replace(checkpoint, tensors=checkpoint.tensors | filled)


def fill_random(checkpoint: Checkpoint) -> Checkpoint:
    """A tensor's values depend on its name and shape alone."""
    filled = {name: _noise(name, tensor) for name, tensor in _weights(checkpoint).items()}
    return replace(checkpoint, tensors=checkpoint.tensors | filled)


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Tables of integers are part of a model's structure, and keep their values."""
    names = sorted(checkpoint.tensors, key=natural_order)
    return {name: tensor for name in names if (tensor := checkpoint.tensors[name]).dtype.is_plain_float}


def _noise(name: str, tensor: Tensor) -> Tensor:
    """A matrix has a third of the variance that would keep its input's size, so that depth adds up slowly."""
    shape = tensor.shape
    if len(shape) > 1:
        inputs = max(shape[1:]) if len(shape) == 3 and "conv" not in name else math.prod(shape[1:])
        centre, reach = 0.0, max(inputs, 1) ** -0.5
    elif not shape or MULTIPLIER.search(name):
        centre, reach = 1.0, SPREAD_OF_MULTIPLIERS
    else:
        centre, reach = 0.0, SPREAD_OF_OFFSETS
    return uniform(name, centre, reach, tensor.dtype, shape)
