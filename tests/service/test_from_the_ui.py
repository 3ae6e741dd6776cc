"""Starting, retrying and cancelling jobs in a real browser."""

import os

import pytest

from ckptflow import Recipe
from support.jobs import made, snapshot
from support.models import make_llama, read_json
from support.service import eventually, process_of, worker_of

pytestmark = pytest.mark.service


def choose(page, menu, choice):
    page.get_by_role("button", name=menu).first.click()
    page.get_by_role("option", name=choice, exact=True).click()
    # Once it has faded, a menu gives the focus back to its button, which would close the next menu.
    page.get_by_role("listbox").wait_for(state="detached")
    page.locator("button:focus").wait_for()


def act_on(page, run, action, confirm):
    page.goto(f"/v2/runs/flow-run/{run['id']}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action, exact=True).click()
    with page.expect_response(lambda response: response.url.endswith("/set_state")):
        page.get_by_role("alertdialog").get_by_role("button", name=confirm, exact=True).click()
    page.close()  # without a GPU, drawing the graph takes a core


def is_connected(graph):
    nodes = dict(graph["nodes"])
    reached, queue = set(), [next(iter(nodes))]
    while queue:
        if (name := queue.pop()) not in reached:
            reached.add(name)
            queue += [edge["id"] for edge in nodes[name]["parents"] + nodes[name]["children"]]
    return reached == set(nodes)


def test_the_form_starts_a_job_that_is_validated_on_the_gpu_pool(stack, page, model, tmp_path):
    out = tmp_path / "tiny-llama-tp2"
    page.goto(f"/v2/deployments/deployment/{stack.deployment()['id']}/run")
    page.get_by_role("textbox", name="Source").fill("org/tiny-llama")
    page.get_by_role("textbox", name="Destination").fill(str(out))
    shown = page.locator("main").inner_text()
    assert [name for name, field in Recipe.model_fields.items() if field.description not in shown] == []
    choose(page, "Select Choose", "megatron")
    choose(page, "Select Validate", "logits")
    page.get_by_role("button", name="Add item").nth(1).click()
    exclude = page.get_by_text(Recipe.model_fields["exclude"].description)
    exclude.locator("xpath=following::*[self::textarea or self::input][1]").fill("*.bak")
    page.get_by_role("button", name="Select Allow").click()
    for hazard in ("non-finite", "no-tokenizer"):
        page.get_by_role("option", name=hazard).click()
    page.keyboard.press("Escape")
    page.get_by_role("listbox").wait_for(state="detached")

    page.get_by_role("spinbutton", name="TP").fill("0")
    assert page.locator("input:invalid").count() == 1
    page.get_by_role("spinbutton", name="TP").fill("2")
    with page.expect_response(lambda response: response.url.endswith("/create_flow_run") and response.ok) as created:
        page.get_by_role("button", name="Submit").click()
    result = stack.result(run := created.value.json())

    run, child = stack.read(run), stack.children(run)["gpu-validate"]
    recipe = Recipe(**run["parameters"]["recipe"])
    assert (recipe.allow, recipe.include, recipe.exclude) == (("non-finite", "no-tokenizer"), (), ("*.bak",))
    assert run["name"] == "tiny-llama to tiny-llama-tp2 (megatron)"
    assert (run["work_pool_name"], child["work_pool_name"]) == ("ckptflow-cpu", "ckptflow-gpu")
    assert ("-cpu-" in worker_of(run), "-gpu-" in worker_of(child)) == (True, True)
    (evidence,) = stack.artifacts(child, "result")
    assert evidence["data"]["layers"]
    assert (
        result["report"]["layers"] == read_json(out / "ckptflow.json")["report"]["layers"] == evidence["data"]["layers"]
    )
    assert snapshot(out) == snapshot(made(model, tmp_path / "direct", to="megatron", tp=2))

    def graph():
        found = stack.api("GET", f"/flow_runs/{run['id']}/graph-v2")
        labels = [node["label"] for _, node in found["nodes"]]
        return "upload" in labels and any("gpu-validate" in label for label in labels) and is_connected(found)

    eventually(graph, 60)
    assert {bar["data"] for bar in stack.artifacts(run, "progress")} == {100}
    page.goto(f"/v2/runs/flow-run/{run['id']}")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("ckptflow-report").first.wait_for()
    if picture := os.environ.get("TEST_SCREENSHOT"):
        page.get_by_role("tab", name="Subflow Runs").click()
        page.wait_for_timeout(4000)
        page.screenshot(path=picture)


def test_the_retry_button_continues_from_the_finished_units_of_the_same_commit(
    stack, page, hub, model, gate, tmp_path, out
):
    gate.status = 403
    run = stack.wait(stack.submit("org/tiny-llama", out, to="megatron-ranks", tp=2))
    (listed,) = (job for job in stack.json("jobs", "--failed")["jobs"] if job["id"] == run["id"])
    assert (listed["state"], listed["attempts"], listed["phase"]) == ("Failed", 1, "write")
    assert 0 < listed["progress"] < 100
    assert "org/tiny-llama" in listed["cause"]

    gate.open()
    hub.publish("org/tiny-llama", make_llama(tmp_path / "newer", seed=1000))
    act_on(page, run, "Retry", confirm="Retry")
    eventually(lambda: stack.read(run)["run_count"] == 2)
    result = stack.result(run)
    assert 0 < result["bytes_written"] < sum(result["files"].values())
    assert result["bytes_reused"] > 0
    assert snapshot(out) == snapshot(made(model, tmp_path / "direct", to="megatron-ranks", tp=2))


def test_cancel_stops_the_writes_and_retry_continues_them(stack, page, model, gate, out):
    run = stack.halfway(stack.submit("org/tiny-llama", out))
    (percent,) = eventually(lambda: [bar["data"] for bar in stack.artifacts(run, "progress") if bar["data"]])
    assert percent < 100
    act_on(page, run, "Cancel", confirm="Cancel Flow Run")
    assert stack.wait(run)["state_name"] == "Cancelled"
    eventually(lambda: not os.path.exists(f"/proc/{process_of(run)}"))
    gate.open()
    assert not out.exists()

    (outcome,) = stack.json("retry", run["id"][:8])["jobs"]
    assert outcome["result"]["bytes_reused"] > 0
    assert snapshot(out) == snapshot(model)
