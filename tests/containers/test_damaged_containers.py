"""Files that a parser once crashed on, or read as other values than were saved."""

import gzip
import io
import json
import pickle
import struct
import tarfile

import pytest
import torch

from ckptflow import BadInputError
from ckptflow.containers import protobuf_ckpt, safetensors
from ckptflow.containers.dcp import dcp_reader, zarr
from ckptflow.containers.tar import tar_archive
from ckptflow.containers.torch import pickle_reader, torch_save
from ckptflow.formats.tokenizers import sentencepiece
from ckptflow.storage import Folder, Storage
from support import bombs, judges
from support.damage import pushing, unzipped, wire_message, with_checksum, zipped
from support.fuzzing import bounded


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "cache")


@pytest.fixture
def refuses(storage, tmp_path):
    def check(read, content, cause):
        (tmp_path / "damaged").write_bytes(content)
        with bounded(), pytest.raises(BadInputError, match=cause) as error:
            read(storage, Folder(storage, str(tmp_path)).find("damaged"))
        assert str(tmp_path / "damaged") in str(error.value)

    return check


ONE = bombs.tensor((1,), (1,))
PICKLES = {
    "a memo slot that takes gigabytes": (b"Nr\xff\xff\xff\x7f", "memo slot"),
    "a length that takes gigabytes": (b"\x96" + struct.pack("<Q", 1 << 40), "cannot be parsed"),
    "a key too deep to hash": (b"})" + b"\x85" * 10**5 + b"Ns", "key is too large"),
    "a key too wide to hash": (b"}" + bombs.doubling_pickle(b"\x86").replace(b"]", b")") + b"Ns", "key is too large"),
    "keys that collide": (b"}" + pushing((2**61 - 1) * 1000) + b"Ns", "key is too large"),
    "a number too long to print": (pushing(10**5000), "too long"),
    "a tensor that is moved after it was checked": (ONE + pushing({"offset": 0}) + b"b", "finished object"),
    "a storage that is made up": (ONE.replace(b"tQ", b"t"), "no storage"),
    "a stride beyond what numpy takes": (bombs.tensor((1,), (2**63,)), "no storage, offset, shape or strides"),
    "half a character": (pushing("\ud800"), "cannot be parsed"),
    "a storage of two types": (ONE + ONE.replace(b"Byte", b"Char") + b"\x86", "no one size and type"),
}


@pytest.mark.parametrize("fault", PICKLES)
def test_pickle(refuses, fault):
    opcodes, cause = PICKLES[fault]
    refuses(torch_save.read, bombs.saved(opcodes, w=b"1"), cause)


def test_what_python_2_and_every_protocol_wrote_is_read():
    python_2 = b"\x80\x02ccollections\nOrderedDict\nq\x01]q\x02](U\x01aI4294967296\nea\x85Rq\x03."
    assert pickle_reader.load(python_2, "a") == {"a": 2**32}
    value = {"shared": [[1.5, None]] * 300, (1, 2): [str(at) for at in range(300)] * 2, "wide": 2**100}
    for protocol in range(1, pickle.HIGHEST_PROTOCOL + 1):
        assert pickle_reader.load(pickle.dumps(value, protocol), "a") == value


def two_tensors(**options):
    torch.save({"a": torch.ones(4), "b": torch.zeros(options.pop("size", 4))}, stream := io.BytesIO(), **options)
    return stream.getvalue()


def with_field(name, offset, change, *, is_local=False):
    """Changes 16 bits of an entry's record in the directory, or of its local header."""
    content = bytearray(two_tensors())
    at = (content.index(name) - 30 if is_local else content.rindex(name) - 46) + offset
    struct.pack_into("<H", content, at, change(*struct.unpack_from("<H", content, at)))
    return bytes(content)


def with_entry(name):
    return zipped([*unzipped(two_tensors()), (name, b"\xff" * 16)])


ZIPS = {
    "an entry at another's place": (
        lambda: with_field(b"archive/data/1", 42, lambda _: two_tensors().index(b"archive/data/0") - 30),
        "not where its directory says",
    ),
    "padding that reaches the next entry": (
        lambda: with_field(b"archive/data/0", 28, lambda size: size + 32, is_local=True),
        "runs past its end",
    ),
    "data marked as a folder": (lambda: with_field(b"archive/data/0", 38, lambda _: 0x10), "no entry data/0"),
    "encrypted data": (lambda: with_field(b"archive/data/0", 8, lambda flags: flags | 1), "encrypted"),
    "an entry twice": (lambda: with_entry("archive/DATA/0"), "twice"),
}


@pytest.mark.parametrize("fault", ZIPS)
def test_zip(refuses, fault):
    refuses(torch_save.read, ZIPS[fault][0](), ZIPS[fault][1])


