"""Megatron-Bridge 0.8 builds each current family from the run_config.yaml that is written, and loads its weights."""

import pytest
from safetensors.torch import load_file

from support import current
from support.current import CASES, case
from support.jobs import made
from support.oracles import bridge_failures, largest_difference

pytestmark = pytest.mark.conformance


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("current")


@pytest.fixture(scope="module")
def failures(work):
    lines = {}
    for name in CASES:
        hf = case(name) / "hf"
        multiple = 1 if name == "nemotron_h" else 128  # Bridge's export leaves the padding in its embedding
        ours = made(hf, work / name, to="bridge", tp=2, pp=2, ep=current.experts(name), vocab_multiple=multiple)
        lines[name, "logits"] = [ours, "--hf", hf, "--logits", work / f"{name}.safetensors"]
        lines[name, "export"] = ["export", ours, "--hf", hf, work / f"{name}.export", "--compare"]
    return bridge_failures(lines)


@pytest.mark.parametrize("name", CASES)
def test_bridge_gives_the_logits_of_transformers(work, failures, name):
    assert not failures[name, "logits"], failures[name, "logits"]
    padded, right = load_file(work / f"{name}.safetensors")["logits"], current.right_logits(name)
    assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_bridges_export_has_the_tensors_of_the_source(failures, name):
    assert not failures[name, "export"], failures[name, "export"]
