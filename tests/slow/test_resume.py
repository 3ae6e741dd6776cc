"""Megatron-LM resumes each moved run with the state and the next losses of the run that was never stopped."""

import json
import shlex
from itertools import product
from typing import NamedTuple

import pytest

from support.jobs import run
from support.models import read_json
from support.oracles import bridge_failures
from support.runs import MOVES, TARGETS, case
from support.sampling import sampled

pytestmark = pytest.mark.conformance

LLAMA, TIED, MIXTRAL = "llama-dp-tp2-dp2", "llama-tied-dp-pp2-dp2", "mixtral-dp-ep2-dp4"


class Variant(NamedTuple):
    """A run that is trained here: with a case's config and these changes, and at `saved` with `flags`."""

    like: str
    saved: str
    moved: dict
    flags: str = ""
    config: tuple = ()
    dtype: str = "bf16"


BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 5000 --num-layers-per-virtual-pipeline-stage 1"
AS_GLM = "--moe-shared-expert-intermediate-size 24 --qk-layernorm --add-qkv-bias --moe-router-score-function sigmoid"
VARIANTS = {
    "sequential experts": Variant(MIXTRAL, "--ep=2", {"ep": 1}, "--no-moe-grouped-gemm"),
    "experts in rank files": Variant(MIXTRAL, "--ep=2 --tp=2 --sharding=torch", {"tp": 2, "ep": 1, "etp": 1}),
    "experts with a TP of their own": Variant(
        MIXTRAL, "--tp=2 --flags=--expert-tensor-parallel-size=1", {"tp": 1, "ep": 2}
    ),
    "shared experts": Variant(
        MIXTRAL, "--ep=2", {"pp": 2, "ep": 1, "model_type": "glm4_moe"}, f"{AS_GLM} --moe-router-enable-expert-bias"
    ),
    "a stage without experts": Variant(
        MIXTRAL, "--ep=2 --pp=2", {"pp": 2, "ep": 2}, "--qk-layernorm --moe-layer-freq [0,1]"
    ),
    "local layers": Variant(LLAMA, "--dp=2", {"pp": 2}, "--transformer-impl local", dtype="fp32"),
    "a loss scale": Variant(LLAMA, "--dp=1", {"pp": 2}, "--fp16 --initial-loss-scale 1024", dtype="fp32"),
    "biases": Variant(
        LLAMA,
        "--pp=2 --flags=--decoder-first-pipeline-num-layers=1",
        {"tp": 2, "pp": 1},
        config=(("model_type", "qwen2"),),
    ),
    "norms of Q and K": Variant(
        LLAMA, "--tp=2", {"tp": 1, "pp": 2, "last_stage_layers": 1}, config=(("model_type", "qwen3"),)
    ),
    "buckets in rank files": Variant(TIED, f"--pp=2 --sharding=torch --flags='{BUCKETS}'", {"pp": 2}),
}
CASES = sampled(product([*MOVES, *VARIANTS], TARGETS))
CONTROL = next((each for each in CASES if each[0] in MOVES), (LLAMA, "megatron"))


def training_line(name, folder):
    variant = VARIANTS[name]
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(read_json(case(variant.like) / "config.json") | dict(variant.config)))
    return [
        "train",
        folder,
        "--config",
        config,
        f"--dtype={variant.dtype}",
        f"--flags={variant.flags}",
        *shlex.split(variant.saved),
    ]


def resuming_line(name, to, source, out):
    """A case resumes with the oracle's own flags, and a variant with those that the job prints."""
    variant = VARIANTS.get(name)
    sizes = variant.moved if variant else MOVES[name]
    result = run(source / "checkpoint", out, to=to, optimizer=True, **sizes)
    line = [out, "--config", source / "config.json", "--expect", source / "losses.json"]
    line += [f"--{axis}={sizes[axis]}" for axis in ("tp", "pp", "ep") if axis in sizes]
    if variant:
        line += [f"--dtype={variant.dtype}", f"--flags={variant.flags} {result.how_to_load.rpartition(' with ')[2]}"]
    return line


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    work = tmp_path_factory.mktemp("resume")
    trained = {name: work / f"run{at}" for at, name in enumerate(VARIANTS) if name in dict(CASES)}
    if trained:
        lines = {name: training_line(name, folder) for name, folder in trained.items()}
        assert bridge_failures(lines, oracle="resume") == dict.fromkeys(lines)
    lines = {
        (name, to): resuming_line(name, to, trained.get(name) or case(name), work / f"out{at}")
        for at, (name, to) in enumerate(dict.fromkeys([*CASES, CONTROL]))
    }
    lines = {each: lines[each] for each in CASES} | {"control": [*lines[CONTROL], "--zero-moments"]}
    return bridge_failures(lines, oracle="resume")


@pytest.mark.parametrize("moved", CASES, ids=" to ".join)
def test_a_moved_run_goes_on_as_if_it_had_not_stopped(failures, moved):
    assert not failures[moved], failures[moved]


def test_the_oracle_notices_moments_that_are_lost(failures):
    assert "the losses differ" in failures["control"]
