"""What reading a remote source costs: requests for bytes and files, not for tensors, and each byte once."""

import zipfile

import pytest

from ckptflow.containers import protobuf_ckpt
from ckptflow.containers.dcp import dcp_reader
from ckptflow.errors import DamagedDownloadError
from ckptflow.storage import Storage
from ckptflow.storage.opening import open_location
from ckptflow.tensors import DType, Zeros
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
    "mindspore": {},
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
        assert result.bytes_downloaded < size * (1.11 if stream and to == "mindspore" else 1.05)  # see rotary_order.py
        assert len(hub.reads) < 60 + 20 * (to == "mindspore")  # there are 147 tensors in each rank


def test_validating_a_mindspore_file_on_s3_takes_few_requests(s3, tmp_path):
    source = make_llama(tmp_path / "model", **WIDTHS | {"num_hidden_layers": 16, "hidden_size": 32, "head_dim": 8})
    assert run(source, s3.url("out"), to="mindspore").report.level == "bytes"
    assert 0 < sum(request.method == "GET" and "Range" in request.headers for request in s3.proxy.requests) < 30


def layers(numbers, prefix="model"):
    return [(f"{prefix}.layers.{n}.{name}", rows) for n in numbers for name, rows in [("a", 300), ("b", 1), ("c", 700)]]


ORDERS = {
    "plain": ([("first", 5), *layers(range(120)), ("last", 7)], 30),
    "with moments": ([*layers(range(120)), *layers(range(120), "adam_m.model"), ("step", 1)], 50),
    "one odd layer": ([*layers(range(50)), ("model.layers.50.a", 301), *layers(range(51, 120))], 50),
    "one layer missing": (layers([*range(33), *range(34, 120)]), 50),
    "alphabetical": (layers(sorted(range(100), key=str)), 300),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_remote_mindspore_file_is_listed_from_a_few_headers(hub, tmp_path, order):
    sizes, most_requests = ORDERS[order]
    tensors = {name: Zeros(DType.U8, (rows, 16)) for name, rows in sizes}
    parts = (part if isinstance(part, bytes) else bytes(part.nbytes) for part in protobuf_ckpt.layout(tensors))
    (folder := tmp_path / "source").mkdir()
    (folder / "model.ckpt").write_bytes(b"".join(parts))
    hub.publish("org/model", folder)
    found = []
    for location in (str(folder), "org/model"):
        storage = Storage(tmp_path / "cache")
        file = open_location(storage, location).find("model.ckpt")
        found.append({name: (t.shape, t.offset) for name, t in protobuf_ckpt.read(storage, file).tensors.items()})
    assert (found[0] == found[1], [*found[1]]) == (True, [*tensors])
    assert len(hub.reads) <= most_requests
    assert hub.bytes_served() < file.size / 20


def header_of_a_late_tensor(source, to):
    """A file, and the place in it of a byte that says where a tensor's data is, or how it is laid out."""
    if to == "hf-bin":
        with zipfile.ZipFile(path := source / "pytorch_model.bin") as archive:
            return path, archive.getinfo("archive/data/100").header_offset + 28
    if to == "mindspore":
        return (path := source / "model.ckpt"), path.read_bytes().index(b"layers.4.feed_forward.w1") + 23
    folder = open_location(Storage(source), str(source / "release"))
    place = dcp_reader.DcpFolder(folder).chunks("decoder.layers.mlp.linear_fc2.weight")[-1].place
    return source / "release" / folder.path_of(place.file), place.start + 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("to", ["hf-bin", "megatron", "mindspore"])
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
