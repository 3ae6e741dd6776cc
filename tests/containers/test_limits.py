"""A checkpoint past a limit is refused in bounded time and memory, and docs/limits.md says what the limits are."""

import json
import re
from pathlib import Path

import pytest
import torch

from ckptflow import BadInputError
from ckptflow.containers import limits
from ckptflow.containers.torch import pickle_reader
from ckptflow.formats.tokenizers import sentencepiece
from ckptflow.pipeline.recipe.job_files import read_jobs
from support import bombs
from support.damage import wire_message
from support.fuzzing import bounded
from support.jobs import run

LIMITS = {name: limit for name, limit in vars(limits).items() if isinstance(limit, limits.Limit)}
# Reaching these takes seconds, which benchmarks/limits.py measures.
LOWERED = {"PICKLE": 10**6, "INFLATED": 10**7, "JSON_VALUES": 10**5, "ALIASED": 10**4, "OBJECTS": 10**4}
LOWERED |= {"TENSORS": 10**4, "MEMBERS": 1000, "PIECES": 1000}


@pytest.mark.parametrize(("name", "bomb"), [(name, bomb) for name in bombs.BOMBS for bomb in bombs.BOMBS[name]])
def test_a_checkpoint_past_a_limit_is_refused(tmp_path, out, monkeypatch, name, bomb):
    limit = LIMITS[name]._replace(most=LOWERED.get(name, LIMITS[name].most))
    monkeypatch.setattr(limits, name, limit)
    source = bombs.write(tmp_path / "source", bombs.BOMBS[name][bomb]())
    with bounded(), pytest.raises(BadInputError, match=f"limit of {limit.most:,} {limit.counted}"):
        run(source, out, to="hf")
    assert not out.parent.exists()


def test_a_sentencepiece_model_past_the_limit_is_not_parsed(monkeypatch):
    model = wire_message([(0x0A, wire_message([(0x0A, b"piece")]))])
    monkeypatch.setattr(limits, "SENTENCEPIECE", limits.SENTENCEPIECE._replace(most=len(model)))
    assert (sentencepiece.parse(model).count, sentencepiece.parse(model * 2)) == (1, None)


@pytest.mark.parametrize("bomb", ["header of many tensors", "header of many bare names", "index of many tensors"])
def test_too_many_tensors_are_refused_before_they_are_parsed(tmp_path, out, monkeypatch, bomb):
    def loads(text, original=json.loads, **options):
        assert len(text) < 1000
        return original(text, **options)

    monkeypatch.setattr(limits, "TENSORS", limits.TENSORS._replace(most=1000))
    source = bombs.write(tmp_path / "source", bombs.BOMBS["TENSORS"][bomb]())
    monkeypatch.setattr(json, "loads", loads)
    with pytest.raises(BadInputError, match="limit of 1,000 tensors"):
        run(source, out, to="hf")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_of_too_many_tensors_is_not_parsed(tmp_path, out, monkeypatch, protocol):
    source = bombs.write(tmp_path / "source", {"config.json": {"model_type": "any"}})
    views = {f"w{at}": view for at, view in enumerate(torch.zeros(100).split(1))}
    torch.save(views, source / "pytorch_model.bin", pickle_protocol=protocol)
    monkeypatch.setattr(limits, "TENSORS", limits.TENSORS._replace(most=100))
    run(source, out, dry_run=True)
    monkeypatch.setattr(limits, "TENSORS", limits.TENSORS._replace(most=99))
    monkeypatch.delattr(pickle_reader, "load")
    with pytest.raises(BadInputError, match="limit of 99 tensors"):
        run(source, out, dry_run=True)


@pytest.mark.parametrize("name", ["a", ":::", "{", "}", '":', "\\"])
def test_only_the_keys_of_one_object_count_as_tensors(monkeypatch, name):
    monkeypatch.setattr(limits, "TENSORS", limits.TENSORS._replace(most=3))

    def count(number):
        header = {f"{at}{name}": {"a": name, "b": [{"c": 1}]} for at in range(number)}
        limits.require_few_tensors(json.dumps([header, dict.fromkeys("abcd")]).encode(), 0, "it")

    count(3)
    with pytest.raises(BadInputError, match="limit of 3 tensors"):
        count(4)


def test_a_matrix_past_the_limit_is_not_expanded(tmp_path):
    def jobs(*matrices):
        (path := tmp_path / "jobs.yaml").write_text(json.dumps([{"matrix": matrix} for matrix in matrices]))
        return read_jobs(path)

    full = dict.fromkeys(("tp", "pp"), tuple(range(100)))
    assert len(jobs(full)) == limits.JOBS.most
    for second in ({}, dict.fromkeys(("tp", "pp", "ep", "layers", "experts", "workers"), full["tp"])):
        with bounded(), pytest.raises(BadInputError, match="job 2 goes past ckptflow's limit of 10,000 jobs"):
            jobs(full, second)


def test_every_limit_is_tested():
    assert LIMITS.keys() == {*bombs.BOMBS, "SENTENCEPIECE", "OUTPUT", "JOBS"}


def test_the_page_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| ([\d,]+) \| (.+?) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted((f"{limit.most:,}", limit.counted) for limit in LIMITS.values())


def test_the_counts_of_a_trillion_parameter_model_pass():
    kimi_k2 = {"num_hidden_layers": 61, "n_routed_experts": 384, "num_attention_heads": 64, "vocab_size": 163_840}
    limits.require_counts(kimi_k2 | {"max_window_layers": 10**6, "expert_model_parallel_size": 384}, "config.json")
    limits.require_shape((61, 384, 4096, 7168), "a stack of all experts")


def test_an_output_past_the_limit_is_not_planned(tmp_path, out):
    source = bombs.write(tmp_path / "source", {"config.json": bombs.LLAMA | {"vocab_size": 10**13}})
    with bounded(), pytest.raises(BadInputError, match=limits.OUTPUT.counted):
        run(source, out, fill="constant", dry_run=True)


@pytest.mark.parametrize("files", [bombs.meta({"\ud800": 1}), bombs.nemo(r'target: "\ud800"')])
def test_half_a_character_in_a_config_is_refused(tmp_path, out, files):
    with pytest.raises(BadInputError, match="half of a character"):
        run(bombs.write(tmp_path / "source", files), out, to="hf")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400])
def test_a_setting_that_is_no_ordinary_number_is_refused(tmp_path, out, value):
    with pytest.raises(BadInputError, match="softmax_scale"):
        run(bombs.write(tmp_path / "source", bombs.ranks(softmax_scale=value)), out, to="hf")


@pytest.mark.parametrize("name", ["max_position_embeddings", "rms_norm_eps"])
def test_a_number_too_large_to_store_is_refused(tmp_path, out, name):
    source = bombs.write(tmp_path / "source", {"config.json": bombs.LLAMA | {name: 10**400}})
    with pytest.raises(BadInputError, match=name):
        run(source, out, fill="constant", to="megatron")
