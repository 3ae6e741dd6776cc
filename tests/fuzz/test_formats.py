"""`inspect` and `convert`, given a real checkpoint with one fault in one file, refuse it or give the right weights."""

import gzip
import io
import re
import shutil
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow import BadInputError
from ckptflow.containers import json_text
from ckptflow.containers.torch import torch_save
from ckptflow.formats.files.carried import CARRIED
from ckptflow.pipeline.inspecting.inspection import inspect
from ckptflow.pipeline.plan.source import open_source
from ckptflow.storage import Folder, Storage
from support import damage, judges, nemo
from support.fuzzing import fuzz
from support.jobs import run, snapshot
from support.llama_formats import unpack

SOURCES = {
    "hf": "megatron/mixtral-dist-tp2/hf",
    "hf-bin": "megatron/llama-dist-tp2/hf",
    "megatron": "megatron/mixtral-dist-tp2/checkpoint",
    "megatron-ranks": "megatron/llama-ranks-tp2-pp2/checkpoint",
    "bridge": "megatron/llama-bridge/checkpoint",
    "nemo2": "megatron/llama-nemo2/checkpoint",
    "nemo": "nemo/nemo/llama_tp2_pp1.nemo",
    "nemo-t5": "nemo/nemo/t5_v11_tp2_pp1.nemo",
    "nemo-gzip": "nemo/nemo/gpt_gzip_tp2_pp1.nemo",
    "nemo-zarr": "nemo/nemo/llama_zarr_tp2_pp2.nemo",
    "lightning": "nemo/lightning/llama_tp2_pp1",
    "meta": "meta/llama2-2shards/checkpoint",
    "mindspore": "mindspore/bf16/checkpoint",
}
CHUNK = re.compile(r"[\d.]+")
LONGEST_MESSAGE = 20_000


@cache
def field_names():
    """Every string in the code that reads configs, since a config's other fields are only passed on."""
    root = Path(ckptflow.__file__).parent
    code = "".join(
        path.read_text()
        for part in ("formats", "families", "model", "transforms")
        for path in (root / part).rglob("*.py")
    )
    return set(re.findall(r'"(\w+)"', code))


def damaged(rng, name, content):
    base = name.rpartition("/")[2]
    if base.endswith(".nemo"):
        return damaged_archive(rng, content)
    if content.startswith(b"PK"):
        return (
            damage.distcp(rng, content) if base.endswith(".distcp") else damage.torch_zip(rng, content, field_names())
        )
    if base.endswith((".json", ".zarray", ".yaml")):
        return (damage.yaml_text if base.endswith(".yaml") else damage.json_text)(rng, content, field_names())
    by_suffix = {"safetensors": damage.safetensors, "metadata": damage.pickled, "ckpt": damage.mindspore}
    by_suffix |= {"model": damage.sentencepiece, "bin": damage.torch_legacy}
    return by_suffix.get(base.rpartition(".")[2], damage.blindly)(rng, content)


def choose(rng, names):
    """Each kind of file is as likely as any other, however many there are of it."""
    kinds = {}
    for name in sorted(names):
        kinds.setdefault(re.sub(r"\d", "", name.rpartition("/")[2]), []).append(name)
    return rng.choice(rng.choice(list(kinds.values())))


