"""Watches and job files that take each step of a training run."""

import shutil

import pytest

from ckptflow import BadInputError
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.recipe.job_files import read_recipes
from ckptflow.pipeline.run import direct
from ckptflow.storage import Storage
from support import adapters
from support.models import assert_same_weights, weights
from support.trainers import case
from support.watching import Watcher

# For each trainer: a step's folder in its fixture, its name in a run, a file that comes late, and the tracker.
RUNS = {
    "accelerate-sharded": ("", "checkpoint-{}", "trainer_state.json", None),
    "dcp-fsdp2": ("", "step_{}", ".metadata", None),
    "torchtitan": ("step-2", "step-{}", "__1_0.distcp", None),
    "verl-fsdp2": ("global_step_2", "global_step_{}", "*_rank_1.pt", ("latest_checkpointed_iteration.txt", "{}")),
    "zero1": ("global_step2", "global_step{}", "mp_rank*", ("latest", "global_step{}")),
    "zero3": ("", "checkpoint-{}", "bf16_zero_pp_rank_1*", None),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_step_is_found_once_it_is_whole(tmp_path, name):
    (run := tmp_path / "run").mkdir()
    part, step, late, tracker = RUNS[name]
    watcher = Watcher(
        run, destination=f"{tmp_path}/out/{{name}}/{{revision}}", recipe={"config": str(case(name) / "hf")}
    )
    for number in (2, 10):
        source, folder = case(name) / "checkpoint" / part, run / step.format(number)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(late))
        assert (watcher.tick(), folder.name in watcher.said("waiting")) == ([], True)
        shutil.copytree(source, folder, dirs_exist_ok=True)
        if tracker:
            assert number == 2 or watcher.tick() == []
            (run / tracker[0]).write_text(tracker[1].format(number))
        assert watcher.tick() == [f"{tmp_path}/out/run/{folder.name}"]
    assert watcher.names == [f"run {folder.name} to out/run/{folder.name}, by watch test"]
    direct.run(Job(watcher.jobs[0], find_cache_dir()))
    assert_same_weights(tmp_path / "out/run" / folder.name, case(name) / "hf")
    assert watcher.tick() == watcher.findings == []


@pytest.mark.s3
def test_each_step_of_a_lora_run_on_s3_reaches_the_hub(s3, hub, llama):
    trained = adapters.train(llama)
    watcher = Watcher(s3.url("run"), destination="hf://org/{name}@{revision}")
    s3.put("run/checkpoint-5/rng_state.pth", b"")
    s3.publish("run/checkpoint-5", trained.adapter)
    assert (watcher.tick(), "trainer_state.json" in watcher.said("waiting")) == ([], True)
    s3.put("run/checkpoint-5/trainer_state.json", b"{}")
    assert watcher.tick() == ["hf://org/run@checkpoint-5"]
    direct.run(Job(watcher.jobs[0], find_cache_dir()))
    (llama.parent / "got.safetensors").write_bytes(hub.files("org/run", "checkpoint-5")["model.safetensors"])
    adapters.assert_same_merge(weights(llama.parent), weights(trained.merged))
    assert str(llama).encode() not in b"".join(hub.files("org/run", "checkpoint-5").values())


def jobs(tmp_path, text):
    (tmp_path / "jobs.yaml").write_text(text)
    recipes = read_recipes(tmp_path / "jobs.yaml", Storage(find_cache_dir()))
    return [(recipe.lora or recipe.source, recipe.destination) for recipe in recipes]


@pytest.mark.s3
def test_a_pattern_in_a_job_file_stands_for_its_matches(tmp_path, monkeypatch, s3, hub):
    monkeypatch.chdir(tmp_path)
    for name in ("checkpoint-10", "checkpoint-9", "logs", "odd[1]"):
        (tmp_path / "run" / name).mkdir(parents=True)
        (tmp_path / "run" / name / "file").touch()
    hub.publish("org/run", tmp_path / "run", "dev")
    for root, end in [
        ("run", ""),
        (f"{tmp_path}/run", ""),
        (s3.publish("run", tmp_path / "run"), ""),
        ("hf://org/run", "@dev"),
    ]:
        found = jobs(tmp_path, f"- {{source: '{root}/checkpoint-*{end}', destination: 'out/{{name}}'}}")
        assert found == [(f"{root}/checkpoint-{step}{end}", f"out/checkpoint-{step}") for step in (9, 10)]
    text = "defaults: {source: org/base, lora: '*/checkpoint-*', destination: 'out/{name}-{lora}'}\n"
    assert jobs(tmp_path, text + "exclude: [{lora: run/checkpoint-9}]") == [
        ("run/checkpoint-10", "out/base-checkpoint-10")
    ]
    assert jobs(tmp_path, "- {source: 'run/odd[1]', destination: out}") == [("run/odd[1]", "out")]
    for source, message in {
        "run/step-*": "matches nothing",
        "run/check*": "two different jobs",
        "hf://org/*": "within one",
    }.items():
        with pytest.raises(BadInputError, match=message):
            jobs(tmp_path, f"- {{source: '{source}', destination: out}}")
