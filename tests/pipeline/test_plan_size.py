"""A plan keeps a record for each tensor, however many ranks hold a slice of it."""

import gc
import sys
from types import FunctionType, ModuleType

import pytest
import torch
from safetensors.torch import save_file

from ckptflow import Recipe
from ckptflow.containers.lazy_files import Sharded, Share
from ckptflow.formats import Output
from ckptflow.model.partition import GATED_ROWS
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.plan.fingerprints import digest
from ckptflow.pipeline.plan.planning import plan_job
from ckptflow.pipeline.plan.units import make_plan, source_ranges
from ckptflow.storage import File
from ckptflow.storage.files import merge_ranges
from ckptflow.tensors import DType, Stored, Zeros, concatenate
from support.models import edit_json

WIDTH, EXPERTS = 16, 16
RECORDED = {"megatron": "e594af80d4a0ce08ea72200f75f6f901", "megatron-ranks": "650758732aa5f3fffe792c395cad8f3b"}


def mixtral(folder, layers):
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (WIDTH, WIDTH)) | {"model.norm": (WIDTH,)}
    matrices = [f"block_sparse_moe.experts.{expert}.w{number}" for expert in range(EXPERTS) for number in "123"]
    matrices += ["block_sparse_moe.gate", *(f"self_attn.{name}_proj" for name in "qkvo")]
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": (WIDTH, WIDTH) for name in matrices}
        shapes |= {f"model.layers.{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    folder.mkdir()
    save_file({f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "mixtral"}')
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], WIDTH)
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 8)
    edit_json(folder / "config.json", num_hidden_layers=layers, num_local_experts=EXPERTS, **sizes, **heads)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [mixtral(folder / str(layers), layers) for layers in (2, 6)]


def plan_of(source, unit_size=1 << 30, **options):
    recipe = Recipe(source=source, destination=source.with_name("out"), ep=2, **options)
    return plan_job(Job(recipe, find_cache_dir(), None, unit_size)).plan


def bytes_held_by(root):
    seen, waiting = {}, [root]
    while waiting:
        if id(item := waiting.pop()) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = item
            waiting += gc.get_referents(item)
    return sum(map(sys.getsizeof, seen.values()))


@pytest.mark.parametrize("to", ["megatron", "megatron-ranks", "bridge"])
def test_what_more_layers_add_to_a_plan_does_not_grow_with_tp(sources, to):
    def growth(tp):
        few, many = (bytes_held_by(plan_of(source, to=to, tp=tp)) for source in sources)
        return many - few

    assert 0 < growth(8) < 1.1 * growth(2)


@pytest.mark.parametrize("to", ["megatron", "megatron-ranks"])
def test_units_name_just_the_source_ranges_that_their_pieces_read(sources, to):
    plan = plan_of(sources[0], 20_000, to=to, tp=2)
    one_file = [name for name in plan.files if name.startswith("release/")][:1]
    for units in (plan.units, plan.units[1:], plan.units[:1], [unit.without(one_file) for unit in plan.units]):
        assert merge_ranges(source_ranges(units)) == merge_ranges(span for unit in units for span in unit.ranges())


@pytest.mark.parametrize("to", RECORDED)
def test_units_keep_the_fingerprints_by_which_a_begun_job_resumes(sources, monkeypatch, to):
    monkeypatch.setattr("ckptflow.storage.local.disk.pin", lambda path, status: File(path, status.st_size, "same"))
    units = plan_of(sources[0], 20_000, to=to, tp=2, pp=2).units
    of_weights = [unit for unit in units if all(name.startswith("release/") for name in unit.sizes)]
    assert any(unit.is_last for unit in of_weights)
    assert digest([unit.fingerprint for unit in of_weights]) == RECORDED[to]


def test_a_ranks_file_has_the_fingerprints_that_its_segments_would_have_as_a_list():
    """A slice of the gate is joined to that of `up` only where the one follows the other in the source."""
    one, other = File("one", 999, '"{0}",1'), File("other", 999, "ö")

    def rows(file, *offsets):
        return concatenate([Stored.dense(DType.F32, (1, 2), file, offset) for offset in offsets])

    def cut(tensor, rank):
        return GATED_ROWS.shard(tensor, rank, 2)

    halves = [(rows(one, 0, 16), rows(file, at, at + 16)) for file in (one, other) for at in (8, 40)]
    shares = [Share(concatenate(own), cut) for own in (*halves, (rows(one, 100, 116), rows(one, 108, 124)))]
    files = {str(rank): Sharded([b"head", Zeros(DType.F32, (2, 2))] * len(shares), shares, rank) for rank in (0, 1)}
    lazy, plain = (make_plan(Output([own], ""), 64) for own in (files, {name: [*files[name]] for name in files}))
    assert lazy.files == plain.files
    assert [unit.fingerprint for unit in lazy.units] == [unit.fingerprint for unit in plain.units]
