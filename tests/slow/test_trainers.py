"""Checkpoints that FSDP, the Trainer, DeepSpeed and torchtitan save here and now, at other sizes than the fixtures'."""

import pytest
import torch
from safetensors.torch import load_file

from support.jobs import made, refuses
from support.models import assert_same_weights, load_strictly, logits, weights
from support.oracles import run_script

pytestmark = pytest.mark.trainers

ZERO = ["zero1-bf16", "zero2-fp16", "zero3-fp16", "zero3-experts", "zero3-one-rank"]
FSDP = ["fsdp1-dcp", "fsdp1-verl", "fsdp1-rank-files", "replicated-dcp-fp16", "replicated-verl", "trainer"]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Only the cases of the tests that are to run."""
    cases = {item.callspec.params["case"] for item in request.session.items if item.module is request.module}
    run_script("training/make.py", folder := tmp_path_factory.mktemp("runs"), *sorted(cases))
    return folder


@pytest.mark.parametrize("case", [*FSDP, *ZERO, "torchtitan-qwen3"])
def test_the_export_is_what_save_pretrained_writes(runs, out, case):
    made(runs / case / "checkpoint", out, config=runs / case / "hf")
    assert_same_weights(out, runs / case / "hf")
    load_strictly(out)


@pytest.mark.parametrize("case", ZERO)
def test_float32_gives_the_masters_that_deepspeed_merges(runs, out, case):
    made(runs / case / "checkpoint", out, config=runs / case / "hf", dtype="fp32")
    masters, state = load_file(runs / case / "master.safetensors"), load_strictly(out).state_dict()
    assert_same_weights({name: state[name] for name in masters}, {name: own.float() for name, own in masters.items()})


@pytest.mark.parametrize("case", ["verl-lora", "trainer-lora", "zero2-lora", "zero3-lora"])
def test_a_lora_run_is_merged_as_by_peft(runs, out, case):
    options = {}
    if case == "trainer-lora":  # the Trainer saves no config of the adapter with its shards
        refuses("no adapter_config.json beside it states its lora_alpha", runs / case / "checkpoint", out)
        options = {"config": runs / case / "adapter_config.json"}
    made(runs / case / "checkpoint", out, **options)
    torch.testing.assert_close(weights(out), weights(runs / case / "hf"), atol=1e-6, rtol=0)
    assert (logits(out) - logits(runs / case / "base")).abs().max() > 0.1


@pytest.mark.parametrize("case", ["torchtitan-qwen3"])
def test_torchtitan_gives_the_same_logits(runs, out, case):
    made(runs / case / "checkpoint", out, config=runs / case / "hf")
    torch.testing.assert_close(logits(out), load_file(runs / case / "logits.safetensors")["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero3-fp16", "zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("zero3-fp16", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("zero3-experts", "zero_pp_rank_2_mp_rank_00_model_states.pt"),
        ("zero2-fp16", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    ],
)
def test_ranks_of_different_steps_are_refused(runs, tmp_path, out, case, name):
    (mixed := tmp_path / "mixed").mkdir()
    for file in (runs / case / "checkpoint/global_step2").iterdir():
        (mixed / file.name).hardlink_to(file.parent.with_name("global_step1") / name if file.name == name else file)
    refuses(f"different steps.*{name} is of step 1", mixed, out, config=runs / case / "hf", dtype="fp32")
