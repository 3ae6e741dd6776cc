"""pytorch_model.bin in and out, judged by torch and transformers."""

import json
import shutil

import pytest
import torch

from support.jobs import made, refuses, run, snapshot
from support.models import assert_same_weights, load_strictly, logits, make_llama, read_json, weights

INDEX = "pytorch_model.bin.index.json"


def as_bin(source, folder, shards=1, zipped=True, state=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state = state or load_strictly(source).state_dict()
    names = (
        [f"pytorch_model-{n + 1:05d}-of-{shards:05d}.bin" for n in range(shards)]
        if shards > 1
        else ["pytorch_model.bin"]
    )
    weight_map = {name: names[at % shards] for at, name in enumerate(state)}
    for file in names:
        part = {name: tensor for name, tensor in state.items() if weight_map[name] == file} if shards > 1 else state
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_bin_files_are_read(llama, tmp_path, out, shards, zipped):
    source = as_bin(llama, tmp_path / "bin", shards, zipped)
    assert snapshot(made(source, out, to="hf")) == snapshot(llama)
    cut = made(source, tmp_path / "cut", layers="0,3")
    assert (cut / "pytorch_model.bin").exists()
    assert torch.equal(logits(cut), logits(made(llama, tmp_path / "expected", layers="0,3")))


@pytest.mark.parametrize("zipped", [True, False])
def test_views_of_shared_storages_are_read_by_their_shapes(llama, tmp_path, out, zipped):
    flat = torch.arange(600.0).bfloat16()
    views = {"a": flat[10:70].view(6, 10).T, "b": flat[100:500:4], "c": torch.tensor(3), "d": torch.empty(0, 2)}
    source = as_bin(llama, tmp_path / "bin", zipped=zipped, state=weights(llama) | views)
    assert_same_weights(made(source, out, to="hf"), weights(llama) | views)


@pytest.mark.parametrize("limit", [5_000_000, 40_000])
def test_written_files_load_safely_and_keep_to_the_limit(llama, out, limit):
    run(llama, out, to="hf-bin", max_shard_size=limit, unit_size=30_000)
    files = sorted(out.glob("*.bin"))
    loaded = [torch.load(file, weights_only=True, mmap=True) for file in files]
    assert all(loaded)
    assert_same_weights({name: tensor for shard in loaded for name, tensor in shard.items()}, llama)
    assert max(file.stat().st_size for file in files) <= limit
    assert (len(files) > 1) == (out / INDEX).exists() == (limit == 40_000)
    if len(files) > 1:
        assert read_json(out / INDEX)["metadata"]["total_size"] == sum(item.nbytes for item in weights(llama).values())
    assert torch.equal(logits(out), logits(llama))


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_a_tied_head_is_stored_once(tmp_path, out, dtype):
    tied = make_llama(tmp_path / "tied", tie_word_embeddings=True)
    source = as_bin(tied, tmp_path / "bin")
    assert_same_weights(made(source, out, to="hf", dtype=dtype), made(tied, tmp_path / "expected", dtype=dtype))
    state = torch.load(made(source, tmp_path / "again", dtype=dtype) / "pytorch_model.bin", weights_only=True)
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()


def test_of_several_copies_one_is_read(llama, tmp_path, out):
    expected = snapshot(llama)
    source = as_bin(llama, tmp_path / "bin")
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5"):
        (llama / name).write_text("never opened")
    assert snapshot(made(llama, out)) == expected
    (source / "adapter_model.safetensors").write_text("never opened")
    assert snapshot(made(source, tmp_path / "from-bin", to="hf", exclude="adapter_*")) == expected
    (llama / "pytorch_model.bin").unlink()
    (llama / "model.safetensors").replace(llama / "model.fp16.safetensors")
    assert snapshot(made(llama, tmp_path / "from-variant")) == expected


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(llama, tmp_path, out, zipped):
    source = as_bin(llama, tmp_path / "bin", zipped=zipped, state=weights(llama) | {"trap": Trap(tmp_path / "ran")})
    refuses("not a flat dictionary of tensors: it holds trap", source, out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("length", [0, 20, 900, -1])
def test_a_file_that_is_cut_off_is_refused(llama, tmp_path, out, zipped, length):
    file = as_bin(llama, tmp_path / "bin", zipped=zipped, state=weights(llama)) / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:length])
    refuses("pytorch_model.bin .*cut off", file.parent, out)
