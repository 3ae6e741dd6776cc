"""Each container reads what the real library wrote, and the real library reads what it writes."""

import collections
import io
import json
import os
import pickle
import struct
import zipfile
import zlib

import pytest
import torch
import torch.distributed.checkpoint
from safetensors.torch import save_file

from ckptflow import BadInputError
from ckptflow.containers import Crc, safetensors, size_of
from ckptflow.containers.dcp import dcp_reader, dcp_writer
from ckptflow.containers.torch import pickle_reader, torch_layout, torch_save, zip_layout
from ckptflow.storage import Folder, Storage
from ckptflow.tensors import DType, Tensor, Zeros, evaluate
from support.models import bits


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "cache")


def pinned(storage, path):
    return Folder(storage, str(path.parent)).find(path.name)


def content(storage, tensor):
    return b"".join(bytes(block.data) for (block,) in evaluate([[(0, tensor)]], storage.read_into, 1 << 20))


def lazy_bits(storage, tensor):
    return getattr(torch, tensor.dtype.torch_name), tensor.shape, content(storage, tensor)


def render(storage, segments):
    parts = []
    for segment in segments:
        if isinstance(segment, Crc):
            segment = struct.pack("<I", zlib.crc32(parts[-segment.back]))
        parts.append(content(storage, segment) if isinstance(segment, Tensor) else segment)
    return b"".join(parts)


def every_dtype():
    torch.manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "größe": torch.ones(1)}
    for dtype in DType:
        noise = torch.randint(0, 2 if dtype == DType.BOOL else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8)
        tensors[dtype.name] = noise.view(getattr(torch, dtype.torch_name))
    return tensors


def test_safetensors_is_read_and_written_as_the_library_does(storage, tmp_path):
    path, saved = tmp_path / "a.safetensors", every_dtype()
    save_file(saved, path, {"format": "pt"})
    tensors = safetensors.read(storage, pinned(storage, path))
    assert {name: lazy_bits(storage, tensor) for name, tensor in tensors.items()} == {
        n: bits(t) for n, t in saved.items()
    }
    assert render(storage, safetensors.layout(tensors)) == path.read_bytes()


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


MALFORMED = {
    "cut off: it has 0": b"",
    "cut off: it has 20": framed({"a": entry(0, 4)})[:20],
    "cut off.*needs at least": framed({"a": entry(0, 4)}, b"12"),
    "2 bytes follow": framed({"a": entry(0, 4)}, b"123456"),
    "b leaves a gap": framed({"a": entry(0, 4), "b": entry(8, 12)}, bytes(12)),
    "b overlaps": framed({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)),
    "a has 4 bytes, but F32 of shape": framed({"a": entry(0, 4, [2])}, bytes(4)),
    "entry of a is malformed": framed({"a": entry(0, 4, [-1, -1])}, bytes(4)),
    "dtype F4": framed({"a": entry(0, 1, [2], "F4")}, bytes(1)),
    "gives 'a' twice": framed(b'{"a": 1, "a": 1}'),
    "not valid JSON": framed(b"{nonsense"),
    "JSON object": framed(b"[]"),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n",
    "web page": b"<!DOCTYPE html><html></html>",
    "zip archive": b"PK\x03\x04\x00\x00\x08\x08" + bytes(40),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_safetensors_file_is_refused_by_name_and_cause(storage, tmp_path, cause):
    (path := tmp_path / "bad.safetensors").write_bytes(MALFORMED[cause])
    with pytest.raises(BadInputError, match=cause) as error:
        safetensors.read(storage, pinned(storage, path))
    assert "bad.safetensors" in str(error.value)


def test_torch_files_are_read_with_their_views_and_shared_storages(storage, tmp_path):
    base = torch.arange(120.0).reshape(10, 12)
    tagged = base + 1
    tagged.tensor_model_parallel = True
    views = {"rows": base[3:7], "columns": base[:, 2:9:3], "transposed": base.T, "expanded": base[0].expand(3, 12)}
    saved = collections.OrderedDict(every_dtype() | views, parameter=torch.nn.Parameter(base * 2), tagged=tagged)
    saved._metadata = {"": {"version": 1}}
    torch.save({"model": saved}, path := tmp_path / "a.pt")
    tensors = torch_save.read(storage, pinned(storage, path))["model"]
    assert {n: lazy_bits(storage, t) for n, t in tensors.items()} == {n: bits(t.detach()) for n, t in saved.items()}


@pytest.mark.parametrize("zip64_from", [zip_layout.ZIP64_FROM, 40])
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_written(storage, tmp_path, monkeypatch, mmap, zip64_from):
    monkeypatch.setattr(zip_layout, "ZIP64_FROM", zip64_from)
    save_file(saved := every_dtype(), source := tmp_path / "a.safetensors")
    plain = {"none": None, "numbers": [-1, 2**40, 0.1, True], "text": ("é",)}
    value = {"model": safetensors.read(storage, pinned(storage, source)), "plain": plain}
    (path := tmp_path / "a.pt").write_bytes(render(storage, torch_layout.layout(value)))
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert loaded["plain"] == plain
    assert {n: bits(t) for n, t in loaded["model"].items()} == {n: bits(t) for n, t in saved.items()}
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded["model"].values())
    assert zipfile.ZipFile(path).testzip() is None


