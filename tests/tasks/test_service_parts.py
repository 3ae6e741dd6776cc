"""Parts of the service that need no server, and the files in deployments/."""

import asyncio
import json
import os
import pkgutil
import socket
from types import SimpleNamespace

import pytest
import yaml
from prefect.settings import PREFECT_HOME, temporary_settings
from prefect.utilities.templating import apply_values, find_placeholders

from ckptflow import BadInputError, CheckFailedError, Recipe
from ckptflow.cli.app import app, run
from ckptflow.deployments import stack, worker
from ckptflow.deployments.gpus import find_gpus
from ckptflow.hazards import HazardError
from ckptflow.pipeline.recipe.locations import absolute, require_absolute, run_name
from ckptflow.tasks.client.policy import Policy
from ckptflow.tasks.client.runs import LONGEST_LABEL, Notes, failure_of
from ckptflow.tasks.shares import divide
from support.environment import ROOT, STORED
from support.models import read_json


@pytest.mark.parametrize(
    ("visible", "gpus"), [(None, ["GPU-a", "GPU-b"]), ("1", ["1"]), ("1, 0,-1,2", ["1", "0"]), ("", [])]
)
def test_gpus_are_those_that_the_driver_lists_and_the_variable_allows(tmp_path, monkeypatch, visible, gpus):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_gpus() == []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert find_gpus() == gpus


def test_a_run_sees_only_the_gpu_of_its_worker(monkeypatch):
    async def visible(_worker, _run, configuration, _status):
        return worker.ProcessWorkerResult(identifier=configuration.env["CUDA_VISIBLE_DEVICES"], status_code=0)

    monkeypatch.setattr(worker.ChoosingWorker, "run", visible)
    monkeypatch.setattr(worker, "find_gpus", lambda: ["GPU-a", "GPU-b"])
    seen = {}
    for each in (*worker.make_workers("cpu", "c", None, print), *worker.make_workers("gpu", "g", None, print)):
        configuration = SimpleNamespace(env={"CUDA_VISIBLE_DEVICES": "0,1"}, command=None)
        seen[each.name] = asyncio.run(each.run(SimpleNamespace(id=1), configuration)).identifier, each._limit
    assert seen == {"c": ("", 2), "g-0": ("GPU-a", 1), "g-1": ("GPU-b", 1)}


@pytest.mark.parametrize(("units", "workers", "sizes"), [(7, 2, [4, 3]), (7, 3, [3, 2, 2]), (2, 5, [1, 1]), (0, 2, [])])
def test_shares_are_even_runs_of_neighbours(units, workers, sizes):
    shares = divide(list(range(units)), workers)
    assert ([len(share) for share in shares], [unit for share in shares for unit in share]) == (sizes, [*range(units)])


def test_paths_are_made_whole_for_a_worker(tmp_path):
    (tmp_path / "runs" / "a").mkdir(parents=True)
    recipe = Recipe(source="runs/a", destination="./out/", staging="s3://b/s", config="c.json", to="hf")
    whole = absolute(recipe, str(tmp_path))
    assert (whole.source, whole.config, whole.staging) == (f"{tmp_path}/runs/a", f"{tmp_path}/c.json", "s3://b/s")
    assert absolute(recipe, str(tmp_path / "runs")).source == "hf://runs/a"
    assert run_name(whole) == "a to out (hf)"
    require_absolute(whole)
    with pytest.raises(BadInputError, match=r"destination \./out is a relative path"):
        require_absolute(recipe)


@pytest.mark.parametrize("sample", [f"run-labels-v1{more}.json" for more in ("", "-heartbeat", "-warnings")])
def test_a_version_1_policy_and_the_notes_of_a_run_open_whole(sample):
    from prefect.states import Failed

    policy, labels = read_json(STORED / "policy-v1.json"), read_json(STORED / sample)
    assert Policy.model_validate(policy).model_dump(exclude_unset=True) == policy
    failed = SimpleNamespace(labels=labels, state=Failed())
    assert {
        f"ckptflow.{name}": value for name, value in Notes.of(failed).model_dump(exclude_unset=True).items()
    } == labels
    assert (type(failure_of(failed)), str(failure_of(failed))) == (CheckFailedError, labels["ckptflow.cause"])


def test_a_log_is_kept_over_a_restart_and_turned_over_when_it_is_large(tmp_path):
    with temporary_settings({PREFECT_HOME: tmp_path}):
        (folder := tmp_path / "ckptflow").mkdir()
        (folder / "server.log").write_text("why it died")
        with stack._log("server") as log:
            assert [path.read_text() for path in sorted(folder.iterdir())] == ["", "why it died"]
            for line in ("one", "two", "three"):
                os.write(log.fileno(), line.encode())
                stack._turn_over(log, 5)
    assert [path.read_text() for path in sorted(folder.iterdir())] == ["three", "onetwo"]


@pytest.mark.parametrize("text", ["0.5", "soon", "inf", "nan"])
def test_a_heartbeat_that_cannot_be_kept_is_refused(text, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | {"CKPTFLOW_HEARTBEAT": text})
    assert (run(["worker", "cpu"]), "at least 1" in capsys.readouterr().err) == (2, True)


def test_a_long_cause_keeps_its_advice():
    notes = Notes()
    notes.failed_with(HazardError(f"{'A cause. ' * 300}Pass --allow non-finite."))
    assert (notes.error, len(notes.cause)) == ("HazardError", LONGEST_LABEL)
    assert notes.cause.endswith("--allow non-finite.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("up --port {taken}", "Pass another --host or --port"),
        ("deploy --secret HF_TOKEN=hf_The_Token", "name of a Secret block"),
        ("worker gpu --limit 2", "one job per GPU"),
        ("convert a b --submit --direct", "Choose one"),
        ("convert a b --submit --trust-remote-code", "Pass it to ckptflow worker"),
        ("convert a s3://key:The_Token@bucket/b --submit", "cannot hold user:password@"),
        ("retry", "Name the runs"),
    ],
)
def test_commands_refuse_what_cannot_be_right(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # up and worker export the machine's settings
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(arguments.format(taken=taken.getsockname()[1]).split()) == 2
    error = capsys.readouterr().err
    assert (message in error, "The_Token" in error) == (True, False)


def test_the_compose_file_runs_real_commands_and_publishes_only_on_loopback():
    services = yaml.safe_load((ROOT / "deployments" / "compose.yaml").read_text())["services"]
    commands = [service["command"] for service in services.values() if service.get("command", [""])[0] == "ckptflow"]
    assert [app.parse_args(command[1:])[0].__name__ for command in commands] == ["deploy", "worker", "worker"]
    program, _, factory, *_ = services["server"]["command"]
    assert program == "uvicorn"
    with pytest.raises(BadInputError, match="needs a password"):
        pkgutil.resolve_name(factory)()
    assert [port for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1:4200:4200"]


@pytest.mark.parametrize(("pool", "gpus"), [("cpu", None), ("gpu", 1)])
def test_only_the_kubernetes_gpu_pool_requests_a_gpu(pool, gpus):
    template = read_json(ROOT / "deployments" / "kubernetes" / f"{pool}-pool.json")
    variables = template["variables"]["properties"]
    assert {found.name for found in find_placeholders(template["job_configuration"])} == set(variables)
    defaults = {name: variable["default"] for name, variable in variables.items() if "default" in variable}
    job = apply_values(template["job_configuration"], defaults)["job_manifest"]
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == gpus
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "50Gi"
    assert job["spec"]["template"]["spec"]["automountServiceAccountToken"] is False
    assert "{{" not in json.dumps(job)
