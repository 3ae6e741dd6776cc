"""Megatron-Bridge 0.8 builds each current family from the run_config.yaml that is written, and loads its weights."""

import pytest
from safetensors.torch import load_file

from support import current
from support.current import case
from support.jobs import made
from support.models import assert_same_weights, weights
from support.oracles import bridge_failures, largest_difference
from support.sampling import sampled

pytestmark = pytest.mark.conformance
CASES = sampled(current.CASES)
# Bridge also exports these from several ranks, and imports them at that layout.
CUT = ("deepseek_v3", "minimax_m2", "nemotron_h", "qwen3_next", "qwen3_5_text")
CUT += ("beam", "exaone_moe", "mimo_v2_flash")
PARALLEL = [name for name in CASES if name in CUT]
# Where Bridge's export leaves the padding in the embedding.
UNPADDED = ("nemotron_h",)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("current")


@pytest.fixture(scope="module")
def failures(work):
    lines = {}
    for name in CASES:
        hf, ep = case(name) / "hf", current.experts(name)
        multiple = 1 if current.model_type(name) in UNPADDED else 128
        ours = made(hf, work / name, to="bridge", tp=2, pp=current.stages(name), ep=ep, vocab_multiple=multiple)
        lines[name, "logits"] = [ours, "--hf", hf, "--logits", work / f"{name}.safetensors"]
        lines[name, "export"] = ["export", ours, "--hf", hf, work / f"{name}.export"]
        if name in PARALLEL:
            layout = ["--tp", 2, "--pp", 2, "--ep", ep, "--etp", 3 - ep]
            lines[name, "parallel"] = ["export", ours, "--hf", hf, work / f"{name}.parallel", *layout]
            lines[name, "import"] = ["import", hf, work / f"{name}.import", *layout]
    return bridge_failures(lines)


def assert_is_the_source(folder, name):
    """Megatron keeps a few small tensors in float32, and Bridge may leave out a prediction layer's copies."""
    found, right = (
        {key: tensor.float() for key, tensor in weights(own).items()} for own in (folder, case(name) / "hf")
    )
    copies = [key for key in right if "layers." in key and key.endswith((".embed_tokens.weight", ".head.weight"))]
    assert_same_weights({key: right[key] for key in copies} | found, right)


@pytest.mark.parametrize("name", CASES)
def test_bridge_gives_the_logits_of_transformers(work, failures, name):
    assert not failures[name, "logits"], failures[name, "logits"]
    padded, right = load_file(work / f"{name}.safetensors")["logits"], current.right_logits(name)
    assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "export") for name in CASES), *((name, "parallel") for name in PARALLEL)]
)
def test_bridges_export_has_the_tensors_of_the_source(work, failures, name, kind):
    assert not failures[name, kind], failures[name, kind]
    assert_is_the_source(work / f"{name}.{kind}", name)


@pytest.mark.parametrize("name", PARALLEL)
def test_what_bridge_saves_from_several_ranks_becomes_the_source(work, failures, out, name):
    assert not failures[name, "import"], failures[name, "import"]
    assert_is_the_source(made(work / f"{name}.import", out, to="hf"), name)
