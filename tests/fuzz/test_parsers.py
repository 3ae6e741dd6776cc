"""Each parser, given a file with one fault, refuses it by name or reads what the owning library reads.

Where the library gives up over something that is of no use here, whatever is read must be what was saved.
zarr, MindSpore's protobuf and sentencepiece are judged by decoders written from the formats' descriptions.
"""

import collections
import gzip
import io
import json
import pickle
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import save

from ckptflow import BadInputError
from ckptflow.containers import protobuf_ckpt, safetensors
from ckptflow.containers.dcp import dcp_reader, zarr
from ckptflow.containers.tar import tar_archive
from ckptflow.containers.torch import pickle_reader, torch_save, zip_archive
from ckptflow.formats.tokenizers import sentencepiece
from ckptflow.storage import Folder, Storage
from support import damage, judges, nemo
from support.fuzzing import ONLY, fuzz


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "cache")


def pinned(storage, path):
    return Folder(storage, str(path.parent)).find(path.name)


def content_of(storage, place):
    return storage.read(place.file, place.start, place.size)


def compare(name, path, mutate, ours, theirs, share=1.0):
    original, saved = path.read_bytes(), theirs()
    assert saved
    assert ours() == saved

    def example(rng):
        path.write_bytes(mutate(rng, original))
        try:
            read = ours()
        except BadInputError as error:
            assert str(path.parent) in str(error), error  # noqa: PT017
            return "refused"
        try:
            expected = theirs()
        except (Exception, torch.distributed.checkpoint.CheckpointException):  # the libraries fail in every way
            wrong = [
                key for key, item in read.items() if item not in ([saved[key]] if key in saved else saved.values())
            ]
            assert not wrong, f"the library refuses, and {wrong} is not what was saved"
            return "as saved"
        assert read == expected, [key for key in read | expected if read.get(key) != expected.get(key)]
        return "as the library"

    outcomes = fuzz(name, example, share)
    assert ONLY or (outcomes["refused"] and outcomes["as the library"])


def awkward():
    torch.manual_seed(0)
    dense = {"a": torch.randn(3, 4), "b": torch.randn(3, 4), "half": torch.randn(2, 1, 3).bfloat16()}
    odd = {"scalar": torch.tensor(7), "empty": torch.zeros(0, 3), "fp8": torch.randn(5).to(torch.float8_e4m3fn)}
    return dense | odd


def state_dict(*, is_zip=True):
    tensors = collections.OrderedDict(awkward())
    tensors |= {"turned": tensors["a"].T, "rows": tensors["b"][1:], "parameter": torch.nn.Parameter(torch.randn(2))}
    tensors._metadata = {"": {"version": 1}}
    if not is_zip:
        del tensors["fp8"]
    torch.save({"model": tensors, "step": 5}, stream := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return stream.getvalue()


def test_safetensors(storage, tmp_path):
    (path := tmp_path / "a.safetensors").write_bytes(save(awkward(), {"format": "pt"}))

    def ours():
        return judges.tensors_in(safetensors.read(storage, pinned(storage, path)), storage)

    compare("safetensors", path, damage.safetensors, ours, lambda: judges.safetensors(path))


@pytest.mark.parametrize("form", ["torch_zip", "zip_records", "torch_legacy"])
def test_torch_save(storage, tmp_path, form):
    (path := tmp_path / "a.pt").write_bytes(state_dict(is_zip=form != "torch_legacy"))

    def ours():
        return judges.tensors_in(torch_save.read(storage, pinned(storage, path)), storage)

    compare(form, path, getattr(damage, form), ours, lambda: judges.torch_save(path))


def test_zip(storage, tmp_path):
    (path := tmp_path / "a.zip").write_bytes(state_dict())
    names = [name.partition("/")[2] for name in zipfile.ZipFile(path).namelist()]

    def ours():
        archive = zip_archive.Archive(storage, pinned(storage, path).whole, str(path))
        return {name: archive.read(name) for name in names}

    def theirs():
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(f"archive/{name}") for name in names}

    compare("zip", path, damage.zip_records, ours, theirs)


