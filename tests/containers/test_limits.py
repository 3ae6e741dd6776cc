"""A checkpoint past a limit is refused in bounded time and memory, and docs/limits.md says what the limits are."""

import re
from pathlib import Path

import pytest

from ckptflow import BadInputError
from ckptflow.containers import limits
from ckptflow.formats.tokenizers import sentencepiece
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


def test_every_limit_is_tested():
    assert LIMITS.keys() == {*bombs.BOMBS, "SENTENCEPIECE", "OUTPUT"}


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
