"""Outputs from before redundant tensors were dropped still belong to their job."""

import pytest
import torch

from support.jobs import flip_bit, refuses, run, snapshot
from support.models import edit_json, edit_weights, weights

FREQUENCIES = "model.layers.0.self_attn.rotary_emb.inv_freq"


@pytest.fixture(params=[FREQUENCIES, "lm_head.weight"])
def redundant(request, llama):
    edit_json(llama / "config.json", tie_word_embeddings=request.param != FREQUENCIES)
    value = torch.ones(3) if request.param == FREQUENCIES else weights(llama)["model.embed_tokens.weight"].clone()
    edit_weights(llama, {request.param: value})
    return request.param


def as_earlier(monkeypatch, source, destination, **options):
    with monkeypatch.context() as patch:
        patch.setattr("ckptflow.models.fit._without_frequencies", lambda checkpoint: checkpoint)
        patch.setattr("ckptflow.pipeline.source.settle_stored_head", lambda checkpoint, *_, **__: checkpoint)
        run(source, destination, **options)


def test_it_is_up_to_date_and_can_be_checked_and_repaired(llama, out, redundant, monkeypatch):
    as_earlier(monkeypatch, llama, out, layers=2, validate="none")
    published = snapshot(out)
    assert redundant in weights(out)
    assert run(llama, out, layers=2, validate="none").bytes_written == 0
    assert run(llama, out, layers=2).bytes_written == 0
    flip_bit(out / "model.safetensors", -1)
    assert run(llama, out, layers=2).files_written == 1
    assert snapshot(out) == published
    refuses("another recipe", llama, out, layers=3)
    run(llama, out, layers=2, overwrite=True)
    assert redundant not in weights(out)


def test_on_the_hub(llama, hub, redundant, monkeypatch):
    as_earlier(monkeypatch, llama, "hf://org/copy")
    assert run(llama, "hf://org/copy").bytes_written == 0