def test_an_entry_under_another_root_does_not_stand_in(storage, tmp_path):
    (tmp_path / "a.pt").write_bytes(with_entry("other/data/0"))
    saved = torch_save.read(storage, Folder(storage, str(tmp_path)).find("a.pt"))
    assert judges.tensors_in(saved, storage) == judges.tensors_in({"a": torch.ones(4), "b": torch.zeros(4)})


def test_storages_of_the_old_form_in_another_order_than_listed(refuses):
    content = two_tensors(size=6, _use_new_zipfile_serialization=False)
    start, stop = content.rindex(b"\x80\x02]"), len(content) - 2 * 8 - 10 * 4
    swapped = pickle.dumps(pickle.loads(content[start:stop])[::-1], 2)
    refuses(torch_save.read, content[:start] + swapped + content[stop:], "not where its list says")


def test_half_a_character_in_a_safetensors_name(refuses):
    refuses(
        safetensors.read, bombs.safetensors({"\ud800": bombs.ONE_BYTE}, b"1")["model.safetensors"], "not valid JSON"
    )


def negative_size():
    block = bombs.header("a")
    return bombs.header("first") + with_checksum(block[:124] + (-512).to_bytes(12, signed=True) + block[136:])


TARS = {
    "a size that leads back to the same header": (negative_size(), "neither a member nor the end mark"),
    "a sparse size for all members": (
        tarfile.TarInfo.create_pax_global_header({"GNU.sparse.size": "0"}) + bombs.members({"a": b"1"}),
        "all members",
    ),
    "a file that is also a folder": (bombs.members({"a": b"1", "a/b": b"2"}), "both a file and a folder"),
    "a name that is not UTF-8": (bombs.members({"\udcff": b"1"}), "not UTF-8"),
}


@pytest.mark.parametrize("fault", TARS)
def test_tar(refuses, fault):
    refuses(tar_archive.members, TARS[fault][0] + bytes(1024), TARS[fault][1])


def second_at_first(index):
    start = index.rindex(pushing("offset")) + len(pushing("offset"))
    return index[:start] + pushing(0) + index[index.index(pushing("length"), start) :]


INDEXES = {
    "two chunks in the same bytes": (second_at_first, "lie in the same bytes"),
    "a size that is text": (lambda index: index.replace(pushing((2,)), pushing(("2",))), "whole numbers"),
    "a negative place": (lambda index: index.replace(b"offset" + pushing(0), b"offset" + pushing(-1)), "no place"),
    "an entry of another class": (lambda index: index.replace(b"TensorStorage", b"OtherStorage"), "neither a tensor"),
}


@pytest.mark.parametrize("fault", INDEXES)
def test_distributed_checkpoint(storage, tmp_path, fault):
    change, cause = INDEXES[fault]
    files = bombs.distributed((2,), [((0,), (1,)), ((1,), (1,))])
    bombs.write(tmp_path, files | {dcp_reader.INDEX: change(files[dcp_reader.INDEX])})
    with pytest.raises(BadInputError, match=rf"\.metadata.*{cause}"):
        dcp_reader.DcpFolder(Folder(storage, str(tmp_path))).read_tensors(["w"])


def test_a_zarr_shape_that_leaves_chunks_out(storage, tmp_path):
    stated = {"zarr_format": 2, "order": "C", "dtype": "<f4", "shape": [1], "chunks": [1]}
    bombs.write(tmp_path, {"w/.zarray": json.dumps(stated).encode(), "w/0": bytes(4), "w/1": bytes(4)})
    files = {path: file.whole for path, file in Folder(storage, str(tmp_path)).walk().items()}
    with pytest.raises(BadInputError, match="more chunks"):
        zarr.read(storage, files, "w", str(tmp_path))


def test_a_mindspore_name_that_is_not_utf8(refuses):
    refuses(protobuf_ckpt.read, bombs.mindspore([0])["a.ckpt"].replace(b"w", b"\xff"), "no whole record")


def test_a_sentencepiece_field_of_another_wire_type_is_no_piece():
    piece = wire_message([(0x0A, b"ab")])
    assert sentencepiece.parse(wire_message([(0x0A, piece), (0x0D, piece)])).count == 1


def test_a_rezipped_file_in_a_local_gzipped_archive_is_read_by_its_headers(storage, tmp_path):
    saved = {f"w{at}": torch.full((at,), at, dtype=torch.uint8) for at in range(1, 80)}
    torch.save(saved, stream := io.BytesIO())
    content = bombs.members({"a.ckpt": zipped(unzipped(stream.getvalue()))}) + bytes(1024)
    (tmp_path / "a.nemo").write_bytes(gzip.compress(content))
    place = tar_archive.members(storage, Folder(storage, str(tmp_path)).find("a.nemo"))["a.ckpt"]
    assert judges.tensors_in(torch_save.read_range(storage, place, "a.ckpt"), storage) == judges.tensors_in(saved)
