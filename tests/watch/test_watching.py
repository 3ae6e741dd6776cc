"""What a watch takes for a new release. Schedules and stored marks are tested in tests/service."""

import re
import shutil
from pathlib import Path

import pytest

from ckptflow import BadInputError
from ckptflow.cli.app import run
from ckptflow.pipeline.job import find_cache_dir
from ckptflow.watch import tick
from ckptflow.watch.definition import Watch, make_watch
from ckptflow.watch.tick import Finding, outcome
from support.environment import STORED
from support.jobs import made, snapshot
from support.llama_formats import plain_llama
from support.models import edit_json, make_llama, read_json
from support.watching import Watcher


def test_only_a_change_of_the_model_is_a_new_revision(hub, llama):
    hub.publish("org/model", llama)
    watcher = Watcher("org/model")
    assert watcher.tick() == []
    for card in ("One.", "Two."):
        (llama / "README.md").write_text(card)
        (llama / f"{card}png").write_text(card)
        hub.publish("org/model", llama)
        assert (watcher.tick(), "as before" in watcher.said("skipped")) == ([], True)

    edit_json(llama / "config.json", rms_norm_eps=0.01)
    commit = hub.publish("org/model", llama)
    assert watcher.tick() == [f"/out/model/{commit}"]
    assert watcher.jobs[0].source == f"hf://org/model@{commit}"
    (llama / "README.md").write_text("Three.")
    hub.publish("org/model", llama)
    assert watcher.tick() == watcher.tick() == watcher.findings == []


def test_a_pasted_address_is_watched_as_its_repository():
    pasted = ["https://huggingface.co/org/model/tree/dev", "hf://org/"]
    assert make_watch("w", pasted, [{"destination": "/o/{name}/{revision}"}]).sources == [
        "hf://org/model@dev",
        "hf://org/*",
    ]


def test_the_back_catalogue_is_converted_only_when_asked(hub, llama):
    commit = hub.publish("org/Model-7B", llama)
    hub.publish("org/other", llama)
    assert Watcher("hf://org").tick() == []
    assert hub.reads == []
    assert Watcher("hf://org/model-*", backfill=True).tick() == [f"/out/Model-7B/{commit}"]


def test_an_unfinished_a_gated_and_a_large_release_stop_no_other(hub, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _seconds: None)  # the Hub's client backs off by itself
    watcher = Watcher("hf://org", "later/model", max_size="300KB")
    sharded = make_llama(tmp_path / "sharded", max_shard_size="80KB")
    shard = max(sharded.glob("*.safetensors")).rename(tmp_path / max(sharded.glob("*.safetensors")).name)
    hub.publish("org/a-unfinished", sharded)
    hub.publish("org/b-gated", make_llama(tmp_path / "gated", seed=1, rms_norm_eps=0.5))
    hub.gated.add("org/b-gated")
    hub.publish("org/c-large", make_llama(tmp_path / "large", vocab_size=1000))
    hub.publish("org/d-down", llama)
    hub.refuse = lambda _, path: 500 if "d-down" in path else None
    commit = hub.publish("later/model", llama)
    assert watcher.tick() == [f"/out/model/{commit}"]
    assert shard.name in watcher.said("waiting")
    assert ("gated" in watcher.said("waiting"), "exceed" in watcher.said("skipped")) == (True, True)
    assert "d-down" in watcher.said("error")

    shard.rename(sharded / shard.name)
    hub.publish("org/a-unfinished", sharded)
    hub.gated.clear()
    hub.refuse = lambda *_: None
    assert [destination.split("/")[2] for destination in watcher.tick()] == ["a-unfinished", "b-gated", "d-down"]


