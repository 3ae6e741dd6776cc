"""The manual's examples run, on tiny models under the names that it uses, and its links lead somewhere."""

import re
import shutil
import subprocess
from contextlib import nullcontext

import pytest
import torch
import transformers
from prefect.testing.utilities import prefect_test_harness

from ckptflow.cli.app import app, run
from support import demo, families, fp8, generated_tables, manual, nemo, trainers
from support.environment import ROOT
from support.llama_formats import unpack
from support.models import make_llama, save_random

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
SMOL = {"num_hidden_layers": 6, "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL |= {"intermediate_size": 48, "vocab_size": 102, "tie_word_embeddings": True}
FAMILIES = {
    "mistralai/Mistral-7B-v0.1": "mistral",
    "meta-llama/Llama-2-7b-hf": "llama",
    "meta-llama/Meta-Llama-3-8B": "llama-3.1",
    "google/gemma-2b": "gemma",
    "nvidia/Minitron-4B-Base": "nemotron",
    "mistralai/Mixtral-8x7B-v0.1": "mixtral",
    "THUDM/chatglm2-6b": "chatglm",
    "baichuan-inc/Baichuan2-7B-Base": "baichuan",
}


def model_of(model_type, **fields):
    return lambda path: save_random(transformers.AutoConfig.for_model(model_type, **fields), path, torch.bfloat16)


def copy_of(name, member):
    def make(path):
        source = nemo.fixture(member) if name == "nemo" else unpack(name, path.parent / ".unpacked") / member
        (shutil.copytree if source.is_dir() else shutil.copy)(source, path)

    return make


def training_run(path):
    copy_of("nemo", "lightning/gpt_tp2_pp1")(path)
    for file in list(path.rglob("*.ckpt")):
        file.rename(file.with_name("last.ckpt"))


def quantised_qwen(path):
    fp8.quantise(families.make("qwen3", path).folder)


def adapter_of_llama(path):
    from support.adapters import train  # peft is slow to import

    train(path.with_name("llama")).adapter.rename(path)


# What the examples take for granted. Each is made for a page whose examples name it.
ON_THE_HUB = {
    demo.MODEL: model_of("llama", **SMOL),
    "openai-community/gpt2": model_of("gpt2", **families.SIZES | {"num_hidden_layers": 12}),
    "Qwen/Qwen3-30B-A3B": model_of("qwen3_moe", **families.RMS | families.EXPERTS | {"num_experts": 16}),
    "Qwen/Qwen3-0.6B-FP8": quantised_qwen,
    "google/flan-t5-small": copy_of("nemo", "hf/t5_v11"),
    **{name: lambda path, family=family: families.make(family, path) for name, family in FAMILIES.items()},
}
ON_DISK = {
    "llama": make_llama,
    "adapter": adapter_of_llama,
    "run/checkpoints": training_run,
    "zero-run": lambda path: trainers.copy("zero3", path),
    "verl-run": lambda path: trainers.copy("verl-fsdp2", path),
    "started-from": lambda path: shutil.copytree(trainers.case("zero3") / "hf", path),
    "gpt.nemo": copy_of("nemo", "nemo/gpt_tp2_pp1.nemo"),
    "yi/": copy_of("mindspore", "fp16/hf"),
    "yi.ckpt": copy_of("mindspore", "fp16/checkpoint/model.ckpt"),
    "config.json": copy_of("mindspore", "fp16/hf/config.json"),
    "old.ckpt": copy_of("mindspore", "old-layout-gqa/checkpoint/model.ckpt"),
    "params.json": copy_of("mindspore", "old-layout-gqa/checkpoint/params.json"),
}


def provide(text, folder, hub):
    for name, make in (ON_THE_HUB | ON_DISK).items():
        if f" {name}" in text:
            path = folder / (".hub" if name in ON_THE_HUB else "") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            make(path)
            if name in ON_THE_HUB:
                hub.publish(name, path)


def run_shell(block, request):
    """ckptflow runs in this process, to save its start-up. So its lines must need nothing of a shell but quoting."""
    for line, words, status in block.commands():
        assert words[0] == "ckptflow", f"Mark the block that holds this: {line}"
        assert not re.search(r"[$|&;<>*`]", re.sub(r"'[^']*'| #.*", "", line)), line
        words = [re.sub("^s3://models/", lambda _: request.getfixturevalue("s3").url(""), word) for word in words]
        needs_prefect = words[1] in ("convert", "run") and not {"--direct", "--dry-run"} & set(words)
        with prefect_test_harness(server_startup_timeout=240) if needs_prefect else nullcontext():
            assert run(words[1:]) == status, line


def parse_shell(block):
    for line, words, _ in block.commands():
        if words[0] == "ckptflow":
            app.parse_args(words[1:], exit_on_error=False, print_error=False)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), line
        assert all((ROOT / word).exists() for word in words if word.startswith(("benchmarks/", "deployments/"))), line
    subprocess.run(["sh", "-n"], input=block.text, text=True, check=True)


