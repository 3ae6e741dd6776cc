"""Real Megatron-Core computes the right logits from a dequantised model and from a merged one."""

import shutil

import pytest

from support import families
from support.adapters import train
from support.fp8 import quantise
from support.jobs import made
from support.models import edit_weights, logits
from support.oracles import batch_logits, largest_difference

pytestmark = pytest.mark.frameworks


def test_megatron_core_loads_fp8_and_lora_outputs(tmp_path):
    fp8 = families.make("deepseek_v3", tmp_path / "fp8").folder
    twin = shutil.copytree(fp8, tmp_path / "twin")
    edit_weights(twin, quantise(fp8))
    dequantised = made(fp8, tmp_path / "dequantised", to="megatron-ranks", dtype="fp32", tp=2)

    base = families.make("qwen3", tmp_path / "base").folder
    trained = train(base, modules_to_save=["lm_head"], use_rslora=True)
    merged = made(base, tmp_path / "merged", lora=trained.adapter, to="megatron", tp=2)

    lines = {
        "fp8": [dequantised, "--config", twin / "config.json"],
        "lora": [merged, "--config", trained.merged / "config.json"],
    }
    found = batch_logits("megatron", lines)
    assert largest_difference(found["fp8"], logits(twin)) < 1e-4
    assert largest_difference(found["lora"], trained.logits) < 1e-4
    assert largest_difference(found["lora"], logits(base)) > 0.1