def test_a_training_run_gives_each_whole_checkpoint_once(llama, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    shutil.copytree(llama, folder / "checkpoint-5")
    watcher = Watcher(folder, settle=1)
    monkeypatch.setattr(tick, "_pause", lambda _seconds: None)
    for name in ("checkpoint-10", "checkpoint-100", "tmp-checkpoint-200"):
        shutil.copytree(llama, folder / name)
    weights = folder / "checkpoint-100" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert watcher.tick() == ["/out/run/checkpoint-10"]
    assert "checkpoint-100" in watcher.said("waiting")

    for name in ("checkpoint-5", "checkpoint-10"):
        (folder / name / "optimizer.pt").write_text("saved after the model")
    shutil.copy(llama / "model.safetensors", weights)
    monkeypatch.setattr(tick, "_pause", lambda _seconds: (weights.parent / "merges.txt").write_text("late"))
    assert (watcher.tick(), "still changing" in watcher.said("waiting")) == ([], True)
    monkeypatch.setattr(tick, "_pause", lambda _seconds: None)
    assert (watcher.tick(), watcher.tick()) == (["/out/run/checkpoint-100"], [])


def test_a_checkpoint_that_is_written_again_gets_a_destination_of_its_own(llama, tmp_path):
    folder = tmp_path / "run" / "checkpoint-10"
    watcher = Watcher(folder.parent, destination=f"{tmp_path}/out/{{revision}}")
    destinations = []
    for seed in range(3):
        make_llama(folder, seed=seed)
        (destination,) = watcher.tick()
        assert (snapshot(made(folder, Path(destination))), watcher.tick()) == (snapshot(folder), [])
        destinations.append(Path(destination).name)
    assert re.fullmatch(r"checkpoint-10( checkpoint-10-[0-9a-f]{8}){2}", " ".join(destinations))


def test_a_job_that_could_not_be_started_keeps_its_destination(llama, tmp_path):
    watcher = Watcher(tmp_path / "run")
    shutil.copytree(llama, tmp_path / "run" / "checkpoint-10")
    failed = tick.Tick(watcher.watch, watcher.marks, find_cache_dir(), lambda *_: 1 / 0)
    failed.run()
    watcher.marks = failed.marks
    assert (failed.findings[0].status, watcher.tick()) == ("error", ["/out/run/checkpoint-10"])


def test_version_1_marks_still_say_which_release_a_destination_is_for(hub):
    watcher = Watcher("hf://a/n", destination="s3://models/{revision}")
    commit = publish_by_hand(hub, "a/n", 1)
    watcher.marks = set(read_json(STORED / "watch-ledger-v1-unstarted.json")["marks"])  # its job could not be started
    assert watcher.tick() == [f"s3://models/{commit}"]


def test_a_change_to_params_json_alone_is_a_new_revision(tmp_path):
    folder = made(plain_llama(tmp_path / "hf"), tmp_path / "run" / "step-1", to="meta")
    shutil.rmtree(folder / "huggingface")  # Meta's own releases have only params.json
    watcher = Watcher(folder.parent)
    (folder / "README.md").write_text("A card.")
    assert watcher.tick() == []
    edit_json(folder / "params.json", norm_eps=0.01)
    assert (len(watcher.tick()), watcher.said("waiting"), watcher.tick()) == (1, "", [])


def test_a_folder_that_only_the_worker_has_keeps_its_back_catalogue(llama, tmp_path, monkeypatch):
    watcher = Watcher(tmp_path / "run")
    shutil.copytree(llama, tmp_path / "run" / "checkpoint-1")
    monkeypatch.setattr("socket.gethostname", lambda: "the-worker")
    assert watcher.tick() == []
    shutil.copytree(llama, tmp_path / "run" / "checkpoint-2")
    assert watcher.tick() == ["/out/run/checkpoint-2"]


def test_a_megatron_iteration_waits_for_the_tracker(llama, tmp_path):
    saved, folder = made(llama, tmp_path / "saved", to="megatron"), tmp_path / "run"
    watcher = Watcher(folder)
    iteration = next(saved.glob("*/.metadata")).parent
    for number in (10, 20):
        shutil.copytree(iteration, folder / f"iter_{number:07d}")
    for number in (10, 20):
        (folder / "latest_checkpointed_iteration.txt").write_text(f"{number}\n")
        assert watcher.tick() == [f"/out/run/iter_{number:07d}"]
    assert made(watcher.jobs[0].source, tmp_path / "back", to="hf").exists()


@pytest.mark.s3
def test_an_s3_prefix_that_holds_its_own_outputs(s3, llama):
    watcher = Watcher(s3.url("models/"), destination=s3.url("models/{name}-cut/{revision}"), recipe={"layers": 1})
    s3.publish("models/tiny/v2", llama)
    assert watcher.tick() == [s3.url("models/tiny-cut/v2")]
    made(watcher.jobs[0].source, watcher.jobs[0].destination, layers=1)
    assert watcher.tick() == []


def test_of_releases_that_would_overwrite_one_another_the_latest_is_converted(llama, tmp_path):
    watcher = Watcher(tmp_path / "run", destination="/out/latest", recipe={"overwrite": True})
    for step in (900, 1000):
        shutil.copytree(llama, tmp_path / "run" / f"checkpoint-{step}")
    assert (watcher.tick(), watcher.jobs[0].source) == (["/out/latest"], str(tmp_path / "run" / "checkpoint-1000"))
    assert watcher.tick() == []
    (tmp_path / "run" / "checkpoint-900" / "model.safetensors").chmod(0o400)
    assert (watcher.tick(), "as before" in watcher.said("skipped")) == ([], True)


def test_two_models_never_share_a_destination(hub, llama):
    watcher = Watcher("hf://a/n", "hf://b/n", destination="/out/{name}", recipe={"overwrite": True})
    commit = hub.publish("a/n", llama)
    hub.publish("b/n", llama)
    assert (watcher.tick(), watcher.jobs[0].source) == (["/out/n"], f"hf://a/n@{commit}")
    assert (watcher.tick(), "/out/n belongs to hf://a/n" in watcher.said("error")) == ([], True)


def test_a_fixed_destination_follows_reverts_and_waits_for_its_last_job(hub, llama):
    watcher = Watcher("hf://org/n", destination="/out/n", recipe={"overwrite": True})
    commits = []
    for epsilon in (0.1, 0.2, 0.1, 0.2):
        edit_json(llama / "config.json", rms_norm_eps=epsilon)
        commits.append(hub.publish("org/n", llama))
        assert (watcher.tick(busy=["/out/n/"]), "has not ended" in watcher.said("waiting")) == ([], True)
        assert (watcher.tick(), watcher.tick()) == (["/out/n"], [])
    (llama / "README.md").write_text("A card.")
    hub.publish("org/n", llama)
    assert watcher.tick() == []
    hub.branches["org/n", "main"] = commits[0]
    assert (watcher.tick(), watcher.jobs[0].source) == (["/out/n"], f"hf://org/n@{commits[0]}")


def test_a_version_1_watch_opens_whole_and_its_marks_still_hold(hub):
    stored = read_json(STORED / "watch-v1.json")
    watch = Watch.model_validate(stored)
    assert watch.model_dump(exclude_unset=True) == stored
    hub.commit("org/model", {"README.md": b"It would be waited for if it were not known."})
    look = tick.Tick(watch, set(read_json(STORED / "watch-ledger-v1.json")["marks"]), find_cache_dir())
    look.run()
    assert look.findings == []


def publish_by_hand(hub, repository, value):
    """Marks are digests of a release's files, so these must not depend on a library's version."""
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(56)
    weights = len(header).to_bytes(8, "little") + header + bytes([value])
    return hub.commit(repository, {"config.json": b'{"model_type": "own"}', "model.safetensors": weights})


def test_version_1_marks_still_say_who_owns_a_destination_and_what_it_holds(hub):
    watcher = Watcher("hf://a/n", "hf://b/n", destination="s3://models/{name}", recipe={"overwrite": True})
    for value in (1, 2):  # the sample is from a tick after each
        publish_by_hand(hub, "a/n", value)
    watcher.marks = set(read_json(STORED / "watch-ledger-v1-overwrites.json")["marks"])
    assert watcher.tick() == []
    publish_by_hand(hub, "b/n", 3)
    assert (watcher.tick(), "belongs to hf://a/n" in watcher.said("error")) == ([], True)
    reverted = publish_by_hand(hub, "a/n", 1)
    assert (watcher.tick(), watcher.jobs[0].source) == (["s3://models/n"], f"hf://a/n@{reverted}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Bad org/a --destination /o/{revision}", "lower-case"),
        ("w --destination /o/{revision}", "Say what to watch"),
        ("w org/a", "Say where each release goes"),
        ("w org/a --destination /o/{name}", "Every revision would go to"),
        ("w hf://org --destination /o/{revision}", "Every model would go to"),
        ("w /runs --destination /o/{org}/{revision}", "only a source on the Hub"),
        ("w s3://bucket/a* --destination /o/{revision}", "only the Hub takes"),
        ("w hf://org/a/b --destination /o/{revision}", "not of the form"),
        ("w org/a --destination /o/{revison}", "Did you mean revision?"),
        ("w org/a --destination /o/{revision} --tp 0", "--tp 0"),
        ("w org/a --destination /o/{revision} --max-size big", "--max-size big"),
    ],
)
def test_a_watch_that_could_not_work_is_refused(arguments, message, capsys):
    assert run(["watch", "add", *arguments.split()]) == BadInputError.exit_code
    assert message in capsys.readouterr().err


def test_a_ticks_outcome_gives_the_first_reason_to_wait():
    waiting = [Finding(source=name, status="waiting", detail="There is no\x1b folder.") for name in ("/a", "/b")]
    assert outcome(waiting) == r"No new release. 2 waiting. Waiting for /a: There is no\x1b folder."
