"""Lightning checkpoints to `.nemo`, judged by the archives that NeMo saved of the same models."""

import shutil
import zipfile
from functools import partial

import pytest
import torch
import yaml

from ckptflow import BadInputError
from ckptflow.containers.torch import torch_save
from ckptflow.formats.nemo1 import hyperparameters
from ckptflow.pipeline.plan.source import open_source
from ckptflow.storage import Storage
from ckptflow.storage.opening import open_location
from support import nemo
from support.jobs import made, refuses, run
from support.nemo import assert_same_weights, saved

opened = partial(nemo.opened, any_version=True)
NAME = "megatron_gpt--val_loss=4.20-step=1-consumed_samples=1.0-last"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out.nemo"


@pytest.fixture
def run_folder(tmp_path):
    return shutil.copytree(nemo.fixture("lightning/gpt_tp2_pp1"), tmp_path / "run")


def plain_run(folder, model, change=lambda _rank, _saved: None):
    """A run at TP 2 whose config is a plain dict, so that it can be edited without OmegaConf."""
    source = nemo.fixture(f"lightning/{model}_tp2_pp1")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.ckpt", "hparams.yaml"))
    for rank, state in enumerate(opened(saved(model, 2, 1)).ranks.values()):
        config = yaml.safe_load((source / "hparams.yaml").read_text())["cfg"]
        change(rank, content := {"state_dict": state, "global_step": 7, "hyper_parameters": config})
        torch.save(content, folder / f"mp_rank_0{rank}" / "last.ckpt")
    return folder


def test_each_checkpoint_gives_the_archive_that_nemo_saved(tmp_path):
    folders = [*nemo.lightning_folders()]
    assert len(folders) == 31
    for folder, model, tp, pp in folders:
        found = opened(made(folder, tmp_path / f"{folder.name}.nemo"))
        expected = opened(saved(model.removesuffix("_zarr"), tp, pp))
        assert_same_weights(found, expected, extra_state=model != "llama_zarr")
        assert found.config == expected.config


def test_a_new_layout_in_the_same_step(out):
    assert_same_weights(opened(made(nemo.fixture("lightning/t5_tp2_pp2"), out, tp=1, pp=4)), opened(saved("t5", 1, 4)))


@pytest.mark.parametrize(
    ("path", "model"),
    [
        (f"gpt_tp1_pp1/{NAME}.ckpt", "gpt"),
        (f"gpt_tp2_pp2/tp_rank_01_pp_rank_000/{NAME}.ckpt", "gpt"),
        (f"llama_zarr_tp2_pp2/{NAME}", "llama"),
    ],
)
def test_the_path_of_one_checkpoint(path, model, out):
    found = opened(made(nemo.fixture(f"lightning/{path}"), out, tp=4, pp=1))
    assert_same_weights(found, opened(saved(model, 4, 1)), extra_state=False)


def test_optimizer_state_is_left_unread(out, monkeypatch, tmp_path):
    (path,) = nemo.fixture("lightning/gpt_tp1_pp1").glob("*.ckpt")
    storage = Storage(tmp_path)
    moments = torch_save.read(storage, open_location(storage, str(path)).find(path.name))["optimizer_states"][0][
        "state"
    ]
    spans = [state[kind].span for state in moments.values() for kind in ("exp_avg", "exp_avg_sq")]
    reads, read_into = [], Storage.read_into

    def recording(self, file, offset, buffer):
        reads.extend([(offset, offset + len(buffer))] if file.location == str(path) else [])
        read_into(self, file, offset, buffer)

    monkeypatch.setattr(Storage, "read_into", recording)
    assert "optimizer" in str(run(path, out).report.warnings)
    assert reads
    assert not [span for span in spans for start, stop in reads if start < span.stop and span.start < stop]


def test_several_checkpoints_are_listed_and_one_is_chosen(run_folder, out):
    for rank in run_folder.glob("mp_rank_*"):
        (rank / "older.ckpt").write_bytes(b"never opened")
    shutil.copy(saved("bert"), run_folder / "final.nemo")
    refuses(f"2 checkpoints.*--checkpoint-name: {NAME}.ckpt, older.ckpt", run_folder, out)
    refuses("no checkpoint newer", run_folder, out, checkpoint_name="newer")
    for name in (NAME, f"{NAME}.ckpt"):
        assert_same_weights(opened(made(run_folder, out, checkpoint_name=name)), opened(saved("gpt", 2, 1)))
    (run_folder / f"{NAME}-unfinished").touch()
    refuses("not completely saved", run_folder, out.with_name("x.nemo"), checkpoint_name=NAME)


@pytest.mark.parametrize("rank", ["mp_rank_00", "mp_rank_01"])
def test_a_missing_rank_is_named(rank, run_folder, out):
    shutil.rmtree(run_folder / rank)
    refuses(f"lacks {rank}/{NAME}.ckpt", run_folder, out)


def test_ranks_of_different_steps_are_named(tmp_path, out):
    source = plain_run(tmp_path / "run", "gpt", lambda rank, content: content.update(global_step=7 + rank))
    refuses("mp_rank_00/last.ckpt is from step 7.*mp_rank_01/last.ckpt is from step 8", source, out)


def test_copies_that_disagree_are_named(tmp_path, out):
    name = "model.lm_head.dense.weight"
    source = plain_run(tmp_path / "run", "bert", lambda rank, content: content["state_dict"][name].add_(rank))
    with pytest.raises(BadInputError, match=f"{name}.*mp_rank_01/last.ckpt.*mp_rank_00/last.ckpt"):
        run(source, out)
    assert not out.exists()


def test_an_interleaved_pipeline_is_refused(tmp_path, out):
    source = plain_run(tmp_path / "run", "gpt", lambda _rank, content: content.update(state_dict={}, model0={}))
    refuses("interleaved pipeline", source, out)


def test_stale_tokenizer_paths(tmp_path, out):
    def move(_rank, content):
        content["hyper_parameters"]["tokenizer"]["model"] = "/training/machine/tokenizer.model"

    source, expected = plain_run(tmp_path / "run", "t5", move), opened(saved("t5"))
    assert opened(made(source, tmp_path / "beside.nemo", tp=1)).config == expected.config
    model = (source / "tokenizer.model").rename(tmp_path / "moved.model")
    refuses("tokenizer.model = /training/machine/tokenizer.model.*--tokenizer", source, out)
    found = opened(made(source, out, tp=1, tokenizer=model))
    assert found.config == expected.config
    assert_same_weights(found, expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hparams_replace_the_pickled_config(encoding, run_folder, tmp_path, out):
    content = yaml.safe_load((run_folder / "hparams.yaml").read_text())
    content["cfg"]["tokenizer"]["vocab_file"] = str((run_folder / "vocab.json").rename(tmp_path / "v.json"))
    del content["cfg"]["seed"]
    (tmp_path / "hparams.yaml").write_text(yaml.safe_dump(content), encoding, newline="\r\n")
    expected = opened(saved("gpt", 2, 1)).config
    del expected["seed"]
    assert opened(made(run_folder, out, config=tmp_path / "hparams.yaml")).config == expected


def test_a_few_fields_change_only_themselves(run_folder, tmp_path, out):
    (tmp_path / "few.yaml").write_text("optim:\n  lr: 1e-3\n")
    expected = opened(saved("gpt", 2, 1)).config
    expected["optim"]["lr"] = 0.001
    assert opened(made(run_folder, out, config=tmp_path / "few.yaml")).config == expected


@pytest.mark.parametrize("model", ["gpt", "llama", "bert", "retro", "t5", "bart", "nmt"])
def test_the_type_and_the_sizes_are_detected_without_their_fields(model, tmp_path, out):
    def forget(_rank, content):
        for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size"):
            del content["hyper_parameters"][name]

    assert opened(made(plain_run(tmp_path / "run", model, forget), out)).config == opened(saved(model, 2, 1)).config


def test_model_type_settles_what_cannot_be_detected(tmp_path, out):
    source = plain_run(tmp_path / "run", "bart", lambda _, content: content["hyper_parameters"].update(data={}))
    refuses("t5, bart or nmt.*--model-type", source, out)
    assert opened(made(source, out, model_type="bart")).config["target"].endswith("MegatronBARTModel")


def test_a_checkpoint_without_a_config_needs_hparams(tmp_path, out):
    source = plain_run(tmp_path / "run", "gpt", lambda _rank, content: content.pop("hyper_parameters"))
    refuses("hparams.yaml with --config", source, out)
    found = opened(made(source, out, config=nemo.fixture("lightning/gpt_tp2_pp1/hparams.yaml")))
    assert found.config == opened(saved("gpt", 2, 1)).config


def test_pickled_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    source = plain_run(tmp_path / "run", "gpt", lambda _rank, content: content.update(callbacks={"trap": Trap()}))
    assert b"shutil" in zipfile.ZipFile(source / "mp_rank_00/last.ckpt").read("last/data.pkl")
    assert open_source(Storage(tmp_path), str(source), None).format.name == "lightning"
    assert not (tmp_path / "ran").exists()


def test_interpolations():
    model = {"hidden_size": 8, "a": "${.hidden_size}", "b": {"c": "${..a}", "d": "x/${model.b.c}"}}
    model |= {"e": "${trainer.precision}", "ffn": "${multiply:4, ${.hidden_size}}", "data": {"dir": "${data_dir}/x"}}
    fields, lost = hyperparameters.without_unresolved(
        hyperparameters.from_yaml({"model": model, "trainer": {"precision": 16}})
    )
    assert fields == {"hidden_size": 8, "a": 8, "b": {"c": 8, "d": "x/8"}, "e": 16, "ffn": 32, "data": {"dir": None}}
    assert lost == ["data.dir = ${data_dir}/x"]
    with pytest.raises(BadInputError, match="megatron_legacy"):
        hyperparameters.without_unresolved({"megatron_legacy": "${old}"})
    with pytest.raises(BadInputError, match="refers to itself"):
        hyperparameters.from_yaml({"hidden_size": "${.hidden_size}"})
