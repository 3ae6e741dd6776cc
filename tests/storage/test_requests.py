"""What reading a remote source costs: requests for bytes and files, not for tensors, and each byte once."""

import zipfile

import pytest

from ckptflow.containers.dcp import dcp_reader
from ckptflow.errors import DamagedDownloadError
from ckptflow.storage import Storage
from ckptflow.storage.opening import open_location
from support.jobs import flip_bit, made, run, snapshot
from support.models import assert_same_weights, make_llama

WIDTHS = {
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
SOURCES = {
    "hf": {},
    "hf-bin": {},
    "megatron": {"tp": 2},
    "megatron-ranks": {"tp": 2},
    "meta": {"tp": 2},
    "nemo": {"tp": 2},
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = make_llama(tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=16, vocab_size=512, **WIDTHS)
    tokens = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(5, 512))]
    (folder.parent / "vocab.txt").write_text("\n".join(tokens))
    return folder


def as_format(model, to, folder):
    tokenizer = {"tokenizer": str(model.parent / "vocab.txt")} if to == "nemo" else {}
    return made(model, folder, to=to, validate="none", **SOURCES[to], **tokenizer)


@pytest.mark.parametrize("to", SOURCES)
def test_a_cut_over_four_ranks_fetches_each_byte_once_in_few_requests(hub, deep, tmp_path, to):
    source = as_format(deep, to, tmp_path / "source")
    hub.publish("org/model", source)
    size = sum(map(len, snapshot(source).values()))
    options = {"to": "nemo" if to == "nemo" else "megatron-ranks", "tp": 4, "validate": "none"}
    expected = snapshot(made(source, tmp_path / "local", **options))
    for stream in (True, False):
        hub.reads.clear()
        result = run("org/model", tmp_path / f"{stream}", stream=stream, **options)
        assert snapshot(tmp_path / f"{stream}") == expected
        assert result.bytes_downloaded < size * 1.05
        assert len(hub.reads) < 60  # there are 147 tensors in each rank


def header_of_a_late_tensor(source, to):
    """A file, and the place in it of a byte that says where a tensor's data is, or how it is laid out."""
    if to == "hf-bin":
        with zipfile.ZipFile(path := source / "pytorch_model.bin") as archive:
            return path, archive.getinfo("archive/data/100").header_offset + 28
    folder = open_location(Storage(source), str(source / "release"))
    place = dcp_reader.DcpFolder(folder).chunks("decoder.layers.mlp.linear_fc2.weight")[-1].place
    return source / "release" / folder.path_of(place.file), place.start + 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("to", ["hf-bin", "megatron"])
def test_a_header_that_was_not_read_while_planning_is_still_checked(hub, deep, tmp_path, to, stream):
    source = as_format(deep, to, tmp_path / "source")
    flip_bit(*header_of_a_late_tensor(source, to))
    hub.publish("org/model", source)
    assert run("org/model", tmp_path / "out", to="hf", stream=stream, dry_run=True).files
    with pytest.raises(DamagedDownloadError, match="not as its neighbours suggest"):
        run("org/model", tmp_path / "out", to="hf", stream=stream, validate="none")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["llama-dist-tp2", "llama-dist-per-layer", "llama-ranks-tp2-pp2"])
def test_headers_are_guessed_right_in_files_that_megatron_wrote(hub, fixtures, out, name):
    hub.publish("org/model", fixtures / name / "checkpoint")
    run("org/model", out, to="hf", config=str(fixtures / name / "hf" / "config.json"))
    assert snapshot(out)["model.safetensors"] == snapshot(fixtures / name / "hf")["model.safetensors"]


def test_no_header_is_guessed_in_an_archive_that_another_tool_packed_again(hub, deep, tmp_path):
    source = as_format(deep, "hf-bin", tmp_path / "source")
    with zipfile.ZipFile(path := source / "pytorch_model.bin") as archive:
        entries = {name.replace("archive", "pytorch_model_bin"): archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    hub.publish("org/model", source)
    assert_same_weights(made("org/model", tmp_path / "out", to="hf"), deep)
