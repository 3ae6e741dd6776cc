"""The mistakes that converters make, planted with the real libraries in a folder of `make_llama`'s sizes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from ckptflow import CheckFailedError
from ckptflow.checks import Check, Evidence
from ckptflow.pipeline.run import validation
from support.jobs import run
from support.models import SIZES, edit_json, edit_weights, read_json, weights
from support.ranks import edit_args, edit_ranks

SQUARE = {"hidden_size": 48}  # so that a transposed q_proj or o_proj still fits
LAYER = "model.layers.2."
QUERY, KEY, VALUE, OUTPUT = (f"{LAYER}self_attn.{letter}_proj.weight" for letter in "qkvo")
GATE, UP, DOWN = (f"{LAYER}mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
NORM, EMBEDDING = f"{LAYER}input_layernorm.weight", "model.embed_tokens.weight"


class Mutation(NamedTuple):
    """A failure must say `named`. `diff` must say `found`. A forward pass first diverges at `layer`."""

    plant: Callable[[Path], None]
    named: str
    found: str | None = None
    layer: int | None = 2


def tamper(monkeypatch, change):
    """Change the staged files between writing and validating."""

    def validate(job, work, *rest):
        change(Path(work.output_folder(job.storage).location))
        return original(job, work, *rest)

    original = validation.validate
    monkeypatch.setattr(validation, "validate", validate)


def skip_bytes(monkeypatch):
    """`bytes` finds every planted mistake first, so the levels above it are tested with it blind."""
    monkeypatch.setattr(validation, "_check_output", lambda *_: Evidence(checks=[Check(name="bytes", detail="")]))


def fails(match, source, out, **options):
    with pytest.raises(CheckFailedError, match=match):
        run(source, out, **options)
    assert list(out.parent.iterdir()) == []


def interleave_pairs(rows):
    """From transformers' order of a head's rows to Meta's."""
    return rows.reshape(-1, 2, SIZES["head_dim"] // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


def flip_one_bit(tensor, bit=0):
    flipped = tensor.clone()
    flipped.view(torch.int32)[3, 5] ^= 1 << bit
    return flipped


def zero_a_shard(tensor):
    return torch.cat([tensor[: len(tensor) // 2], torch.zeros_like(tensor[len(tensor) // 2 :])])


def padded(table):
    return torch.cat([table, table.new_zeros(27, table.shape[1])])


def shifted(tensors, prefix):
    """Each layer takes the next one's weights, and the last takes the first's."""
    layers = {name: int(name.split(".")[2]) for name in tensors if name.startswith(prefix)}
    count = max(layers.values()) + 1
    return {name: tensors[name.replace(f".{at}.", f".{(at + 1) % count}.")] for name, at in layers.items()}


def _in_weights(change):
    return lambda folder: edit_weights(
        folder, {name: new if new is None else new.contiguous() for name, new in change(weights(folder)).items()}
    )


def _set_rope_theta(folder):
    edit_json(
        folder / "config.json",
        rope_parameters=read_json(folder / "config.json")["rope_parameters"] | {"rope_theta": 1e4},
    )


HF_MUTATIONS = {
    "kv": Mutation(_in_weights(lambda w: {KEY: w[VALUE], VALUE: w[KEY]}), KEY, "K and V swapped"),
    "gate-up": Mutation(_in_weights(lambda w: {GATE: w[UP], UP: w[GATE]}), GATE, "gate and up swapped"),
    "rotary": Mutation(
        _in_weights(lambda w: {name: interleave_pairs(w[name]) for name in (QUERY, KEY)}),
        QUERY,
        "a missing rotary permutation",
    ),
    "transposed-square": Mutation(_in_weights(lambda w: {OUTPUT: w[OUTPUT].T}), OUTPUT, "a transposed matrix"),
    "transposed": Mutation(_in_weights(lambda w: {DOWN: w[DOWN].T}), DOWN, "a transposed matrix", None),
    "norm": Mutation(_in_weights(lambda w: {NORM: w[NORM] - 1}), NORM, "a norm off by one"),
    "shift": Mutation(_in_weights(lambda w: shifted(w, "model.layers.")), "model.layers.0.", "shifted layers", 0),
    "cast": Mutation(_in_weights(lambda w: {UP: w[UP].bfloat16()}), UP, "only a dtype cast"),
    "padding": Mutation(
        _in_weights(lambda w: {EMBEDDING: padded(w[EMBEDDING])}), EMBEDDING, "only vocabulary padding", None
    ),
    "bit": Mutation(_in_weights(lambda w: {DOWN: flip_one_bit(w[DOWN], 22)}), DOWN),
    "zeros": Mutation(_in_weights(lambda w: {UP: zero_a_shard(w[UP])}), UP, "zeroed values"),
    "dropped": Mutation(_in_weights(lambda w: {VALUE: None}), VALUE, None, None),
    "rope": Mutation(_set_rope_theta, "rope_theta", None, 0),
    "epsilon": Mutation(lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-5), "rms_norm_eps", None, 0),
}

# For rank files of TP 2 and PP 1: each rank has one key/value head, with its four query heads.
CORE_LAYER = "decoder.layers.2."
QKV, PROJ = (f"{CORE_LAYER}self_attention.linear_{name}.weight" for name in ("qkv", "proj"))
FC1, FC2 = (f"{CORE_LAYER}mlp.linear_fc{number}.weight" for number in (1, 2))
CORE_NORM, CORE_EMBEDDING = (
    f"{CORE_LAYER}self_attention.linear_qkv.layer_norm_weight",
    "embedding.word_embeddings.weight",
)


def _in_ranks(change, only="*"):
    def edit(saved):
        changed = saved["model"] | change(saved["model"])
        saved["model"] = {name: new for name, new in changed.items() if new is not None or "_extra_state" in name}

    return lambda folder: edit_ranks(folder, edit, only)


def _qkv(rows, change):
    return torch.cat(change(*rows.split([24, 6, 6])))


RANK_MUTATIONS = {
    "kv": Mutation(_in_ranks(lambda w: {QKV: _qkv(w[QKV], lambda q, k, v: [q, v, k])}), KEY, "K and V swapped"),
    "gate-up": Mutation(_in_ranks(lambda w: {FC1: torch.cat(w[FC1].chunk(2)[::-1])}), GATE, "gate and up swapped"),
    "rotary": Mutation(
        _in_ranks(lambda w: {QKV: _qkv(w[QKV], lambda q, k, v: [interleave_pairs(q), interleave_pairs(k), v])}),
        QUERY,
        "a missing rotary permutation",
    ),
    "transposed": Mutation(_in_ranks(lambda w: {FC2: w[FC2].T.contiguous()}), FC2),
    "norm": Mutation(_in_ranks(lambda w: {CORE_NORM: w[CORE_NORM] + 1}), NORM, "a norm off by one"),
    "shift": Mutation(_in_ranks(lambda w: shifted(w, "decoder.layers.")), "model.layers.0.", "shifted layers"),
    "cast": Mutation(_in_ranks(lambda w: {FC2: w[FC2].half()}), DOWN, "only a dtype cast"),
    "padding": Mutation(_in_ranks(lambda w: {CORE_EMBEDDING: padded(w[CORE_EMBEDDING])}), "embedding"),
    "bit": Mutation(_in_ranks(lambda w: {PROJ: flip_one_bit(w[PROJ])}, only="01"), OUTPUT),
    "zeros": Mutation(_in_ranks(lambda w: {FC2: w[FC2] * 0}, only="01"), DOWN, "zeroed values"),
    "dropped": Mutation(_in_ranks(lambda w: {FC2: None}), "layers.2.mlp."),
    "rope": Mutation(lambda folder: edit_args(folder, rotary_base=10000), "rope_theta"),
    "epsilon": Mutation(lambda folder: edit_args(folder, norm_epsilon=1e-5, layernorm_epsilon=1e-5), "rms_norm_eps"),
}
