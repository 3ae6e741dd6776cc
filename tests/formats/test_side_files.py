"""What travels with the weights, and what stays: a run's files, links, further weights and adapters."""

import json
import re
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save

from ckptflow.formats.files import belonging
from support import bombs, nemo
from support.jobs import made, refuses, run, snapshot
from support.models import IDS, edit_json, load_strictly, logits, weights
from support.untidy import POINTER, clean, copy

HEAD = {"v_head.summary.weight": torch.arange(48.0)[None], "v_head.summary.bias": torch.ones(1)}
OF_THE_RUN = [
    *("train.jsonl", "predictions.json", "slurm-41.out", "launch.sh", "train.py", "ds_config.json", "notes.md"),
    *("all_results.json", "tokenizer_train.log", "id_rsa", ".env", "data/vocab.txt", "src/modeling_old.py"),
]
TARGETS = ["hf", "hf-bin", "megatron", "megatron-ranks", "bridge", "nemo2", "nemo", "meta", "mindspore"]


def write(folder, files):
    """Tensors go into the container that the name calls for."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith(".safetensors"):
            path.write_bytes(save(content))
        elif name.endswith(".npy"):
            np.save(path, content)
        else:
            torch.save(content, path)
    return folder


def listed(result):
    return {name for names in result.report.dropped.values() for name in names}


def beyond_the_model(folder):
    """Some jobs convert the raw tokenizer."""
    return snapshot(folder).keys() - {*snapshot(clean()), "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def source(tmp_path):
    return copy("hf", tmp_path / "source")


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_a_runs_files_stay_and_are_listed(source, out, place, request):
    write(source, dict.fromkeys(OF_THE_RUN, "private") | {"LICENSE.txt": "MIT"})
    result = run(request.getfixturevalue("s3").publish("model", source) if place == "s3" else source, out)
    assert beyond_the_model(out) == {"LICENSE.txt"}
    assert listed(result) == {re.sub("/.*", "/", name) for name in OF_THE_RUN}


def test_a_repository_keeps_what_its_makers_published(source, hub, out):
    kept = {"launch.sh": "x", "figures/a.png": "x", "voices/a.npy": np.ones(3), "sparse_linear.pt": HEAD}
    copies = {"pytorch_model.bin": weights(source), "fp16/model.safetensors": weights(source), "fp16/config.json": "{}"}
    hub.publish("org/model", write(source, kept | copies))
    assert listed(run("hf://org/model", out)) == {"pytorch_model.bin", "fp16/"}
    assert beyond_the_model(out) == kept.keys()
    assert not hub.bytes_served("pytorch_model.bin")


def test_what_the_configs_the_code_and_the_card_name_belongs(source, out):
    edit_json(source / "config.json", auto_map={"AutoModel": "net.Net"}, tags="tags.csv", train_file="set.json")
    own = {
        "net.py": "import torch\nfrom .blocks import (\n  a,\n)\nfrom . import ops\nLABELS = 'labels.txt'\n",
        "blocks.py": "from .kernels.fast import b\n",
        "README.md": "![loss](figures/loss.png) was made by launch.sh",
    }
    own |= dict.fromkeys(["ops.py", "kernels/__init__.py", "kernels/fast.py", "labels.txt", "tags.csv"], "")
    write(source, own | dict.fromkeys(["figures/loss.png", "figures/me.png", "set.json", "run.py", "launch.sh"], ""))
    assert beyond_the_model(made(source, out)) == {*own, "figures/loss.png"}


def test_every_file_that_a_tokenizer_of_transformers_reads_belongs():
    code = (path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = (table for text in code for table in re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", text, re.S | re.M))
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20
    assert [name for name in names if not belonging.by_name(name)] == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["*.sh"]}, {"README.md", "launch.sh", "logs/a.sh"}),
        ({"include": ["logs/", ".env"], "exclude": ["*.sh", "README.md"]}, {"logs/a.txt", ".env"}),
        ({"include": ["*"]}, {"README.md", "launch.sh", "logs/a.sh", "logs/a.txt", "optimizer.pt"}),
    ],
)
def test_include_and_exclude(source, out, options, expected):
    names = ["README.md", "launch.sh", "logs/a.sh", "logs/a.txt", ".env", ".git/config", "optimizer.pt"]
    write(source, dict.fromkeys([*names, "pytorch_model.bin"], "x"))
    assert "matches no" not in str(run(source, out, **options).report.warnings)
    assert beyond_the_model(out) == expected
    assert run(source, out, **options).up_to_date


def test_a_pattern_that_matches_nothing_is_named_and_takes_no_weights(source, out):
    assert "--exclude *.safetensors matches no" in str(run(source, out, exclude=["*.safetensors"]).report.warnings)
    assert snapshot(out) == snapshot(clean())


@pytest.mark.parametrize("to", TARGETS)
def test_further_weights_reach_every_target_and_return(source, tmp_path, out, to):
    modules = json.dumps([{"path": ""}, {"path": "pool"}, {"path": "2_Dense"}])
    further = {"value_head.safetensors": HEAD, "extra.pt": {"state_dict": HEAD}, "projection.npy": np.ones(4)}
    further |= {"modules.json": modules, "pool/config.json": "{}", "2_Dense/config.json": "{}"}
    further |= {"2_Dense/pytorch_model.bin": {"linear.weight": torch.ones(2, 48)}}
    further |= {"draft/model.safetensors": weights(source), "draft/config.json": "{}"}
    write(source, further | {"launch.sh": "x", "draft/train.log": "x"})
    there = made(source, tmp_path / "there", to=to, layers=1, dtype="bf16", include=["launch.sh"])
    made(there, out, to="hf", include=["launch.sh"], exclude=["extra.pt"])
    arrived = {name: snapshot(out)[name] for name in beyond_the_model(out)}
    assert arrived == {name: snapshot(source)[name] for name in {*further, "launch.sh"} - {"extra.pt"}}


def test_copies_training_state_and_data_stay(source, out):
    tensors = weights(source)
    packed = {name.replace("proj.weight", "proj.qweight"): torch.ones(2, dtype=torch.int32) for name in tensors}
    staying = {
        "best.pt": {"model": {f"module.{name}": t for name, t in tensors.items()}, "optimizer": {"m": HEAD}},
        "renamed.safetensors": {f"w{at}.weight": tensor for at, tensor in enumerate(tensors.values())},
        "norms.bin": {"base_model.model.model.norm.weight": tensors["model.norm.weight"]},
        "adam.pt": {"state": {0: {"m": torch.ones(3)}}, "param_groups": []},
        "training_args.bin": "x",
        "rng_state_0.pth": {"cpu": torch.ones(3)},
        "predictions.npy": np.ones(3),
        "batch.pt": {"input_ids": torch.ones(3)},
        "tf_model.h5": "x",
    }
    folders = {"gptq/model.safetensors": packed, "gptq/config.json": "{}", "onnx/head.onnx": "x", "data/a.npy": "x"}
    folders |= {"checkpoint-5/value_head.safetensors": HEAD, "checkpoint-5/adapter_config.json": "{}"}
    assert listed(run(write(source, staying | folders), out)) == {*staying, "gptq/", "onnx/", "data/", "checkpoint-5/"}
    assert not beyond_the_model(out)


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("value_head.safetensors", HEAD, {"fill": "constant"}, "--fill does not replace"),
        ("gates.safetensors", {"model.layers.1.gate.weight": torch.ones(2)}, {"layers": 1}, "cannot follow the cut"),
        ("value_head.bin", POINTER, {}, "Git LFS pointer"),
        ("things.pkl", "x", {}, "or a run's data"),
        ("other/model.safetensors", {"net.weight": torch.ones(500_000)}, {}, "or another model"),
    ],
    ids=["fill", "cut", "pointer", "opaque", "other model"],
)
def test_weights_that_cannot_just_be_carried_need_a_choice(source, tmp_path, out, name, content, options, cause):
    write(source, {name: content})
    refuses(f"{name} .*{cause}.*--include.*--exclude.*--allow lost-weights", source, out, **options)
    assert name in snapshot(made(source, out, include=[name], **options))
    for choice in ({"exclude": [name]}, {"allow": ["lost-weights"]}):
        result = run(source, tmp_path / "left", dry_run=True, **options | choice)
        assert name not in result.files
        assert re.sub("/.*", "/", name) in listed(result)


def test_a_head_that_only_an_unread_copy_holds(source, out):
    write(source, {"pytorch_model.bin": weights(source) | HEAD})
    refuses("pytorch_model.bin holds v_head.summary", source, out)


@pytest.mark.parametrize("kind", ["megatron", "bridge", "nemo2", "meta", "mindspore", "nemo"])
def test_what_lies_beside_a_checkpoint_of_another_format(tmp_path, out, kind):
    source = copy(kind, tmp_path / "source")
    write(source, {"value_head.pt": HEAD, "launch.sh": "x", "export/model.safetensors": weights(clean())})
    assert {name for name in listed(run(source, out, to="hf")) if "model." not in name} >= {"launch.sh", "export/"}
    assert beyond_the_model(out) == {"value_head.pt"}
    write(source, {"lora_adapter/adapter_config.json": "{}"})
    refuses("adapter in lora_adapter/", source, tmp_path / "other", to="hf")


@pytest.mark.parametrize(("within", "pattern"), [("", "adapter_*"), ("runs2/lora_adapter", "runs2/")])
def test_an_adapter_in_the_source_is_merged_carried_or_left_by_choice(source, tmp_path, out, within, pattern):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(load_strictly(source), config)).save_pretrained(source / within)
    refuses(f"adapter in {within}.*--lora.*--allow unmerged-adapter", source, out, to="megatron")
    other = shutil.copytree(source / within, tmp_path / "other")
    refuses("unmerged-adapter", source, out, lora=other)
    torch.testing.assert_close(logits(made(source, out, lora=source / within)), tuned(torch.tensor([IDS])).logits[0])
    assert not [name for name in snapshot(out) if "adapter" in name]
    assert snapshot(made(source, tmp_path / "carried", include=[pattern])) == snapshot(source)
    assert beyond_the_model(made(source, tmp_path / "left", exclude=[pattern])) <= {"README.md"}
    assert run(source, tmp_path / "allowed", allow=["unmerged-adapter"]).report.allowed == ["unmerged-adapter"]


def test_a_link_is_followed_only_within_the_source(source, tmp_path, out):
    write(tmp_path, {"outside/id": "secret", "source/texts/mit": "MIT", "source/.git/config": "secret"})
    links = {"LICENSE": "../outside/id", "README.md": ".git/config", "more": "../outside", "NOTICE": "texts/mit"}
    for name, target in links.items():
        (source / name).unlink(missing_ok=True)
        (source / name).symlink_to(target)
    assert listed(run(source, out, include=["*"])) == {"LICENSE", "README.md", "more/"}
    assert beyond_the_model(out) == {"texts/mit"}
    assert (out / "NOTICE").read_text() == "MIT"
    assert b"secret" not in snapshot(out).values()


@pytest.mark.parametrize("name", ["tokenizer.model", "generation_config.json", "config.json", "value_head.bin"])
def test_a_file_that_matters_is_not_lost_behind_a_link(source, tmp_path, out, name):
    write(source, {"value_head.bin": HEAD})
    (source / name).symlink_to((source / name).rename(tmp_path / name))
    refuses(f"{name} in .* leads out of it", source, out, include=["*"], exclude=["config.*"])
    remedies = {"tokenizer.model": {"tokenizer": source / name}, "config.json": {"config": source / name}}
    run(source, out, dry_run=True, **remedies.get(name, {"exclude": [name]}))
    (tmp_path / name).unlink()
    refuses(f"{name}.* is a dangling link", source, out)


@pytest.mark.parametrize("option", ["tokenizer", "lora"])
def test_links_in_the_folder_of_an_option(source, tmp_path, out, option):
    write(tmp_path, {"id": "secret", "source/adapter_config.json": "{}"})
    (source / "chat_template.jinja").symlink_to("../id")
    refuses(f"--{option}: chat_template.jinja in .* leads out of it", clean(), out, **{option: source})


def test_a_snapshot_reaches_its_own_blobs_and_the_shared_ones(tmp_path, out):
    cache = write(tmp_path / "hub", {"models--a--other/blobs/1": "secret"})
    (source := cache / "models--a--b/snapshots/c").mkdir(parents=True)
    (blobs := cache / "models--a--b/blobs").mkdir()
    for number, (name, content) in enumerate(snapshot(clean()).items()):
        write(cache, {f"blobs/ab/{number}": content})
        (blobs / str(number)).symlink_to(f"../../blobs/ab/{number}")
        (source / name).symlink_to(f"../../blobs/{number}")
    (source / "COPYING").symlink_to("../../../models--a--other/blobs/1")
    assert snapshot(made(source, out)) == snapshot(clean())
    assert not any(path.is_symlink() for path in out.rglob("*"))


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_links_that_loop_or_multiply_end(source, tmp_path, out, is_unpacked):
    source = bombs.write(tmp_path / "unpacked", nemo.members(nemo.saved("gpt"))) if is_unpacked else source
    expected = snapshot(made(source, tmp_path / "plain"))
    for name in "abcd":
        (source / name).mkdir()
    for number in range(40):
        (source / f"loop{number}").symlink_to(".")
    (source / "a" / "there").symlink_to("../b")
    (source / "b" / "back").symlink_to("../a")
    assert snapshot(made(source, out)) == expected
    for number in range(40):
        for name, target in ("ab", "bc", "cd"):
            (source / name / str(number)).symlink_to(f"../{target}")
    refuses("in over 100 ways", source, tmp_path / "other")


def test_an_unpacked_archive_packs_its_members_only(tmp_path, out):
    members = nemo.members(nemo.saved("gpt"))
    source = write(bombs.write(tmp_path / "source", members), {"train.jsonl": "private"})
    assert "train.jsonl" in listed(run(source, out))
    assert nemo.members(out / "model.nemo").keys() == members.keys()
    refuses("NeMo's config refers to", source, tmp_path / "other", exclude=["*vocab*"])


def test_a_large_side_file_is_streamed_into_and_out_of_an_archive(source, tmp_path, out):
    size = 257_000_000
    with (source / "projector.h5").open("wb") as stream:
        stream.write(b"first")
        stream.seek(size - 4)
        stream.write(b"last")
    tracemalloc.start()
    try:
        run(source, archive := tmp_path / "a.nemo", validate="none", memory="32MB")
        run(archive, out, to="hf", validate="none", memory="32MB")
        assert tracemalloc.get_traced_memory()[1] < size // 3
    finally:
        tracemalloc.stop()
    with tarfile.open(archive) as packed:
        assert packed.getmember("./huggingface/projector.h5").size == size
    arrived = np.memmap(out / "projector.h5", mode="r")
    assert (len(arrived), bytes(arrived[:5]), bytes(arrived[-4:])) == (size, b"first", b"last")
    archive.unlink()
    shutil.rmtree(out)


def test_a_large_tokenizer_loses_its_byte_order_mark_and_pasted_settings_are_named(source, out):
    text = json.dumps({"note": "x" * 2_100_000})
    (source / "tokenizer.json").write_text(text, "utf-8-sig")
    assert (made(source, out) / "tokenizer.json").read_bytes() == text.encode()
    write(source, {"generation_config.json": '{\n\xa0"eos_token_id": 2}'})
    refuses("generation_config.json, line 2, has a no-break space", source, out.with_name("other"))
