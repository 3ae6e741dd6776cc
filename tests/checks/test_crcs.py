"""The CRCs of a zip's members are checked on the bytes that a job reads anyway."""

import pytest
import torch

from ckptflow import BadInputError
from ckptflow.storage.local.disk import LocalDisk
from support.jobs import After, flip_bit, interrupt, made, refuses, run
from support.models import assert_same_weights, make_llama, weights

WIDTHS = {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 32}
EMBEDDING = "model.embed_tokens.weight"
LATE = "model.layers.2.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_llama(tmp_path_factory.mktemp("crcs") / "model", **WIDTHS)
    tokens = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(5, 101))]
    (folder.parent / "vocab.txt").write_text("\n".join(tokens))
    return folder


def saved_by_torch(model, folder):
    folder.mkdir()
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    torch.save(weights(model), folder / "pytorch_model.bin")
    return folder


def stored_as(to, model, folder):
    if to == "hf-bin":
        return saved_by_torch(model, folder)
    return made(model, folder, to=to, tokenizer=str(model.parent / "vocab.txt") if to == "nemo" else None)


def damage(source, model, name, row=1):
    """Flips the lowest bit of one value, and returns the name of the file."""
    values = weights(model)[name][row].numpy().tobytes()
    (path,) = (path for path in source.rglob("*") if path.is_file() and values in path.read_bytes())
    flip_bit(path, path.read_bytes().index(values))
    return path.name


@pytest.mark.parametrize("to", ["hf-bin", "meta", "megatron", "megatron-ranks", "nemo"])
def test_one_wrong_bit_is_refused_on_disk_and_on_a_server(model, hub, tmp_path, out, to):
    source = stored_as(to, model, tmp_path / "source")
    cause = f"{damage(source, model, LATE)}.* is damaged: its entry data/.* fails its CRC"
    hub.publish("org/model", source)
    for location, stream in [(source, False), ("org/model", False), ("org/model", True)]:
        refuses(cause, location, out, to="hf", validate="none", stream=stream, unit_size=9000, memory="20KB")
    assert run(source, out, to="hf", layers=2).layers == 2


def test_a_member_whose_padding_is_left_out_is_checked(model, tmp_path, out):
    damage(source := stored_as("megatron-ranks", model, tmp_path / "source"), model, EMBEDDING)
    refuses("fails its CRC", source, out, to="hf")


def test_a_member_that_an_earlier_run_began_is_checked(model, tmp_path, out):
    damage(source := saved_by_torch(model, tmp_path / "source"), model, "lm_head.weight")
    options = {"to": "hf", "validate": "none", "unit_size": 2000}
    with pytest.raises(KeyboardInterrupt):
        run(source, out, progress=After(12_000, interrupt), **options)
    with pytest.raises(BadInputError, match="fails its CRC"):
        run(source, out, **options)
    assert not out.exists()


def test_the_source_is_read_once(model, tmp_path, out, monkeypatch):
    source, sizes, read_into = saved_by_torch(model, tmp_path / "source"), [], LocalDisk.read_into
    monkeypatch.setattr(LocalDisk, "read_into", lambda *args: (sizes.append(len(args[-1])), read_into(*args)))
    run(source, out, to="megatron-ranks", tp=2, validate="none", unit_size=9000)
    assert sum(sizes) < 1.1 * (source / "pytorch_model.bin").stat().st_size


def test_a_file_that_was_saved_without_crcs_converts(model, tmp_path, out):
    torch.serialization.set_crc32_options(False)
    try:
        source = saved_by_torch(model, tmp_path / "source")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_weights(made(source, out, to="hf"), model)
