"""What `ckptflow.json` and the model card tell, and keep to themselves."""

import hashlib
import json
import shutil

import pytest

from ckptflow.cli.app import run as cli
from ckptflow.hazards import Hazard
from ckptflow.pipeline.plan import planning
from ckptflow.pipeline.run import validation
from support.jobs import refuses, run
from support.models import read_json

REPO = "org/converted"
TARGET = f"hf://{REPO}"


def assert_untold(hub, *secrets):
    told = {(name, secret) for name, text in hub.files(REPO).items() for secret in secrets if secret.encode() in text}
    assert told == set()


@pytest.mark.parametrize("to", ["hf", "megatron", "bridge", "nemo2"])
def test_no_path_reaches_the_hub(hub, llama, tmp_path, monkeypatch, capsys, to):
    source = llama.rename(tmp_path / "project zeus")
    card = f"---\nbase_model: /srv/zeus-base\ndatasets: [/srv/zeus.jsonl, org/open]\n---\n/srv/zeus-base in {source}"
    (source / "README.md").write_text(card if to == "hf" else "A model.")
    (source / "zeus-probe.gguf").write_text("")
    shutil.copy(source / "config.json", tmp_path / "zeus.json")
    monkeypatch.chdir(tmp_path)
    opened = planning.open_job_source

    def with_warning(job):
        found = opened(job)
        return type(found)(found.folder, found.format, found.checkpoint.warn(f"{source}/a names /srv/zeus/b."))

    monkeypatch.setattr(planning, "open_job_source", with_warning)
    options = {"to": to, "config": "zeus.json", "staging": "zeus-work", "exclude": ["zeus-*.txt"]}
    assert f"{source}/a names /srv/zeus/b." in run(source.name, TARGET, **options).report.warnings
    assert_untold(hub, "zeus", str(tmp_path))
    name = f"sha256:{hashlib.sha256(bytes(source)).hexdigest()}"
    assert json.loads(hub.files(REPO)["ckptflow.json"])["source"]["location"] == name
    assert name.encode() in hub.files(REPO)["README.md"]
    again = run(source, TARGET, **options)
    assert (again.up_to_date, len(hub.history[REPO]), "zeus-probe.gguf" in str(again.report.dropped)) == (True, 2, True)
    assert (cli(["inspect", TARGET, "--verify"]), name[:20] in capsys.readouterr().out) == (0, True)


@pytest.mark.s3
def test_no_bucket_reaches_the_hub(hub, s3, llama):
    run(s3.publish("zeus", llama), TARGET, staging=s3.url("work"), tokenizer=s3.url("zeus"))
    assert_untold(hub, s3.name, "zeus")


@pytest.mark.parametrize("is_private", [False, True])
def test_a_repository_is_named_only_if_it_is_public(hub, llama, is_private):
    commit = hub.publish("org/zeus", llama)
    hub.private |= {"org/zeus"} if is_private else set()
    run("org/zeus", TARGET)
    if is_private:
        assert_untold(hub, "zeus", commit)
    else:
        assert json.loads(hub.files(REPO)["ckptflow.json"])["source"]["location"] == f"hf://org/zeus@{commit}"


def test_an_allowed_hazard_stays_in_the_record_and_a_rerun_must_allow_it_too(llama, out, monkeypatch):
    check = validation._check_output
    hazard = Hazard("lost-weights", "It is risky.")
    monkeypatch.setattr(
        validation, "_check_output", lambda *args: check(*args).model_copy(update={"hazards": [hazard]})
    )
    assert run(llama, out, allow=["lost-weights", "non-finite"]).report.allowed == ["lost-weights"]
    refuses("It is risky. .*--allow lost-weights", llama, out, validate="none")
    (out / "LICENSE").unlink()
    assert run(llama, out, allow="lost-weights", validate="none").report.allowed == ["lost-weights"]
    assert run(llama, out, allow="lost-weights").report.warnings == ["Allowed as lost-weights: It is risky."]
    assert read_json(out / "ckptflow.json")["report"]["allowed"] == ["lost-weights"]
