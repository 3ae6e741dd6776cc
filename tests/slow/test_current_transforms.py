"""Each thing that a job can do, on each current family, from Hugging Face's files and from Megatron's."""

import json
import shutil

import peft
import pytest
import torch

from ckptflow.cli.app import run as cli
from support import current
from support.current import case
from support.jobs import made, run
from support.models import IDS, assert_same_weights, weights
from support.oracles import largest_difference
from support.sampling import sampled

pytestmark = [pytest.mark.conformance, pytest.mark.parametrize("name", sampled(current.CASES))]
ALLOW = {"allow": "different-arithmetic", "dtype": "fp32"}


def from_bridge(name, destination, **options):
    return made(case(name) / "checkpoint", destination, **current.naming(name), **options)


@pytest.mark.parametrize("to", ["megatron", "megatron-ranks", "bridge"])
def test_the_settings_that_are_written_say_all_that_the_config_does(tmp_path, out, name, to):
    shutil.rmtree(made(case(name) / "hf", tmp_path / "there", to=to, validate="none") / "huggingface")
    made(tmp_path / "there", out, to="hf", model_type=current.model_type(name))
    assert_same_weights(out, case(name) / "hf")
    assert largest_difference(current.logits(out), current.right_logits(name)) < 1e-4


def test_a_cut_is_the_same_from_either_side_and_computes_what_those_layers_did(tmp_path, out, name):
    options = ALLOW | {"layers": current.shorter(name)} | ({"experts": 2} if current.experts(name) > 1 else {})
    direct = made(case(name) / "hf", tmp_path / "direct", **options)
    made(from_bridge(name, tmp_path / "cut", to="megatron-ranks", **options), out, to="hf")
    assert len(weights(direct)) < len(weights(case(name) / "hf"))
    assert largest_difference(current.logits(out), current.logits(direct)) < 1e-5
    checked = run(case(name) / "hf", tmp_path / "checked", to="bridge", layers=options["layers"], validate="logits")
    assert "logits" in [check.name for check in checked.report.checks]


def test_logits_are_validated_on_the_way_back(out, name):
    result = run(case(name) / "checkpoint", out, to="hf", validate="logits", **current.naming(name))
    assert "logits" in [check.name for check in result.report.checks]


@pytest.mark.parametrize("source", ["hf", "checkpoint"])
def test_fill_gives_a_model_that_runs(tmp_path, out, name, source):
    naming = current.naming(name) if source == "checkpoint" else {}
    made(case(name) / source, tmp_path / "filled", to="bridge", fill="random", **naming)
    filled, real = weights(made(tmp_path / "filled", out, to="hf")), weights(case(name) / "hf")
    assert {(key, own.shape) for key, own in filled.items()} <= {(key, own.shape) for key, own in real.items()}
    assert current.logits(out).isfinite().all()


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_is_merged_into_either_side(tmp_path, name):
    model = current.load(case(name) / "hf")
    barred = ("lm_head", "out_proj", "gate", "router")  # peft has no adapter for a Mamba's output or a router
    linear = [key for key, module in model.named_modules() if type(module) is torch.nn.Linear]
    targets = [key for key in linear if not key.endswith(barred)]
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets)).eval()
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.05 * weight.requires_grad)
    model.save_pretrained(adapter := tmp_path / "adapter")
    right = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
    assert largest_difference(right, current.right_logits(name)) > 1e-3
    direct = made(case(name) / "hf", tmp_path / "direct", lora=adapter, dtype="fp32")
    there = from_bridge(name, tmp_path / "there", to="megatron", lora=adapter, **ALLOW)
    for merged in (direct, made(there, tmp_path / "back", to="hf")):
        assert largest_difference(current.logits(merged), right) < 2e-4


def test_diff_and_inspect_see_one_model_in_both_formats(capsys, tmp_path, name):
    hf, naming = str(case(name) / "hf"), [f"--model-type={own}" for own in current.naming(name).values()]
    lost = {"config": f"{hf}/config.json"} if name == "gemma3" else {}  # Bridge's import loses two token ids
    ranks = from_bridge(name, tmp_path / "ranks", to="megatron-ranks", tp=2, **lost)
    assert cli(["diff", hf, str(ranks), "--atol=0"]) == 0
    assert cli(["diff", hf, str(case(name) / "checkpoint"), "--atol=0"]) == 0
    assert cli(["diff", hf, str(made(hf, tmp_path / "other", fill="random", to="bridge"))]) == 1
    capsys.readouterr()
    assert cli(["inspect", str(case(name) / "checkpoint"), "--json", *naming]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["family"], found["obstacle"]) == (current.model_type(name), None)
