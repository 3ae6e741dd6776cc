"""Settings of a NeMo 1 model that change its output and show in no tensor's name or shape."""

import pytest
import torch

from support.jobs import made, refuses
from support.models import read_json
from support.nemo import edited, opened, saved

LATER = {"nemo_version": "2.0.0rc1"}


def changed(model, folder, **fields):
    return edited(saved(model), folder / "source" / "x.nemo", lambda config: config.update(fields))


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("llama", {"layernorm_zero_centered_gamma": True}, "layernorm_zero_centered_gamma"),
        ("llama", {"layernorm_zero_centered_gamma": True} | LATER, "zero_centered_norm = True"),
        ("llama", {"openai_gelu": True} | LATER, "hidden_act = gelu_pytorch_tanh"),
        ("llama", {"apply_embedding_scaling": True}, "apply_embedding_scaling"),
        ("llama", {"drop_layers": [1]}, "drop_layers"),
        ("gpt", {"apply_embedding_scaling": True}, "apply_embedding_scaling"),
        ("bert", {"normalization": "layernorm1p"}, "normalization"),
    ],
)
def test_what_only_later_releases_heed_is_refused_and_stays_in_an_archive(model, fields, message, tmp_path, out):
    source = changed(model, tmp_path, **fields)
    refuses(message, source, out, to="hf")
    assert fields.items() <= opened(made(source, tmp_path / "y.nemo", tp=2)).config.items()


@pytest.mark.parametrize(("release", "activation"), [({}, "gelu"), (LATER, "gelu_pytorch_tanh")])
def test_openai_gelu_counts_on_megatron_core_from_release_2_on(release, activation, tmp_path, out):
    source = changed("gpt_mcore", tmp_path, openai_gelu=True, bias_activation_fusion=False, **release)
    assert read_json(made(source, out, to="hf") / "config.json")["activation_function"] == activation


@pytest.mark.parametrize("fill", ["constant", "random"])
def test_no_padding_row_of_the_source_reaches_a_filled_archive(fill, tmp_path):
    def spoil(_path, state):
        state["model.language_model.embedding.word_embeddings.weight"].fill_(torch.e)

    source = edited(saved("gpt"), tmp_path / "x.nemo", ranks=spoil)
    (state,) = opened(made(source, tmp_path / "y.nemo", fill=fill)).ranks.values()
    assert not (state["model.language_model.embedding.word_embeddings.weight"] == torch.e).any()
