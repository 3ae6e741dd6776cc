"""Current families, against what transformers and Megatron-Bridge saved."""

import re

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from ckptflow.cli.app import run as cli
from support import current
from support.current import CASES, case
from support.jobs import made, refuses
from support.models import assert_same_weights, read_json, weights
from support.oracles import largest_difference

each_case = pytest.mark.parametrize("name", CASES)


def stored(checkpoint):
    """The tensors of a Bridge folder, as torch reads them."""
    reader = FileSystemReader(checkpoint / "iter_0000000")
    entries = reader.read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(own.size, dtype=own.properties.dtype) for key, own in entries.items() if hasattr(own, "size")
    }
    torch.distributed.checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def widened(tensors):
    """Megatron keeps a few small tensors in float32."""
    return {name: tensor.float() for name, tensor in tensors.items()}


@each_case
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_output_has_the_keys_and_values_of_bridges_import(out, name):
    ours = stored(made(case(name) / "hf", out, to="bridge", vocab_multiple=1))
    assert_same_weights(widened(ours), widened(stored(case(name) / "checkpoint")))


@each_case
def test_bridges_import_becomes_the_model_that_it_was_made_from(out, name):
    made(case(name) / "checkpoint", out, to="hf", **current.naming(name))
    assert read_json(out / "config.json")["model_type"] == current.model_type(name)
    assert_same_weights(widened(weights(out)), widened(weights(case(name) / "hf")))
    assert largest_difference(current.logits(out), current.right_logits(name)) < 1e-4


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.conformance) if name in current.FURTHER else name for name in CASES]
)
def test_through_every_format_and_back(tmp_path, out, name):
    folder = source = case(name) / "hf"
    pp = current.stages(name)
    for to, layout in {"megatron-ranks": {"tp": 2, "pp": pp}, "megatron": {"tp": 2}, "bridge": {"pp": pp}}.items():
        folder = made(folder, tmp_path / to, to=to, ep=current.experts(name), **layout)
    assert_same_weights(made(folder, out, to="hf"), source)
    assert read_json(out / "config.json") == read_json(source / "config.json")


@pytest.mark.parametrize("name", current.WITHOUT_STAGES)
def test_stages_that_bridge_cannot_build_are_neither_offered_nor_written(out, capsys, name):
    source = case(name) / "hf"
    assert cli(["inspect", str(source)]) == 0
    assert re.search(r"^ +PP 1$", capsys.readouterr().out, re.MULTILINE)
    for to in ("bridge", "megatron", "megatron-ranks"):
        refuses("in one pipeline stage. This model allows --pp 1", source, out, to=to, pp=2)
