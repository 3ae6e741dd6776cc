"""Published models, cut to two layers straight from the Hub, load and run with their own tokenizers."""

import json

import pytest
import torch
import transformers

from support import demo
from support.environment import with_real_hub
from support.fused import fuse, with_old_rotary_order
from support.jobs import command, made, refuses
from support.models import assert_same_weights, load_strictly

pytestmark = pytest.mark.hub

TEXT = "The capital of France is"
MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", ["transformer.h"]),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", ["encoder.block", "decoder.block"]),
    "google-bert/bert-base-uncased": ("BertForPreTraining", ["bert.encoder.layer"]),  # it has both heads
    demo.PINNED: ("AutoModelForCausalLM", ["model.layers"]),
}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.name != "ckptflow.json")


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_two_layers_from_the_hub(tmp_path, out, name):
    done = command("convert", name, out, "--layers", 2, "--direct", "--json", env=with_real_hub(tmp_path))
    assert done.returncode == 0, done.stderr
    downloaded, kept = max(json.loads(done.stdout)["bytes_downloaded"], size_of(tmp_path / "cache")), size_of(out)
    print(f"{name}: downloaded {downloaded}, kept {kept}")
    assert 0.99 * kept < downloaded <= 1.05 * kept

    model_class, stacks = MODELS[name]
    model, tokenizer = (
        load_strictly(out, getattr(transformers, model_class)),
        transformers.AutoTokenizer.from_pretrained(out),
    )
    assert [len(model.get_submodule(stack)) for stack in stacks] == [2] * len(stacks)
    inputs = tokenizer(TEXT, return_tensors="pt")
    assert tokenizer.decode(inputs.input_ids[0], skip_special_tokens=True).lower() == TEXT.lower()
    if model.can_generate():
        generated = model.generate(
            **inputs, min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        scores = torch.cat(generated.logits)
    else:
        scores = model(**inputs).prediction_logits[0]
    assert scores.isfinite().all()
    assert scores.std() > 0.1


@pytest.mark.parametrize("is_old", [False, True])
def test_a_trained_model_shows_its_rotary_order(tmp_path, out, is_old):
    source, pinned = (
        tmp_path / "hf",
        "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac",
    )
    assert command("convert", pinned, source, "--layers", 4, "--direct", env=with_real_hub(tmp_path)).returncode == 0
    options = fuse(with_old_rotary_order(source, tmp_path / "old") if is_old else source, tmp_path / "ms")
    refuses("The weights show that wq and wk", tmp_path / "ms", out, old_rotary_layout=not is_old, **options)
    assert_same_weights(made(tmp_path / "ms", out, old_rotary_layout=is_old, **options), source)
