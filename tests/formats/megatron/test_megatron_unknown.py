"""A torch_dist checkpoint of no known family is resharded, cast and inspected from its own index."""

import json
import shutil

import pytest
import torch
import yaml
from torch.distributed.checkpoint import FileSystemReader

from ckptflow.cli.app import run as cli
from support.current import case
from support.jobs import made, refuses, run
from support.judges import distributed_state
from support.models import assert_same_weights
from support.ranks import load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
ITERATION = "iter_0000000"


@pytest.fixture
def unknown(tmp_path):
    """Bridge's own import, of a class and with a setting that no family has."""
    folder = shutil.copytree(case("nemotron_h") / "checkpoint", tmp_path / "unknown")
    text = (file := folder / ITERATION / "run_config.yaml").read_text()
    file.write_text(text.replace("BridgeHybridModel", "OtherModel").replace("use_mup: false", "use_mup: true"))
    return folder


def stored(checkpoint):
    return distributed_state(next(checkpoint.glob("*/.metadata")).parent)


def keys(iteration):
    return FileSystemReader(iteration).read_metadata().state_dict_metadata


def test_bridge_keeps_every_key_and_all_settings_but_the_sizes(unknown, out, capsys):
    result = run(unknown, out, tp=2, pp=2, ep=2, etp=2)
    assert "The model is not known" in result.report.warnings[0]
    assert_same_weights(stored(out), stored(unknown))
    assert keys(out / ITERATION).keys() == keys(unknown / ITERATION).keys() - {"common_state/shard_0_1"}
    assert len(keys(out / ITERATION)["embedding.word_embeddings.weight"].chunks) == 2
    before, after = (yaml.safe_load((own / ITERATION / "run_config.yaml").read_text()) for own in (unknown, out))
    sizes = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    before["model"]["transformer"] |= {f"{name}_parallel_size": 2 for name in sizes} | {"sequence_parallel": True}
    assert after == before
    cli(["inspect", str(out), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [found[name] for name in ("family", "tp", "pp", "ep", "etp")] == [None, 2, 2, 2, 2]


def test_a_cast_spares_the_routers_bias(unknown, out):
    run(unknown, out, dtype="bf16")
    right = {name: own if "expert_bias" in name else own.bfloat16() for name, own in stored(unknown).items()}
    assert_same_weights(stored(out), right)
    assert yaml.safe_load((out / ITERATION / "run_config.yaml").read_text())["model"]["transformer"]["bf16"]
    assert not (out / "huggingface" / "config.json").exists()


def test_args_are_carried_with_the_new_sizes(fixtures, tmp_path, out):
    source = shutil.copytree(fixtures / "llama-tied-dist-tp2-pp2" / "checkpoint", tmp_path / "source")
    (iteration,) = source.glob("iter_*")
    common = load(iteration / "common.pt")
    common["args"].qk_l2_norm, common["args"].attention_backend = True, None
    torch.save(common, iteration / "common.pt")
    run(source, out, tp=4, pp=1, dtype="fp16")
    args = load(out / "release" / "common.pt")["args"]
    assert (args.qk_l2_norm, args.tensor_model_parallel_size, args.pipeline_model_parallel_size) == (True, 4, 1)
    assert (args.params_dtype, args.fp16, args.padded_vocab_size % 4) == (torch.float16, True, 0)
    assert_same_weights(stored(out), {name: own.half() for name, own in stored(source).items()})


@pytest.mark.parametrize("name", ["mixtral-dist-tp2", "mixtral-dist-singleton", "llama-dist-per-layer"])
def test_a_bare_checkpoint_is_still_its_model_afterwards(fixtures, tmp_path, out, name):
    there = made(fixtures / name / "checkpoint", tmp_path / "there", tp=4, pp=2)
    hf = fixtures / name / "hf"
    assert_same_weights(made(there, out, to="hf", config=hf / "config.json"), hf)


def test_what_needs_the_model_is_refused(unknown, fixtures, out):
    for options in ({"to": "hf"}, {"to": "megatron-ranks"}, {"layers": 2}, {"fill": "random"}, {"validate": "logits"}):
        refuses("use_mup", unknown, out, **options)
    refuses("TP 3 does not divide the checkpoint's num_attention_heads", unknown, out, tp=3)
    refuses("PP 3 does not divide the 4 layers", unknown, out, pp=3)
    refuses("does not state its architecture", fixtures / "llama-dist-tp2" / "checkpoint", out, to="bridge")
