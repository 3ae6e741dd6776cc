"""Megatron-Bridge's own classes build each family from the run_config.yaml that is written."""

import pytest

from support import families
from support.families import MODELS
from support.jobs import made
from support.oracles import batch_logits, largest_difference

pytestmark = pytest.mark.conformance

CHANGES = {"gemma2": {"sliding_window": 8}}  # Bridge slides in other layers, so the input must fit the window


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    work = tmp_path_factory.mktemp("bridge")
    sources = {name: families.make(name, work / name, **CHANGES.get(name, {})) for name in MODELS}
    lines = {name: [made(tiny.folder, work / f"{name}.bridge", to="bridge")] for name, tiny in sources.items()}
    return {name: (logits, sources[name].logits) for name, logits in batch_logits("nemo2", lines, "bridge.py").items()}


@pytest.mark.parametrize("name", MODELS)
def test_bridge_gives_the_logits_of_transformers(outcomes, name):
    padded, right = outcomes[name]
    assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4
