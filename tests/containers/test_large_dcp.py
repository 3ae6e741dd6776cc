"""The short ways through a distributed checkpoint of many ranks give what the long ways do."""

import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ckptflow.containers.dcp import dcp_index, dcp_reader, dcp_writer
from ckptflow.containers.torch.pickle_reader import fields_of
from ckptflow.tensors import DType, Zeros
from support.jobs import made, refuses
from support.models import assert_same_weights
from support.trainers import case, copy


def index_of(ranks):
    """Long enough for several frames, and with each width of number and of tuple."""
    index = metadata.Metadata({}, storage_data={})
    for axes, key in enumerate(["scalar", "vector", "größe", "x" * 300, "four.axes"]):
        sizes, entry = torch.Size([2] * axes), metadata.TensorStorageMetadata(None, torch.Size([2] * axes), [])
        for rank in range(ranks if axes else 1):
            offsets = torch.Size([rank**3, 0, 0, 0][:axes])
            entry.chunks.append(metadata.ChunkStorageMetadata(offsets, sizes if rank % 2 else torch.Size([*sizes])))
            place = _StorageInfo(f"__{rank}_0.distcp" if rank % 3 else "shared", rank**5, rank)
            index.storage_data[metadata.MetadataIndex(key, offsets, rank)] = place
        index.state_dict_metadata[key] = entry
    index.planner_data = {key: (key,) for key in index.state_dict_metadata}  # these refer to earlier memo slots
    index.storage_meta = [place.relative_path, offsets]
    return index


def listed_items(root, items):
    for item, info in root["storage_data"].items():
        items[fields_of(item)["fqn"]].add(fields_of(item).get("offset"), *[*fields_of(info).values()][:3])
    rows = [
        (key, *row)
        for key, own in items.items()
        for row in zip(own.offsets, own.paths, own.starts, own.lengths, strict=True)
    ]
    assert len(set(rows)) == len(rows)
    return set(rows)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_an_index_is_parsed_as_python_parses_it(protocol):
    index = index_of(600)
    root, items = dcp_index.load(pickle.dumps(index, protocol), "index")
    root = fields_of(root)
    assert (len(root["storage_data"]) < len(index.storage_data)) == (protocol > 2)
    assert listed_items(root, items) == {
        (item.fqn, tuple(item.offset), info.relative_path, info.offset, info.length)
        for item, info in index.storage_data.items()
    }
    for key, entry in index.state_dict_metadata.items():
        assert [*map(fields_of, fields_of(root["state_dict_metadata"][key])["chunks"])] == [*map(vars, entry.chunks)]
    assert (root["planner_data"], root["storage_meta"]) == (index.planner_data, index.storage_meta)


@pytest.mark.parametrize("key", ["w", "X" * 88, "größe", "x" * 300])
def test_our_own_index_is_parsed_as_python_parses_it(key):
    builder, boxes = dcp_writer.Builder(), tuple((dcp_reader.Box((at, 0), (2**31, 2)),) for at in (0, 2**31))
    for layer in range(3):
        builder.add_tensor(("a", "bX"), key, Zeros(DType.F32, (2**32, 2)), boxes, (3,), (layer,))
        builder.add_object(("a", "bX"), f"{key}/{layer}", [b"item"])
    content = b"".join(builder.index())
    index, (root, items) = pickle.loads(content), dcp_index.load(content, "index")
    assert bool(fields_of(root)["storage_data"]) == (len(key) > 255 or not key.isascii())
    assert listed_items(fields_of(root), items) == {
        (item.fqn, item.offset and tuple(item.offset), info.relative_path, info.offset, info.length)
        for item, info in index.storage_data.items()
    }
    chunks = fields_of(fields_of(root)["state_dict_metadata"][key])["chunks"]
    assert [*map(fields_of, chunks)] == [*map(vars, index.state_dict_metadata[key].chunks)]


@pytest.fixture
def many(monkeypatch):
    monkeypatch.setattr(dcp_reader, "FEW_CHUNKS", 0)


@pytest.mark.s3
def test_ranks_share_a_header(many, s3, tmp_path):
    source, twin = case("dcp-fsdp2-moe") / "checkpoint", case("dcp-fsdp2-moe") / "hf"
    for at, place in enumerate([source, s3.publish("run", source)]):
        assert_same_weights(made(place, tmp_path / str(at), config=twin), twin)


def test_an_item_with_another_header_is_parsed_and_damage_is_found(many, tmp_path, out):
    source, twin = copy("dcp-fsdp2", tmp_path / "run"), case("dcp-fsdp2") / "hf"
    index = pickle.loads((source / ".metadata").read_bytes())
    info = [info for item, info in index.storage_data.items() if item.fqn.endswith("1.mlp.up_proj.weight")][-1]
    content = bytearray((path := source / info.relative_path).read_bytes())
    place = slice(info.offset, info.offset + info.length)
    chunk = torch.load(io.BytesIO(content[place]))
    torch.save(chunk.T.contiguous().T, by_columns := io.BytesIO())
    assert by_columns.tell() == info.length
    path.write_bytes(content[: place.start] + by_columns.getvalue() + content[place.stop :])
    assert_same_weights(made(source, out, config=twin), twin)

    content[content.index(chunk.view(torch.uint8).numpy().tobytes(), place.start)] ^= 1
    path.write_bytes(content)
    refuses("fails its CRC", source, tmp_path / "damaged/out", config=twin)
