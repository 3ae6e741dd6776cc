"""Megatron-Bridge's own classes build each of the older families from what is written."""

import shutil

import pytest
from safetensors.torch import load_file

from support import families
from support.current import case
from support.families import MODELS
from support.jobs import made
from support.oracles import batch_logits, bridge_failures, largest_difference
from support.sampling import sampled

pytestmark = pytest.mark.conformance

REMOVED = {"gemma": {}, "gemma2": {"sliding_window": 8}}  # Bridge 0.3 slides in other layers, so the input must fit
KEPT = sampled(name for name in MODELS if name not in REMOVED)
FROM_ARGS = sampled(["llama", "qwen2-sliding", "gpt2", "nemotron", "mixtral", "qwen3_moe-mixed", "deepseek_v3"])


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return families.Shelf(tmp_path_factory.mktemp("bridge"))


@pytest.fixture(scope="module")
def failures(shelf):
    """The oracle takes only the vocabulary's size from --hf, which must be of a family that Bridge imports."""
    work, lines = shelf.folder, {}
    for name in KEPT:
        ours = made(shelf[name].folder, work / f"{name}.bridge", to="bridge", tp=2, pp=2)
        lines[name, "bridge"] = [ours, "--hf", shelf["llama"].folder, "--logits", work / f"{name}.bridge.logits"]
    from_args = {
        (name, "megatron"): [
            made(shelf[name].folder, work / f"{name}.lm", to="megatron"),
            work / f"{name}.megatron.logits",
        ]
        for name in FROM_ARGS
    }
    return bridge_failures(lines) | bridge_failures(from_args, "from_args.py")


@pytest.mark.parametrize(
    ("name", "to"), [*((name, "bridge") for name in KEPT), *((name, "megatron") for name in FROM_ARGS)]
)
def test_bridge_gives_the_logits_of_transformers(shelf, failures, name, to):
    assert not failures[name, to], failures[name, to]
    padded, right = load_file(shelf.folder / f"{name}.{to}.logits")["logits"], shelf[name].logits
    assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4


def test_an_older_bridge_builds_the_families_that_were_removed(tmp_path):
    sources = {name: families.make(name, tmp_path / name, **changes) for name, changes in REMOVED.items()}
    lines = {name: [made(tiny.folder, tmp_path / f"{name}.bridge", to="bridge")] for name, tiny in sources.items()}
    for name, padded in batch_logits("nemo2", lines, "bridge.py").items():
        right = sources[name].logits
        assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4


def test_bridge_loads_what_was_resharded_and_cast_as_a_model_of_no_known_family(tmp_path):
    def rename(folder, old, new):
        file = folder / "iter_0000000" / "run_config.yaml"
        file.write_text(file.read_text().replace(old, new))
        return folder

    lines = {}
    for name in ("gpt_oss", "qwen3_5_moe"):
        source = rename(shutil.copytree(case(name) / "checkpoint", tmp_path / name), "megatron.bridge.models", "my.own")
        ours = rename(
            made(source, tmp_path / f"{name}.out", tp=2, pp=2, ep=2, dtype="fp32"), "my.own", "megatron.bridge.models"
        )
        lines[name] = [
            "export",
            ours,
            "--hf",
            case(name) / "hf",
            tmp_path / f"{name}.hf",
            "--compare",
            "--tp=2",
            "--etp=1",
        ]
    assert bridge_failures(lines) == dict.fromkeys(lines)
