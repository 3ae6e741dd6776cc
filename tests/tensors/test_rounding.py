import itertools

import numpy as np
import pytest
import torch

from ckptflow.tensors.rounding import FLOATS, cast_into


def patterns(dtype):
    """Every 16-bit value, or every such upper half with the lower halves at which rounding turns."""
    halves = np.arange(1 << 16, dtype=dtype.bits)
    if dtype.itemsize == 2:
        return halves
    lower = [start + step for start in range(0, 1 << 16, 1 << 12) for step in (0, 1, 0xFFF)]
    return np.add.outer(halves << 16, np.array(lower, dtype.bits)).reshape(-1)


@pytest.mark.parametrize("usual_share", [0, 10], ids=["alone", "among weights"])
@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(FLOATS, 2)])
def test_every_value_rounds_as_in_torch(source, target, usual_share):
    values = patterns(source)
    rows = np.full((len(values), 1 + usual_share), np.array(-0.75, source.numpy).view(source.bits))
    rows[:, 0] = values
    out = np.zeros((len(values), 2 + usual_share), target.bits)
    cast_into(out[:, :-1], target, rows, source)

    as_torch = torch.from_numpy(values.view(f"i{source.itemsize}")).view(getattr(torch, source.torch_name))
    expected = as_torch.to(getattr(torch, target.torch_name))
    bits, is_nan = expected.view(torch.uint8).numpy().view(target.bits), expected.isnan().numpy()
    assert np.array_equal(out[~is_nan, 0], bits[~is_nan])
    assert np.isnan(out[is_nan, 0].view(target.numpy).astype(np.float32)).all()
    assert (out[:, 1:-1].view(target.numpy) == -0.75).all()
    assert not out[:, -1].any()
