"""A pickle that names a callable runs nothing: by any opcode, in any file that holds a pickle."""

import copyreg
import pickle
import shutil
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from ckptflow import BadInputError
from ckptflow.containers.torch import pickle_reader
from support import bombs, nemo
from support.damage import pushing, unzipped, zipped
from support.jobs import run
from support.llama_formats import unpack

EXTENSION = 240
CALLS = {
    "REDUCE": b"cos\nmkdir\n%b\x85R",
    "STACK_GLOBAL": b"\x8c\x02os\x8c\x05mkdir\x93%b\x85R",
    "dotted name": b"\x80\x04\x8c\x06shutil\x8c\x08os.mkdir\x93%b\x85R",
    "result of a call": b"cbuiltins\ngetattr\n(cbuiltins\n__import__\n\x8c\x02os\x85R\x8c\x05mkdirtR%b\x85R",
    "INST": b"(%bios\nmkdir\n",
    "OBJ": b"(cos\nmkdir\n%bo",
    "NEWOBJ": b"ctrap\nOnNew\n%b\x85\x81",
    "NEWOBJ_EX": b"ctrap\nOnNew\n%b\x85}\x92",
    "BUILD": b"ctrap\nOnFill\n)\x81%bb",
    "APPEND": b"ctrap\nOnFill\n)\x81%ba",
    "APPENDS": b"ctrap\nOnFill\n)\x81(%be",
    "ADDITEMS": b"ctrap\nOnFill\n)\x81(%b\x90",
    "SETITEM": b"ctrap\nOnFill\n)\x81%bNs",
    "SETITEMS": b"ctrap\nOnFill\n)\x81(%bNu",
    "EXT1": b"\x82\xf0%b\x85R",
    "EXT2": b"\x83\xf0\x00%b\x85R",
    "EXT4": b"\x84\xf0\x00\x00\x00%b\x85R",
    "tensor subclass": b"ctorch._tensor\n_rebuild_from_type_v2\n(cos\nmkdir\ncbuiltins\nobject\n%b\x85}tR",
}
TRAP = """
import os

class OnNew:
    def __new__(cls, path):
        os.mkdir(path)

class OnFill:
    def append(self, path, *_):
        os.mkdir(path)

    add = __setitem__ = __setstate__ = append
"""


@pytest.fixture
def marker(tmp_path, monkeypatch):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    copyreg.add_extension("os", "mkdir", EXTENSION)
    yield tmp_path / "ran"
    copyreg.remove_extension("os", "mkdir", EXTENSION)
    sys.modules.pop("trap", None)


def calling(way, marker):
    return CALLS[way].replace(b"%b", pushing(str(marker)))


@pytest.mark.parametrize("way", CALLS)
def test_no_opcode_calls_what_it_would_call_in_python(marker, way):
    content = calling(way, marker) + b"."
    with suppress(AttributeError):
        pickle.loads(content)  # the control, which also fills the cache of extensions
    marker.rmdir()
    sys.modules.pop("trap", None)
    with suppress(BadInputError):
        pickle_reader.load(content, "a.pkl")
    assert not marker.exists()
    assert "trap" not in sys.modules


def with_calls(content, calls):
    """The same file, whose pickle first makes the calls and drops their results."""
    if content.startswith(b"PK"):
        return zipped((name, calls + data if name.endswith(".pkl") else data) for name, data in unzipped(content))
    start = content.index(b"\x80\x02}", 100) if content.startswith(bombs.LEGACY_START[:15]) else 0
    return content[:start] + calls + content[start:]


def hugging_face(fixtures, folder, is_zip):
    shutil.copytree(fixtures / "llama-dist-tp2" / "hf", folder)
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (folder / "model.safetensors").unlink()


def copier(path):
    return lambda fixtures, folder: shutil.copytree(fixtures / path / "checkpoint", folder)


HOLDERS = {
    "hf-bin": (lambda fixtures, folder: hugging_face(fixtures, folder, True), "*.bin"),
    "old torch.save": (lambda fixtures, folder: hugging_face(fixtures, folder, False), "*.bin"),
    "megatron-ranks": (copier("llama-ranks-tp2-pp2"), "*.pt"),
    "bridge": (copier("llama-bridge"), "*.pt .metadata"),
    "nemo2": (copier("llama-nemo2"), "common.pt .metadata"),
    "meta": (
        lambda _, to: shutil.copytree(unpack("meta", to.with_name("all")) / "llama2-2shards/checkpoint", to),
        "*.pth",
    ),
    "lightning": (lambda _, folder: shutil.copytree(nemo.fixture("lightning/llama_tp2_pp1"), folder), "*.ckpt"),
}


def all_calls(marker):
    return b"".join(calling(way, marker) + pickle.POP for way in CALLS if not way.startswith("EXT"))


@pytest.mark.parametrize("name", HOLDERS)
def test_a_checkpoint_full_of_calls_converts_and_runs_none(tmp_path, fixtures, out, marker, name):
    make, patterns = HOLDERS[name]
    make(fixtures, source := tmp_path / "source")
    files = [path for pattern in patterns.split() for path in source.rglob(pattern)]
    for path in files:
        path.write_bytes(with_calls(path.read_bytes(), all_calls(marker)))
    run(source, out, to="hf")
    assert files
    assert not marker.exists()
    assert "trap" not in sys.modules


def test_an_archive_full_of_calls_is_resharded_without_them(tmp_path, marker):
    files = nemo.members(nemo.saved("gpt", 2))
    files |= {name: with_calls(data, all_calls(marker)) for name, data in files.items() if name.endswith(".ckpt")}
    run(nemo.pack(files, tmp_path / "a.nemo"), out := tmp_path / "b.nemo", tp=1)
    assert not marker.exists()
    assert b"mkdir" not in out.read_bytes()


def test_a_chunk_of_a_distributed_checkpoint_runs_nothing(tmp_path, out, marker, monkeypatch):
    view = bombs.tensor
    monkeypatch.setattr(bombs, "tensor", lambda *args: all_calls(marker) + view(*args))
    source = bombs.write(tmp_path / "source", bombs.distributed((1,), [((0,), (1,))]))
    assert b"mkdir" in (source / "0.distcp").read_bytes()
    with pytest.raises(BadInputError, match="does not state its architecture"):  # so the chunk was read
        run(source, out, to="hf")
    assert not marker.exists()
