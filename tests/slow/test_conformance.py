"""Real Megatron-Core loads every family in every format, and computes what transformers computes from the source."""

import pytest

from support import families
from support.families import MODELS, WITH_EXPERTS
from support.family_table import CONFIRMED_BY
from support.jobs import made
from support.oracles import batch_logits, largest_difference
from support.sampling import sampled

pytestmark = pytest.mark.conformance

CASES = [(name, to) for name in sampled(MODELS) for to in CONFIRMED_BY]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return families.Shelf(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def core_logits(shelf, tmp_path_factory):
    """Each is loaded at TP 2 and PP 2, and EP 2 with experts. Bridge's and NeMo's weights are written unsharded."""
    lines = {}
    for name, to in CASES:
        layout = {"tp": 2, "pp": 2, "ep": 2 if name in WITH_EXPERTS else 1}
        written = layout if to.startswith("megatron") else {"allow": families.allowed_for(name, to)}
        out = made(shelf[name].folder, tmp_path_factory.mktemp("made") / name, to=to, **written)
        lines[name, to] = [out, "--config", shelf[name].twin / "config.json", "--extra-state", "engine"]
        lines[name, to] += [word for axis, size in layout.items() for word in (f"--{axis}", size)]
    return batch_logits("megatron", lines)


@pytest.mark.parametrize(("name", "to"), CASES)
def test_megatron_core_gives_the_logits_of_transformers(shelf, core_logits, name, to):
    assert largest_difference(core_logits[name, to], shelf[name].logits) < 1e-4