def test_an_archive_past_four_gibibytes_loads(storage, tmp_path):
    torch.save(torch.arange(5), source := tmp_path / "small.pt")
    small, huge = torch_save.read(storage, pinned(storage, source)), Zeros(DType.U8, (5 << 30,))
    with (path := tmp_path / "huge.pt").open("wb") as stream:
        for segment in torch_layout.layout({"huge": huge, "after": small}):
            if segment is huge or isinstance(segment, Crc):
                stream.seek(size_of(segment), os.SEEK_CUR)  # a sparse file
            else:
                stream.write(render(storage, [segment]))
    loaded = torch.load(path, weights_only=True, mmap=True)
    assert (loaded["huge"].shape, loaded["after"].tolist()) == (huge.shape, [0, 1, 2, 3, 4])
    assert content(storage, torch_save.read(storage, pinned(storage, path))["after"]) == content(storage, small)


def test_pickled_code_never_runs(storage, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"args": Trap(), "sets": {1, 2}, "queue": collections.deque([1])}, path := tmp_path / "a.pt")
    assert pickle_reader.origin_of(torch_save.read(storage, pinned(storage, path))["args"]).endswith(".mkdir")
    assert pickle_reader.origin_of(pickle_reader.load(pickle.dumps(Trap(), 4), "index")).endswith(".mkdir")
    assert not (tmp_path / "ran").exists()


def rezipped(archive, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(result, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return result.getvalue()


DAMAGE = {
    "cut off or damaged": lambda archive: archive[:-200],
    "fails its CRC": lambda archive: archive.replace(b"weight", b"height"),
    "compressed": lambda archive: rezipped(archive, zipfile.ZIP_DEFLATED),
    "data/0 has 8 bytes": lambda archive: rezipped(archive, change=lambda n, d: d[:8] if "data/0" in n else d),
    "big-endian": lambda archive: rezipped(archive, change=lambda n, d: b"big" if "byteorder" in n else d),
    "outside its storage": lambda archive: rezipped(archive, change=lambda n, d: d.replace(b"QK\x00", b"QK\x01")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_torch_file_is_refused(storage, tmp_path, cause):
    torch.save({"weight": torch.ones(50)}, path := tmp_path / "a.pt")
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    with pytest.raises(BadInputError, match=cause):
        torch_save.read(storage, pinned(storage, path))


def tiled(storage, folder, boxes):
    """A checkpoint of one 4 x 6 tensor, whose chunks are (top, bottom, left, right)."""
    whole = torch.arange(24.0).reshape(4, 6)
    torch.save(whole, folder / "whole.pt")
    lazy, builder = torch_save.read(storage, pinned(storage, folder / "whole.pt")), dcp_writer.Builder()
    held = tuple(dcp_reader.Box((top, left), (bottom - top, right - left)) for top, bottom, left, right in boxes)
    builder.add_tensor(("0.distcp",), "w", lazy, (held,))
    (folder / "0.distcp").write_bytes(render(storage, [*builder.data_files()[0]["0.distcp"]]))
    (folder / dcp_reader.INDEX).write_bytes(b"".join(builder.index()))
    return whole


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_any_tiling_is_read_by_us_and_by_torch(storage, tmp_path):
    whole = tiled(storage, tmp_path, [(1, 4, 2, 6), (0, 3, 0, 2), (0, 1, 2, 6), (3, 4, 0, 2)])
    assert lazy_bits(storage, dcp_reader.DcpFolder(Folder(storage, str(tmp_path))).read_tensors(["w"])["w"]) == bits(
        whole
    )
    loaded = {"w": torch.zeros(4, 6)}
    torch.distributed.checkpoint.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(loaded["w"], whole)


@pytest.mark.parametrize(
    ("cause", "boxes"),
    [("leave a hole", [(0, 4, 0, 3), (0, 3, 3, 6)]), ("overlap", [(0, 3, 0, 6), (2, 4, 0, 6)])],
)
def test_chunks_must_cover_a_tensor_exactly_once(storage, tmp_path, cause, boxes):
    tiled(storage, tmp_path, boxes)
    with pytest.raises(BadInputError, match=f"chunks of w .* {cause}"):
        dcp_reader.DcpFolder(Folder(storage, str(tmp_path))).read_tensors(["w"])