class PlainUnpickler(pickle._Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(name)


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_pickle(tmp_path, protocol):
    shared = [1, 2.5, None]
    plain = {"numbers": [0, 255, 256, -1, 70_000, 2**40, True], (1, "k"): ((), (1,), (1, 2, 3, 4)), "é": [shared] * 2}
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(plain | {"d": {"x": {}}}, protocol))

    def ours():
        return {"value": repr(pickle_reader.load(path.read_bytes(), str(path)))}

    def example(rng):
        path.write_bytes(damage.pickled(rng, original))
        try:
            read = ours()["value"]
        except BadInputError as error:
            assert str(path) in str(error)  # noqa: PT017
            return "refused"
        if "<" in read:  # holds an inert object
            return "inert"
        try:
            expected = PlainUnpickler(io.BytesIO(path.read_bytes()), encoding="utf-8").load()
        except Exception:
            return "only the library refuses"
        assert read == repr(expected)
        return "as the library"

    original = path.read_bytes()
    outcomes = fuzz(f"pickle {protocol}", example)
    assert ONLY or outcomes["as the library"] > 5 * outcomes["only the library refuses"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("part", ["index", "data"])
def test_distributed_checkpoint(storage, tmp_path, fixtures, part):
    """Megatron's own, cut down to two tensors of several chunks each, and one object."""
    source, folder = fixtures / "llama-dist-tp2" / "checkpoint", tmp_path / "checkpoint"
    index = torch.distributed.checkpoint.FileSystemReader(source).read_metadata()
    keys = [key for key in index.state_dict_metadata if key.endswith(("proj.weight", "final_layernorm.weight"))]
    keys.append(next(key for key in index.state_dict_metadata if "_extra_state" in key))
    index.state_dict_metadata = {key: index.state_dict_metadata[key] for key in keys}
    index.storage_data = {item: info for item, info in index.storage_data.items() if item.fqn in keys}
    items, data = [], b""
    for info in index.storage_data.values():
        items.append((source / info.relative_path).read_bytes()[info.offset : info.offset + info.length])
        info.relative_path, info.offset, data = "0.distcp", len(data), data + items[-1]
    folder.mkdir()
    (folder / "0.distcp").write_bytes(data)
    whole = torch.distributed.checkpoint.Metadata(index.state_dict_metadata, storage_data=index.storage_data)
    (folder / dcp_reader.INDEX).write_bytes(pickle.dumps(whole))

    def ours():
        reader = dcp_reader.DcpFolder(Folder(storage, str(folder)))
        return judges.tensors_in(reader.read_tensors(reader.tensors), storage)

    path, mutate = (dcp_reader.INDEX, damage.pickled) if part == "index" else ("0.distcp", damage.distcp)
    compare(f"dcp {part}", folder / path, mutate, ours, lambda: judges.distributed(folder), 0.5)


@pytest.mark.parametrize("form", ["gnu", "pax", "gzip"])
def test_tar(storage, tmp_path, form):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT if form == "gnu" else None) as archive:
        files = {"./a": b"first" * 300, "./empty": b"", "é/" + "long" * 40: b"second", "./d/b": bytes(range(256)) * 2}
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5
            archive.addfile(member, io.BytesIO(content))
        for name, kind in (("./e", tarfile.DIRTYPE), ("./link", tarfile.LNKTYPE)):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "./a"
            archive.addfile(member)
    content = stream.getvalue()
    (path := tmp_path / "a.nemo").write_bytes(gzip.compress(content, mtime=0) if form == "gzip" else content)

    def ours():
        return {
            name: content_of(storage, at) for name, at in tar_archive.members(storage, pinned(storage, path)).items()
        }

    mutate = damage.gzipped_tar if form == "gzip" else damage.tar_headers
    compare(f"tar {form}", path, mutate, ours, lambda: judges.tar(path))


def test_zarr(storage, tmp_path):
    (folder := tmp_path / "w").mkdir()
    for at, name in enumerate(["0.0", "0.1", "1.0", "1.1"]):
        (folder / name).write_bytes((torch.arange(6.0) + 6 * at).numpy().tobytes())
    stated = {"chunks": [2, 3], "compressor": None, "dtype": "<f4", "fill_value": None, "filters": None, "order": "C"}
    stated |= {"shape": [4, 5], "zarr_format": 2, "dimension_separator": "."}
    (path := folder / zarr.DESCRIPTION).write_text(json.dumps(stated))

    def ours():
        files = {f"w/{name}": file.whole for name, file in Folder(storage, str(folder)).walk().items()}
        return judges.tensors_in(zarr.read(storage, files, "w", str(folder)).tensor, storage)

    compare("zarr", path, damage.json_text, ours, lambda: judges.zarr(folder))


def test_mindspore(storage, tmp_path):
    def record(name, kind, shape, content):
        inner = damage.wire_message([*((0x08, size) for size in shape), (0x12, kind), (0x1A, content)])
        return 0x0A, damage.wire_message([(0x0A, name), (0x12, inner)])

    values = torch.arange(12.0).numpy().tobytes()
    slices = [record(b"sliced", b"Float32", (3, 4), part) for part in (values[:18], values[18:])]
    others = [record(b"half", b"BFloat16", (2, 3), values[20:32]), record(b"step", b"Int64", (), values[4:12])]
    (path := tmp_path / "a.ckpt").write_bytes(damage.wire_message([*slices, *others, record(b"t", b"str", (1,), b"x")]))

    def ours():
        return judges.tensors_in(protobuf_ckpt.read(storage, pinned(storage, path)).tensors, storage)

    compare("mindspore", path, damage.mindspore, ours, lambda: judges.mindspore(path))


def test_sentencepiece(tmp_path):
    (path := tmp_path / "a.model").write_bytes(nemo.fixture("lightning/llama_tp1_pp1/tokenizer.model").read_bytes())

    def ours():
        if not (tokens := sentencepiece.parse(path.read_bytes())):
            raise BadInputError(f"{path} is no sentencepiece model.")
        return tokens.ids

    compare("sentencepiece", path, damage.sentencepiece, ours, lambda: judges.sentencepiece(path))