@each_page
def test_the_examples(page, tmp_path, monkeypatch, capsys, hub, request):
    assert not re.search(r"```|~~~|\n\n {4}\S", manual.prose(page)), "an example that is no plain fenced block"
    blocks = manual.blocks(page)
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    provide("".join(block.text for block in blocks if block.mark != "needs" and block.language != "text"), folder, hub)
    for at, block in enumerate(blocks):
        match block.mark, block.language:
            case "", "sh":
                capsys.readouterr()
                run_shell(block, request)
            case "", "python":
                exec(block.text, {})
            case "needs", "sh" if block.value in ("service", "network"):
                parse_shell(block)
            case "file", _:
                assert any(block.value in later.text for later in blocks[at + 1 :] if not later.mark)
                (folder / block.value).write_text(block.text)
            case "printed", "text":
                assert block.text.strip() in "".join(capsys.readouterr())
            case "demo", "text":  # tests/slow/test_demo.py compares all of it
                labels = [re.findall(r"^ *\w+", text, re.MULTILINE) for text in (block.text, capsys.readouterr().out)]
                assert labels[0] == [label for label in labels[1] if label != "  Warning"]
            case "from", _:
                assert block.text in (ROOT / block.value).read_text()
            case "", "text" | "mermaid":
                assert not re.search(r"^\W*(ckptflow|make|python) ", block.text, re.MULTILINE), "a command as text"
            case _:
                pytest.fail(f"This example is neither run nor marked:\n{block.text}")


@each_page
def test_the_links(page):
    assert len(set(manual.anchors(page))) == len(manual.anchors(page))
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", manual.prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


@pytest.mark.parametrize("page", generated_tables.TABLES)
def test_the_generated_table_is_current(page):
    assert generated_tables.renewed(page) == (ROOT / page).read_text(), "run: make docs"


def test_the_readme_links_every_page():
    assert all(f"(docs/{page.name})" in manual.PAGES[0].read_text() for page in manual.PAGES[1:])


@each_page
def test_the_source_files_and_targets_that_a_page_names_exist(page):
    text = manual.prose(page)
    sources = [path.as_posix() for top in ROOT.glob("[!.]*") for path in (top, *top.rglob("*.py"))]
    for name in re.findall(r"`(?:python )?([\w/]+\.py)\b", text):
        assert any(source.endswith(f"/{name}") for source in sources), name
    for target in re.findall(r"`(?:\w+=\S+ )*make ([\w-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


def test_the_classes_and_constants_that_the_architecture_names_exist():
    tops = [top for top in ROOT.glob("[!.]*") if top.is_dir()]
    code = "".join(path.read_text() for top in tops for path in top.rglob("*.py"))
    names = re.findall(r"`([A-Z]\w+)`", manual.prose(ROOT / "docs" / "architecture.md"))
    assert "Recipe" in names
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []
