"""Finding the step that is meant and its side files, and adapters as sources."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from ckptflow import Recipe
from ckptflow.cli.app import run as cli
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.plan.planning import plan_job
from support import adapters
from support.jobs import made, refuses, run, snapshot
from support.models import assert_same_weights, edit_json, load_strictly, make_llama, read_json, weights
from support.trainers import case, copy, save_dcp, with_config
from support.training_runs import word_tokenizer


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("verl-fsdp2", ["global_step_2", "global_step_2/actor", "global_step_2/actor/model_world_size_2_rank_1.pt"]),
        ("zero3", ["latest", "global_step2", "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"]),
        ("accelerate-sharded", ["trainer_state.json", "pytorch_model_fsdp_0", "pytorch_model_fsdp_0/.metadata"]),
        ("torchtitan", ["..", "step-2", "step-2/__0_0.distcp"]),
    ],
)
def test_any_folder_or_file_of_a_run_gives_the_same_model(tmp_path, name, places):
    source = with_config(name, copy(name, tmp_path / "run/checkpoint"))
    for at, place in enumerate(places):
        assert_same_weights(made(source / place, tmp_path / str(at)), case(name) / "hf")


def test_a_trainers_output_dir_gives_its_latest_finished_step(tmp_path, out):
    steps = {step: make_llama(tmp_path / f"run/checkpoint-{step}", seed=step) for step in (9, 10, 11)}
    for step in (9, 10):
        (steps[step] / "trainer_state.json").write_text("{}")
    result = run(tmp_path / "run", out)
    assert (result.source, "checkpoint-11, whose saving" in result.report.warnings[0]) == (str(steps[10]), True)
    assert_same_weights(out, steps[10])
    for name in ("checkpoint-9", "9"):
        assert run(tmp_path / "run", tmp_path / "named", checkpoint_name=name).source == str(steps[9])
    refuses("is 12, but the steps in .* are checkpoint-11, checkpoint-10", tmp_path / "run", out, checkpoint_name="12")
    refuses("--checkpoint-name does not apply", steps[9], out, checkpoint_name="checkpoint-10")

    final = make_llama(tmp_path / "run", seed=1)
    assert run(final, tmp_path / "final").source == str(final)
    assert run(final, tmp_path / "named", checkpoint_name="9").source == str(steps[9])


@pytest.mark.parametrize(("above", "name"), [("1", "1"), ("epoch_1", "1"), ("checkpoint-1", "checkpoint-1")])
def test_a_step_is_chosen_although_a_folder_above_the_run_has_its_name(tmp_path, out, above, name):
    first, _ = (make_llama(tmp_path / above / f"run/checkpoint-{step}", seed=step) for step in (1, 2))
    assert run(first.parent, out, checkpoint_name=name).source == str(first)
    shutil.rmtree(first)
    refuses("but the steps in .* are checkpoint-2", first.parent, tmp_path / "other/out", checkpoint_name=name)


@pytest.mark.parametrize(
    ("name", "step", "later"),
    [
        ("verl-fsdp2", "global_step_2", "global_step_10"),
        ("zero3", "global_step2", "global_step10"),
        ("torchtitan", "step-2", "step-10"),
    ],
)
def test_a_step_that_is_being_saved_is_passed_over(tmp_path, out, name, step, later):
    source = with_config(name, copy(name, tmp_path / "run"))
    shutil.copytree(source / step, source / later, ignore=shutil.ignore_patterns(".metadata", "*rank_1*"))
    result = run(source, out)
    assert (f"/{step}" in result.source, later in result.report.warnings[0]) == (True, True)
    refuses("is missing", source, tmp_path / "other" / "out", checkpoint_name=later)


def test_side_files_come_from_the_step_then_the_run_then_the_base(llama, tmp_path):
    step = copy("accelerate-sharded", tmp_path / "run/checkpoint-2")
    with_config("accelerate-sharded", llama)
    assert snapshot(made(step, tmp_path / "based", base=llama)).keys() == snapshot(llama).keys()

    word_tokenizer(67).save_pretrained(with_config("accelerate-sharded", tmp_path / "run"))
    (tmp_path / "run/notes.txt").write_text("private")
    (tmp_path / "run/generation_config.json").write_text('{"top_k": 1}')
    (step / "generation_config.json").write_text('{"top_k": 2}')
    files = snapshot(made(step, tmp_path / "own", base=llama))
    assert files["tokenizer.json"] == (tmp_path / "run/tokenizer.json").read_bytes()
    assert json.loads(files["generation_config.json"])["top_k"] == 2
    assert not files.keys() & {"notes.txt", "chat_template.jinja"}


def test_the_trainers_own_copy_beside_deepspeeds_files_is_read_unless_it_falls_short(tmp_path):
    step, twin = with_config("zero3", copy("zero3", tmp_path / "run/checkpoint-2")), case("zero3") / "hf"
    shutil.copy(twin / "model.safetensors", step)
    assert run(tmp_path / "run", tmp_path / "whole").source == str(step)
    assert run(tmp_path / "run", tmp_path / "masters", dtype="fp32").source == str(step / "global_step2")
    save_file({name: torch.empty(0) for name in weights(twin)}, step / "model.safetensors")
    assert_same_weights(made(tmp_path / "run", tmp_path / "hollow"), twin)


@pytest.fixture
def trained(llama):
    return adapters.train(llama)


def test_an_adapter_is_merged_into_the_base_that_it_names(llama, trained, tmp_path, out, capsys):
    result = run(trained.adapter, out)
    assert (result.source, result.report.warnings) == (str(llama), [])
    assert read_json(out / "ckptflow.json")["adapter"]["location"] == str(trained.adapter)
    assert snapshot(out) == snapshot(made(llama, tmp_path / "by-option", lora=trained.adapter))
    adapters.assert_same_merge(weights(out), weights(trained.merged))
    assert (cli(["diff", str(trained.adapter), str(out)]), cli(["diff", str(trained.adapter), str(llama)])) == (0, 1)
    capsys.readouterr()
    cli(["inspect", str(trained.adapter), "--json"])
    assert json.loads(capsys.readouterr().out)["adapter"] == str(trained.adapter)
    refuses("adapter of its own", trained.adapter, tmp_path / "more/out", lora=trained.adapter)
    refuses("overlaps", trained.adapter, llama, overwrite=True)


def test_another_base_is_pointed_out(llama, trained, tmp_path, out):
    other = made(llama, tmp_path / "other", to="hf-bin")
    for result in (run(trained.adapter, out, base=other), run(other, tmp_path / "by-option", lora=trained.adapter)):
        assert result.report.warnings == [
            f"The adapter was trained on {llama}, by its config, and is merged into {other}."
        ]
    adapters.assert_same_merge(weights(out), weights(trained.merged))
    shutil.rmtree(llama)
    refuses(f"base that it names, {llama}, cannot be read.*--base", trained.adapter, tmp_path / "more/out")


def test_an_adapter_on_the_hub_names_only_a_model_there(hub, llama, trained, tmp_path, out):
    hub.publish("org/adapter", trained.adapter)
    refuses("names no base to be had here", "org/adapter", out)
    commit = hub.publish("org/base", llama)
    for at, name in enumerate(["org/base", f"/elsewhere/hub/models--org--base/snapshots/{commit}"]):
        edit_json(trained.adapter / "adapter_config.json", base_model_name_or_path=name)
        hub.publish("org/adapter", trained.adapter)
        assert run("org/adapter", tmp_path / str(at)).source == f"hf://org/base@{commit}"
        adapters.assert_same_merge(weights(tmp_path / str(at)), weights(trained.merged))


def test_adapters_that_name_each_other_are_refused(trained, out):
    edit_json(trained.adapter / "adapter_config.json", base_model_name_or_path=str(trained.adapter))
    refuses("That is an adapter too", trained.adapter, out)


def test_a_retry_keeps_the_step_and_the_base_that_were_pinned(hub, llama, trained, tmp_path, out):
    hub.publish("org/base", llama)
    shutil.copytree(trained.adapter, tmp_path / "run/checkpoint-1")
    recipe = Recipe(source=tmp_path / "run", destination=out, base="org/base", checkpoint_name="1")
    first = plan_job(Job(recipe, find_cache_dir()))
    hub.publish("org/base", make_llama(tmp_path / "moved", seed=5))
    job = Job(recipe, find_cache_dir())
    job.source, job.lora = first.draft.source.folder.location, first.draft.adapter.location
    assert (
        plan_job(job).plan.fingerprint
        == first.plan.fingerprint
        != plan_job(Job(recipe, find_cache_dir())).plan.fingerprint
    )


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_sharded_lora_run_is_merged(llama, tmp_path, out, is_whole):
    trained = adapters.train(llama, modules_to_save=["lm_head"])
    model = peft.PeftModel.from_pretrained(load_strictly(llama), trained.adapter)
    state = model.state_dict() if is_whole else peft.get_peft_model_state_dict(model)
    source = save_dcp({"model": state}, tmp_path / "run/checkpoint-1/pytorch_model_fsdp_0").parent
    word_tokenizer().save_pretrained(source)
    refuses("lora_alpha.*--config", source, out)
    shutil.copy(trained.adapter / "adapter_config.json", source)
    made(tmp_path / "run", out, validate="logits" if is_whole else "bytes")
    adapters.assert_same_merge(weights(out), weights(trained.merged))
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


def test_the_trainers_copy_of_an_adapter_under_fsdp_is_neither_read_nor_carried(llama, trained, tmp_path, out):
    expected = snapshot(made(trained.adapter, out))
    model = peft.PeftModel.from_pretrained(load_strictly(llama), trained.adapter)
    torch.save(peft.get_peft_model_state_dict(model), trained.adapter / "pytorch_model_fsdp.bin")
    assert snapshot(made(trained.adapter, tmp_path / "as-source")) == expected
    assert snapshot(made(llama, tmp_path / "by-option", lora=trained.adapter)) == expected