def unpacked(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {item.name: archive.extractfile(item).read() for item in archive if item.isfile()}


def damaged_archive(rng, content):
    is_gzip = content.startswith(b"\x1f\x8b")
    if rng.random() < 0.2:
        return (damage.gzipped_tar if is_gzip else damage.tar_headers)(rng, content)
    files = unpacked(content)
    name = rng.choice([choose(rng, files), f"./{nemo.CONFIG}"])
    files[name] = damaged(rng, name, files[name])
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return gzip.compress(stream.getvalue(), 1) if is_gzip else stream.getvalue()


def stored_values(path, scratch):
    """What the file's container holds, by the owning library, or else by the parser that is judged against it."""
    if path.suffix == ".nemo":
        found = {}
        for name, content in unpacked(path.read_bytes()).items():
            (member := scratch / f"member{Path(name).suffix}").write_bytes(content)
            found[name] = content if CHUNK.fullmatch(Path(name).name) else stored_values(member, scratch)
        return {name: values for name, values in found.items() if values}
    if path.suffix == ".distcp" or path.name == ".metadata":
        return judges.distributed(path.parent)
    if path.read_bytes().startswith((b"PK", b"\x80\x02\x8a")):
        storage = Storage(scratch)
        return judges.tensors_in(torch_save.read(storage, Folder(storage, str(path.parent)).find(path.name)), storage)
    return {".safetensors": judges.safetensors, ".ckpt": judges.mindspore}.get(path.suffix, lambda _: None)(path)


def row_order(archive):
    """The fields of NeMo's config that say how fused rows lie, of which Hugging Face's config shows nothing."""
    return re.findall(rb" *\b(?:megatron_legacy|mcore_gpt): .*", unpacked(archive).get(f"./{nemo.CONFIG}", b""))


def make_source(name, folder, fixtures):
    family, _, rest = SOURCES[name].partition("/")
    root = {"megatron": fixtures, "nemo": nemo.fixture("")}.get(family) or unpack(family, folder.with_name("fixtures"))
    if (root / rest).is_file():
        folder.mkdir()
        shutil.copy(root / rest, folder)
        return
    shutil.copytree(root / rest, folder)
    if name in ("megatron", "mindspore"):  # these samples do not state their architecture
        carried = folder / (CARRIED if name == "megatron" else f"model.ckpt.{CARRIED}")
        carried.mkdir()
        shutil.copy(root / rest / ".." / "hf" / "config.json", carried)
    if name.startswith("hf"):
        tensors, index = load_file(folder / "model.safetensors"), {}
        (folder / "model.safetensors").unlink()
        stem, suffix = ("model", "safetensors") if name == "hf" else ("pytorch_model", "bin")
        for at, kind in enumerate(["first", "second"]):
            shard, path = dict(sorted(tensors.items())[at::2]), folder / f"{stem}-{kind}.{suffix}"
            save_file(shard, path) if name == "hf" else torch.save(shard, path, _use_new_zipfile_serialization=not at)
            index |= dict.fromkeys(shard, path.name)
        (folder / f"{stem}.{suffix}.index.json").write_bytes(json_text.render({"weight_map": index}))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", SOURCES)
def test_a_damaged_checkpoint_is_refused_or_converted_rightly(tmp_path, fixtures, name):
    source, out = tmp_path / "source", tmp_path / "made" / "out"
    make_source(name, source, fixtures)
    originals = snapshot(source)

    def convert():
        shutil.rmtree(out.parent, ignore_errors=True)
        inspect(open_source(Storage(tmp_path / "cache"), str(source), None), list_tensors=True).model_dump_json()
        run(source, out, dry_run=True, to="megatron" if name == "hf" else None)
        run(source, out, to="hf")
        return judges.safetensors(out / "model.safetensors"), (out / "config.json").read_bytes()

    def judge(path, original):
        try:
            weights, config = convert()
        except BadInputError as error:
            assert len(str(error)) < LONGEST_MESSAGE  # noqa: PT017
            assert not out.exists()
            return "refused by file" if str(source) in str(error) else "refused by field or tensor"
        if weights == right_weights:
            return "same weights"
        if config != right_config:
            return "another config"
        if path.suffix == ".nemo" and row_order(path.read_bytes()) != row_order(original):
            return "another config"
        found = stored_values(path, tmp_path)
        path.write_bytes(original)
        assert found != stored_values(path, tmp_path), "other weights came from the same values and config"
        return "other values were stored"

    def example(rng):
        chosen = choose(rng, originals)
        (source / chosen).write_bytes(damaged(rng, chosen, originals[chosen]))
        try:
            return judge(source / chosen, originals[chosen])
        except BaseException as error:
            error.add_note(f"in {chosen}")
            raise
        finally:
            (source / chosen).write_bytes(originals[chosen])

    right_weights, right_config = convert()
    fuzz(name, example, 0.03)
