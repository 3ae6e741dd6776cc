"""However a place is spelled, the result is the same, and no spelling lets a job write over what it reads."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from ckptflow.formats import open_checkpoint
from ckptflow.storage import Storage
from support import nemo
from support.jobs import made, refuses, snapshot
from support.llama_formats import plain_llama
from support.models import assert_same_weights, weights
from support.untidy import FORMATS, Cli, clean, copy, weight_file

COMMIT = "c" * 40
PAGE = "https://huggingface.co/acme/tiny"


@pytest.fixture
def cli(capsys, tmp_path):
    return Cli(capsys, tmp_path)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_weight_file_stands_for_its_checkpoint(cli, kind):
    file = weight_file(kind, clean(kind))
    assert cli.convert(file, "--to", "hf") == cli.convert(clean(kind), "--to", "hf")
    assert_same_weights(cli.last, clean())
    assert cli("diff", file, clean())["equal"]
    found = cli("inspect", file, *(["--verify"] if kind.startswith(("hf-", "megatron", "meta")) else []))
    assert found["files"] == cli("inspect", clean(kind))["files"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_so_does_its_config_or_index(cli, name):
    assert cli.convert(clean("hf-shards") / name, "--layers", 1) == cli.convert(clean(), "--layers", 1)


def test_an_unpacked_archive_is_found_from_its_folder_or_a_ranks_file(cli, tmp_path):
    archive, folder = nemo.saved("llama", tp=2), tmp_path / "unpacked"
    shutil.unpack_archive(archive, folder, "tar")
    expected = cli.convert(archive, "--to", "hf")
    assert cli.convert(folder, "--to", "hf") == expected
    assert cli.convert(folder / "mp_rank_01" / "model_weights.ckpt", "--to", "hf") == expected


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("hf", "model.fp16.safetensors"),
        ("hf", "best.safetensors"),
        ("hf-bin", None),
        ("hf-shards", None),
        ("meta", None),
    ],
)
def test_of_several_weights_the_named_ones_are_read(cli, tmp_path, kind, name):
    folder = plain_llama(tmp_path / "several", num_hidden_layers=2, vocab_size=1000, seed=1)
    if name:
        shutil.copy(clean() / "model.safetensors", folder / name)
    else:
        shutil.copytree(clean(kind), folder, dirs_exist_ok=True)
    cli.convert(file := folder / name if name else weight_file(kind, folder), "--to", "hf")
    assert_same_weights(cli.last, clean())
    assert cli("diff", folder / "model.safetensors", file, status=1)["tensors"]
    pinned = open_checkpoint(Storage(tmp_path), str(file)).location  # what a retry or a helper opens
    assert cli("diff", pinned, clean())["equal"]


def test_a_file_of_an_earlier_iteration_does_not_mean_the_latest(cli, tmp_path):
    run = copy("megatron", tmp_path / "run")
    (run / "release").rename(run / "iter_0000010")
    other = plain_llama(tmp_path / "other", num_hidden_layers=2, vocab_size=1000, seed=1)
    (made(other, tmp_path / "later", to="megatron") / "release").rename(run / "iter_0000020")
    (run / "latest_checkpointed_iteration.txt").write_text("20")
    cli.convert(run / "iter_0000010" / "__0_0.distcp", "--to", "hf", "--config", clean())
    assert_same_weights(cli.last, clean())


def test_another_file_does_not_stand_for_the_checkpoint_beside_it(cli):
    assert all("no checkpoint format" in message for message in cli.objections(clean() / "LICENSE"))


def test_spaces_accents_home_and_trailing_slashes(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copy("hf", tmp_path / "mes modèles" / "v 1")
    source, expected = "~/mes modèles/v 1/", cli.convert(clean(), "--to", "megatron", "--dtype", "bf16")
    options = ["--config", f"{source}config.json", "--tokenizer", source, "--staging", "~/en cours/"]
    cli("convert", source, "~/ré sultat/", "--direct", "--to", "Megatron", "--dtype", "BFloat16", *options)
    assert snapshot(tmp_path / "ré sultat") == expected
    assert cli("inspect", "~/ré sultat/", "--verify")["verification"]["intact"]
    assert cli("diff", source, "~/ré sultat/", "--atol", 0.01)["equal"]
    recipe = ckptflow.Recipe(source=source, destination="~/a b.nemo/", dtype=torch.bfloat16, memory="64 MiB")
    ckptflow.convert(recipe, direct=True)
    assert (tmp_path / "a b.nemo").is_file()
    assert "Cannot read the config" in cli.refusal(source, "--config", "~no-such-user/config.json")


def cached(source, cache):
    """As huggingface_hub lays it out."""
    folder = cache / "models--acme--tiny"
    for name in ("blobs", "refs", f"snapshots/{COMMIT}", f"snapshots/{'d' * 40}"):
        (folder / name).mkdir(parents=True)
    (folder / "refs" / "main").write_text(COMMIT)
    for number, (name, content) in enumerate(snapshot(source).items()):
        (folder / "blobs" / f"{number:064x}").write_bytes(content)
        (link := folder / "snapshots" / COMMIT / name).parent.mkdir(exist_ok=True)
        link.symlink_to("../" * (2 + name.count("/")) + f"blobs/{number:064x}")
    return folder


def test_a_folder_of_huggingface_hubs_cache(cli, tmp_path):
    folder = cached(clean("hf-shards"), tmp_path / "hub")
    shard, expected = weight_file("hf-shards", folder / "snapshots" / COMMIT), cli.convert(clean())
    for source in (folder, folder / "snapshots", shard.parent, shard):
        assert cli.convert(source, "--tokenizer", folder, "--config", folder).items() >= expected.items()
    assert cli("diff", folder, clean())["equal"]
    for inside in ("blobs", "refs", "out"):
        refuses("overlaps the source", folder, folder / inside, overwrite=True)

    shard.resolve().unlink()
    assert all(f"{shard.name} is a dangling link" in message for message in cli.objections(folder))
    (folder / "refs" / "main").write_text("e" * 40)
    assert "has no snapshot of main" in cli.refusal(folder)
    (folder / "refs" / "main").unlink()
    assert "has 2 snapshots" in cli.refusal(folder)


def test_addresses_and_subfolders_on_the_hub(cli, hub, tmp_path):
    files = {f"step 10/hf/{name}": content for name, content in snapshot(clean()).items()}
    hub.commit("acme/tiny", files)
    hub.commit("acme/tiny", files, "exp/new")
    hub.publish("acme/tiny", clean(), "v2")
    expected = cli.convert(clean())
    for source in (
        f"{PAGE}/tree/v2",
        f"{PAGE}/tree/exp/new/step%2010/hf/",
        f"{PAGE}/blob/main/step%2010/hf/model.safetensors?download=true",
        f"{hub.endpoint}/acme/tiny/tree/v2",
        "huggingface.co/acme/tiny/tree/v2",
        "hf://acme/tiny@exp/new/step 10/hf",
        "acme/tiny/step 10/hf/",
    ):
        assert cli.convert(source) == expected
    given = ["--config", f"{PAGE}/blob/v2/config.json", "--tokenizer", f"{PAGE}/blob/v2/tokenizer.model"]
    assert cli.convert(clean(), *given).items() >= expected.items()
    assert cli("diff", f"{PAGE}/tree/v2", f"{PAGE}/tree/main/step%2010/hf")["equal"]
    assert cli("inspect", f"{PAGE}/resolve/v2/model.safetensors")["layers"] == 2
    assert "Its folders: step 10." in cli.refusal(f"{PAGE}/tree/main/step10")
    assert "Give one of the subfolders that do: hf/" in cli.refusal(f"{PAGE}/tree/main/step%2010")
    assert "no such revision: acme/tiny@v3" in cli.refusal(f"{PAGE}/tree/v3/hf")
    assert "hf_secret" not in cli.refusal("https://me:hf_secret@huggingface.co/acme/tiny")

    cli("convert", clean(), "https://huggingface.co/acme/made", "--direct")
    assert hub.files("acme/made")["model.safetensors"] == expected["model.safetensors"]
    assert "not of the form" in cli.error("convert", clean(), f"{PAGE}/tree/main/sub", "--direct")
    for source in (f"{PAGE}/tree/main/step%2010/hf", "hf://acme/tiny@main/step 10/hf", "acme/tiny/step 10/hf"):
        assert "is the source" in cli.error("convert", source, PAGE, "--direct", "--overwrite")


def test_files_and_slashes_on_s3(cli, s3):
    source, expected = s3.publish("my models/v 1", clean()), cli.convert(clean())
    given = ["--config", f"{source}/config.json", "--tokenizer", f"{source}/tokenizer.model"]
    assert cli.convert(f"{source}/model.safetensors", *given).items() >= expected.items()
    assert cli("diff", f"{source}/", clean())["equal"]
    for destination in (f"{source}/", f"{source}/cut", s3.url("my models/")):
        assert "overlaps" in cli.error("convert", f"{source}/model.safetensors", destination, "--direct", "--overwrite")


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ("work/model", "work/model/"),
        ("work/model", "./work/../work/model/sub/out"),
        ("work/model", "alias"),
        ("alias", "work/model/out"),
        ("work/model", "alias/out"),
        ("work/model", "work/model/scratch/out"),
        ("work/model/model.safetensors", "work/model/out"),
        ("work/model/model.safetensors", "work/model/model.safetensors"),
        ("work/model/config.json", "work/model"),
        ("alias", "work"),
        ("links/model", "links"),
        ("~/work/model", "~/work/"),
    ],
)
def test_no_spelling_lets_source_and_destination_overlap(cli, tmp_path, monkeypatch, source, destination):
    model = copy("hf", tmp_path / "work" / "model")
    for name in ("links", "elsewhere"):
        (tmp_path / name).mkdir()
    for link, target in {"alias": model, "links/model": model, "work/model/scratch": tmp_path / "elsewhere"}.items():
        (tmp_path / link).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    assert "overlaps the source" in cli.error("convert", source, destination, "--direct", "--overwrite", "--layers", 1)
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_sibling_is_no_overlap_but_a_given_tokenizer_is(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(copy("hf", tmp_path / "model"))
    cli("convert", ".", "../model-v2", "--direct")
    assert weights(tmp_path / "model-v2").keys() == weights(clean()).keys()
    options = ["--direct", "--overwrite", "--tokenizer", "../model-v2"]
    assert "overlaps the" in cli.error("convert", clean("nemo"), "../model-v2", *options)


def test_a_given_tokenizer_brings_its_chat_templates(cli, llama):
    assert cli.convert(clean(), "--tokenizer", llama / "tokenizer_config.json")["additional_chat_templates/tools.jinja"]


def test_an_adapter_is_found_from_its_file_and_never_replaced(cli, hub, tmp_path):
    (adapter := tmp_path / "adapters" / "one").mkdir(parents=True)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    pair = {name.format("A"): torch.ones(2, 48), name.format("B"): torch.ones(48, 2)}
    save_file(pair, file := adapter / "adapter_model.safetensors")
    hub.publish("acme/tiny", adapter)
    merged = cli.convert(clean(), "--lora", file)
    assert merged == cli.convert(clean(), "--lora", f"{PAGE}/tree/main") != cli.convert(clean())
    options = ["--direct", "--overwrite", "--lora"]
    assert "is the adapter" in cli.error("convert", clean(), PAGE, *options, "acme/tiny")
    assert "overlaps the" in cli.error("convert", clean(), adapter.parent, *options, file)
