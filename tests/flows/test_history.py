"""`ckptflow jobs`, `retry` and `watch list`, against a real Prefect server."""

import json
import re
import shlex
import time
from uuid import UUID

import pytest
from prefect.client.schemas.objects import FlowRun
from prefect.states import Completed, Failed

from ckptflow import Recipe
from ckptflow.cli.app import run
from ckptflow.cli.service import one_run
from ckptflow.deployments import watches
from ckptflow.deployments.launching import history
from ckptflow.deployments.launching.history import WholeRun, changed_fields
from ckptflow.errors import BadInputError
from ckptflow.flows.watch import TAG_PREFIX
from ckptflow.tasks.client import remote
from support.jobs import made

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert run([*map(str, arguments)]) == status
        return capsys.readouterr().out

    return call


@pytest.mark.service
def test_a_failed_run_shows_a_retry_that_works_and_then_its_warnings_and_report(cli, llama, out, tmp_path):
    made(llama, out, layers=1)
    cli("convert", llama, out, "--exclude", "none", "--layers", 3, status=2)
    name, page = json.loads(cli("jobs", "--json"))["jobs"][0]["id"][:8], tmp_path / "run.html"
    shown = cli("jobs", name, "--report", page)
    assert re.match(r"Failed: .*\n +Cause .*Pass --overwrite", shown)
    assert ("--layers 3 --exclude none" in shown, "Pass --overwrite" in page.read_text()) == (True, True)

    advice = shlex.split(re.search("ckptflow (retry .*)", shown)[1])
    assert advice == ["retry", name, "--overwrite"]
    assert "with 2 warnings" in cli(*advice, "--unset", "layers", "--dtype", "bfloat16")
    assert re.search(f"{name} .* Completed .* 2 warnings: --exclude none matches", cli("jobs"))
    for _ in range(200):  # logs are sent in the background
        if re.search(r"Log .*matches no side file", shown := cli("jobs", name, "--report", page), re.DOTALL):
            break
        time.sleep(0.1)
    for text in (f"Made {out}", "Warning", "4 layers", "bfloat16", "from_pretrained", "attempt 2", "  Log  "):
        assert text in shown
    assert "Finished in state Cached" not in shown
    assert "Finished in state Completed()" not in shown
    assert f"Made {out}" in page.read_text()
    whole = json.loads(cli("jobs", name, "--json", "--limit", 1))
    assert (whole["result"]["layers"], whole["recipe"]["overwrite"], len(whole["log"])) == (4, True, 1)


@pytest.mark.parametrize(
    ("cause", "rest"),
    [
        ("TP 3 does not fit. This model allows --tp 1, 2, or --tp 4.", "  # to change the job, add --tp"),
        ("/a/model does not exist.", "  # to change the job, add --source"),
        ("--set a=1: there is no such field.", "  # to change the job, add --unset set --set"),
        ("It holds NaN. Pass --allow non-finite.", " --allow non-finite"),
        ("The server did not answer. Choose another --cache-dir.", ""),
    ],
)
def test_the_retry_line_names_the_options_that_the_cause_concerns(cause, rest):
    known = {
        "id": UUID(int=0),
        "source": "/a/model",
        "destination": "/a/out",
        "cause": cause,
        "recipe": {"set": ["a=1"]},
    }
    listed = WholeRun.model_construct(**dict.fromkeys(WholeRun.model_fields) | known | {"warnings": [], "log": []})
    assert dict(one_run.rows(listed))["Retry"] == f"ckptflow retry 00000000{rest}"


@pytest.mark.parametrize(
    ("destination", "options", "unset", "stated"),
    [
        ("/out/tp3", {"tp": 2}, [], "tp3"),
        ("s3://b/m-TP_3pp1", {}, ["tp"], "TP_3"),
        ("/out/m-megatron/tp3", {"to": "bridge"}, [], "megatron"),
        ("/out/tp3", {"tp": 2, "destination": "/out/tp3"}, [], None),
        ("/out/tp3", {"tp": 3, "overwrite": True}, [], None),
        ("/out/tp32/etp3/llama3", {"tp": 2}, [], None),
    ],
)
def test_a_retry_does_not_make_the_destinations_name_untrue(destination, options, unset, stated):
    recipe = {"source": "/a", "destination": destination, "to": "megatron", "tp": 3}
    failed = FlowRun(flow_id=UUID(int=0), parameters={"recipe": recipe})
    if stated:
        with pytest.raises(BadInputError, match=f"says {stated}, .* Give --destination"):
            changed_fields(failed, options, unset)
    else:
        assert changed_fields(failed, options, unset) == recipe | options


@pytest.mark.parametrize(
    "arguments",
    [["jobs", "nothing"], ["retry", "x", "--unset", "source"], ["retry", "--failed", "--destination", "out"]],
)
def test_bad_input(cli, arguments):
    cli(*arguments, status=2)


@pytest.mark.usefixtures("deployed")
def test_a_watch_shows_its_recipe_its_last_tick_and_its_failed_jobs(cli, client, tmp_path):
    (tmp_path / "run").mkdir()
    cli("watch", "add", "listed", tmp_path / "run", "--destination", "/out/{revision}", "--to", "megatron", "--tp", 2)
    try:
        assert re.search(
            r"Recipe +/out/\{revision\} --to megatron --tp 2\n +Last tick +none on its schedule yet\n",
            cli("watch", "list"),
        )
        tick = client.create_flow_run_from_deployment(watches.find(client, "listed").id)
        client.set_flow_run_state(tick.id, Completed(message="Started 1 job."), force=True)
        job = remote.submit(client, Recipe(source="/run/5", destination="/out/5"), tags=[f"{TAG_PREFIX}listed"])
        client.set_flow_run_state(job.id, Failed(message="No room."), force=True)
        assert re.search(rf"Completed. Started 1 job.\n +Failed +{str(job.id)[:8]} .*No room.", cli("watch", "list"))
        assert re.search(r"Failed +listed .*No room.", cli("jobs", "--failed"))
        (listed,) = (own for own in json.loads(cli("watch", "list", "--json"))["watches"] if own["name"] == "listed")
        assert (listed["last_tick"]["state"], listed["failed"][0]["watch"]) == ("Completed", "listed")
        client.delete_flow_run(job.id)
    finally:
        cli("watch", "remove", "listed")


@pytest.mark.usefixtures("deployed")
@pytest.mark.parametrize(("given", "name"), [({}, "a to c"), ({"name": "mine"}, "mine")])
def test_a_changed_recipe_renames_a_run_unless_its_name_was_chosen(client, given, name):
    job = remote.submit(client, Recipe(source="/a", destination="/b", dry_run=True), **given)
    assert history.with_fields(client, job, {"source": "/a", "destination": "/c"}).name == name
    client.delete_flow_run(job.id)
