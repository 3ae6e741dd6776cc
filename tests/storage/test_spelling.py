from pathlib import Path

import pytest
import torch

from ckptflow import Recipe
from ckptflow.pipeline.recipe import parse_size
from ckptflow.pipeline.recipe.locations import absolute, short_name


def recipe(**options):
    return Recipe(**{"source": "a", "destination": "b"} | options)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("https://huggingface.co/org/name", "hf://org/name"),
        (" https://www.huggingface.co/org/name.git/\n", "hf://org/name"),
        ("http://hf.co/org/na.me?library=transformers#usage", "hf://org/na.me"),
        ("https://huggingface.co/org/name/tree/v1.0", "hf://org/name@v1.0"),
        ("https://huggingface.co/org/name/tree/main/step%2010/hf/", "hf://org/name/step 10/hf@main"),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F7/sub", "hf://org/name/sub@refs/pr/7"),
        ("https://huggingface.co/org/name/tree/refs/pr/7", "hf://org/name@refs/pr/7"),
        ("https://huggingface.co/org/name/resolve/main/a.nemo?download=true", "hf://org/name/a.nemo@main"),
        ("https://huggingface.co/datasets/org/name", "https://huggingface.co/datasets/org/name"),
        ("https://huggingface.co.example/org/name", "https://huggingface.co.example/org/name"),
        ("S3://bucket/My Model/", "s3://bucket/My Model"),
        (Path("s3://bucket/model"), "s3://bucket/model"),
        ("out.nemo/", "out.nemo"),
        ("/", "/"),
    ],
)
def test_every_location_has_one_spelling(typed, meant):
    options = ("source", "destination", "config", "tokenizer", "lora", "staging")
    assert recipe(**dict.fromkeys(options, typed)) == recipe(**dict.fromkeys(options, meant))
    assert recipe(source=typed).source == meant


@pytest.mark.parametrize(
    ("option", "meant", "spellings"),
    [
        ("dtype", "bf16", ["BF16", "bfloat16", "BFloat16", "torch.bfloat16", torch.bfloat16]),
        ("dtype", "fp16", ["FP16", "float16", "half", "F16", torch.float16]),
        ("dtype", "fp32", ["FP32", "float32", "float", "F32"]),
        ("to", "hf", ["HF", "HuggingFace", "hugging_face", "safetensors"]),
        ("to", "megatron-ranks", ["megatron_ranks", "Megatron-Ranks"]),
        ("to", "nemo2", ["NeMo2", "NeMo 2"]),
        ("validate", "none", ["None"]),
        ("fill", "random", ["RANDOM"]),
        ("max_shard_size", "5GB", ["5gb", "5 GB", " 5G ", "5\N{NO-BREAK SPACE}GB"]),
        ("memory", "5GiB", ["5 GiB", "5gib", "5Gi"]),
        ("memory", "5000000000", [5e9, 5_000_000_000, "5000000000 B"]),
    ],
)
def test_every_choice_and_size_has_one_spelling(option, meant, spellings):
    assert {getattr(recipe(**{option: spelling}), option) for spelling in spellings} == {meant}


def test_sizes_are_exact():
    assert [parse_size(text) for text in ("4.35GB", "5 Gi", "1.1kB")] == [4_350_000_000, 5 << 30, 1100]


@pytest.mark.parametrize(
    "location",
    [
        "https://huggingface.co/org/name/tree/main",
        "org/name/",
        "/models/name/model-00001-of-00002.safetensors",
        "s3://bucket/name/config.json",
        "~/.cache/huggingface/hub/models--org--name/",
    ],
)
def test_a_source_is_named_after_its_model(location):
    assert short_name(location) == "name"


def test_a_mistyped_path_is_not_taken_for_a_subfolder_on_the_hub(tmp_path):
    (tmp_path / "runs").mkdir()
    made = absolute(recipe(source="runs/a/b", tokenizer="org/name/sub", lora="huggingface.co/org/lora"), str(tmp_path))
    assert (made.source, made.tokenizer, made.lora) == (f"{tmp_path}/runs/a/b", "hf://org/name/sub", "hf://org/lora")
