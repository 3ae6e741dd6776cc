"""Checkpoints that Megatron-Core saves at the layouts of training runs are read with nothing but their own args."""

import json

import pytest
import torch

from ckptflow.families.common.registry import model_of
from ckptflow.formats.megatron.names import TRAINING_STATE_RULE
from support import families
from support.jobs import made, run
from support.models import assert_same_weights, read_json
from support.oracles import run_script

pytestmark = pytest.mark.frameworks

VIRTUAL = {"virtual_pipeline_model_parallel_size": 2}
UNEVEN = {"num_layers_in_first_pipeline_stage": 4, "num_layers_in_last_pipeline_stage": 2}
COUNTED_ENDS = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
LEGACY = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
SINGLETON = {"singleton_local_shards": True}
# The model, its layers, Megatron's ckpt_format, the sizes of TP, PP and EP, and what else the run has.
RUNS = {
    "virtual-bf16-ranks": ("llama-3.1", 4, "torch", (2, 2, 1), {"settings": VIRTUAL, "bf16": True}),
    "virtual-bf16-dist": ("llama-3.1", 4, "torch_dist", (2, 2, 1), {"settings": VIRTUAL, "bf16": True}),
    "virtual-uneven": ("mistral", 10, "torch", (1, 3, 1), {"settings": VIRTUAL | UNEVEN}),
    "counted-ends": ("qwen2-sliding", 10, "torch", (1, 3, 1), {"settings": COUNTED_ENDS}),
    "uneven-deepseek": ("deepseek_v3", 10, "torch", (1, 3, 1), {"settings": UNEVEN}),
    "local-gpt2": ("gpt2", 4, "torch", (2, 1, 1), {"local": True}),
    "local-nemotron": ("nemotron", 4, "torch", (2, 1, 1), {"local": True}),
    "local-deepseek-ranks": ("deepseek_v3", 4, "torch", (2, 1, 2), {"local": True}),
    "local-deepseek-dist": ("deepseek_v3", 4, "torch_dist", (2, 1, 2), {"local": True}),
    "local-mixtral-dist": ("mixtral", 4, "torch_dist", (2, 1, 2), {"local": True, "bf16": True}),
    "legacy-grouped": ("mixtral", 4, "torch", (2, 1, 2), {"local": True, "settings": LEGACY, "bf16": True}),
    "singleton-qwen3-moe": ("qwen3_moe-mixed", 4, "torch_dist", (2, 1, 2), {"content": SINGLETON}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    work, jobs = tmp_path_factory.mktemp("runs"), []
    for case, (name, layers, ckpt_format, grid, options) in RUNS.items():
        dtype = torch.bfloat16 if options.get("bf16") else torch.float32
        source = families.make(name, work / f"{case}.hf", dtype, num_hidden_layers=layers).folder
        paths = {"source": made(source, work / f"{case}.start", to="megatron") / "release", "out": work / case}
        paths["config"] = source / "config.json"
        jobs.append({"format": ckpt_format, "grid": grid, **options} | {key: str(path) for key, path in paths.items()})
    (work / "jobs.json").write_text(json.dumps(jobs))
    run_script("megatron/save.py", work / "jobs.json")
    return work


@pytest.mark.parametrize("case", RUNS)
def test_a_run_converts_to_the_weights_and_the_model_that_it_started_from(saved, out, case):
    result, source = run(saved / case, out, to="hf"), saved / f"{case}.hf"
    assert_same_weights(out, source)
    ours, theirs = (model_of(read_json(folder / "config.json")).facts for folder in (source, out))
    assert set(ours.differences(theirs)) <= {"attention_dropout"}
    assert {"optimizer", "rng_state"} <= {
        name.split(".")[0].split("/")[0] for name in result.report.dropped[TRAINING_STATE_RULE]
    }
    assert any("weights only" in warning for warning in result.report.warnings)


@pytest.mark.parametrize("case", ["virtual-uneven", "counted-ends", "local-deepseek-ranks"])
def test_a_run_keeps_its_layout_when_none_is_given(saved, tmp_path, out, case):
    result = run(saved / case, tmp_path / "again")
    assert (result.tp, result.pp) == RUNS[case][3][:2]
    assert_same_weights(made(tmp_path / "again", out, to="hf"), saved / f"{case}.hf")
