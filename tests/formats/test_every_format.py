"""One Llama through every format that can be written."""

import random
from typing import get_args

import pytest
import torch

from ckptflow.formats import WRITERS
from ckptflow.pipeline.recipe import FormatName
from support.jobs import made, run
from support.llama_formats import plain_llama
from support.models import assert_same_weights, read_json

WRITTEN = [name for name in get_args(FormatName) if not WRITERS[name].is_final]


def random_layout(name, chance):
    if not WRITERS[name].has_ranks:
        return {"max_shard_size": chance.choice(["20KB", "5GB"])} if name.startswith("hf") else {}
    return {"tp": chance.choice([1, 2, 4])} | ({} if name == "meta" else {"pp": chance.choice([1, 2, 4])})


@pytest.mark.parametrize(("seed", "dtype", "tied"), [(1, torch.bfloat16, False), (2, torch.float32, True)])
def test_a_random_walk_gives_the_original_bits(tmp_path, seed, dtype, tied):
    chance = random.Random(seed)
    here = start = plain_llama(tmp_path / "start", dtype, tie_word_embeddings=tied)
    for name in chance.sample(WRITTEN, len(WRITTEN)):
        unit_size = chance.choice([50_000, 1 << 30])
        here = made(here, tmp_path / name, to=name, unit_size=unit_size, **random_layout(name, chance))
    end = made(here, tmp_path / "end", to="hf")
    assert_same_weights(end, start)
    assert read_json(end / "config.json") == read_json(start / "config.json")


@pytest.mark.s3
def test_meta_and_mindspore_on_s3(s3, tmp_path):
    start = plain_llama(tmp_path / "start")
    run(start, s3.url("meta"), to="meta", tp=2)
    run(s3.url("meta"), s3.url("models/yi.ckpt"), to="mindspore", stream=True, crc=True, unit_size=100_000)
    assert_same_weights(made(s3.url("models/yi.ckpt"), tmp_path / "end", to="hf"), start)
