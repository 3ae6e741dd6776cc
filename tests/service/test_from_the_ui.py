"""The form and the run's page, in a real browser."""

import logging
import os
import re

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
    leave(page)


def leave(page):
    page.goto("about:blank")  # without a GPU, drawing a run's graph takes a core


def open_form(stack, page, **texts):
    page.goto(f"/v2/deployments/deployment/{stack.deployment()['id']}/run")
    for name, text in texts.items():
        page.get_by_role("textbox", name=name.replace("_", " ")).fill(str(text))


def submit(page):
    with page.expect_response(lambda response: response.url.endswith("/create_flow_run") and response.ok) as created:
        page.get_by_role("button", name="Submit").click()
    run = created.value.json()
    leave(page)
    return run


def read_tab(page, run, tab, *awaited):
    page.goto(f"/v2/runs/flow-run/{run['id']}?tab={tab}")
    for text in awaited:
        page.get_by_role("tabpanel").get_by_text(text).first.wait_for()
    shown = page.locator("main").inner_text()
    leave(page)
    return shown


def open_artifact(stack, page, run, key):
    (artifact,) = (each for each in stack.artifacts(run, "markdown") if each["key"] == key)
    page.goto(f"/v2/artifacts/artifact/{artifact['id']}")
    return page.get_by_test_id("markdown-display")


def progress(stack, run):
    return sorted((card["key"].removesuffix("-progress"), card["data"]) for card in stack.artifacts(run, "progress"))


def complaints(stack, run):
    return [log["message"] for log in stack.logs(run) if log["level"] > logging.WARNING]


def is_connected(graph):
    nodes = dict(graph["nodes"])
    reached, queue = set(), [next(iter(nodes))]
    while queue:
        if (name := queue.pop()) not in reached:
            reached.add(name)
            queue += [edge["id"] for edge in nodes[name]["parents"] + nodes[name]["children"]]
    return reached == set(nodes)


def test_the_form_says_what_would_work_and_a_dry_run_that_it_wrote_nothing(stack, page, model, out):
    open_form(stack, page, Source="org/tiny-llama", Destination="out/rel", Memory="lots")
    page.get_by_role("tab", name="List").click()
    (layers := page.get_by_role("tabpanel", name="List").get_by_role("textbox")).fill("first 2")
    with page.expect_response(lambda response: response.url.endswith("/create_flow_run")):
        page.get_by_role("button", name="Submit").click()
    refusals = page.locator("form").get_by_text("was expected")
    for advice in ("A path that starts with /", "A size such as 512MB", "A count such as 4"):
        refusals.filter(has_text=advice).wait_for()
    assert not re.search(r"does not match|\[0-9\]", page.locator("body").inner_text())

    open_form(stack, page, Source="org/tiny-llama", Destination=f"{out}\n", Memory=" 64MB")
    page.get_by_role("tab", name="List").click()
    layers.fill("0-1\n")
    page.get_by_role("switch", name="Dry run").click()
    result = stack.result(run := submit(page))
    assert (result["destination"], result["layers"], out.parent.exists()) == (str(out), 2, False)
    stack.logged(run, "Finished in state Completed('Dry run")
    shown = read_tab(page, run, "Logs", "nothing was written")
    assert ("Dry run: tiny-llama to out" in shown, "load" in shown.replace("download", "").lower()) == (True, False)
    plan = open_artifact(stack, page, run, "ckptflow-plan")
    plan.get_by_text("nothing was written").wait_for()
    assert ("2 layers" in plan.inner_text(), "Load in" in plan.inner_text()) == (True, False)


def test_a_refusal_is_one_line_in_the_forms_words_and_a_typed_name_stays(stack, page, model, out):
    missing = stack.submit("/no/such/model", out)
    # Prefect could have made up this name.
    open_form(stack, page, Run_Name="small-llama", Source="org/tiny-llama", Destination=out)
    choose(page, "Select Choose", "megatron")
    page.get_by_role("spinbutton", name=re.compile("^TP")).fill("3")
    impossible = submit(page)
    for run, name, cause in (
        (missing, "model to out", "Source: /no/such/model does not exist."),
        (impossible, "small-llama", "This model allows TP 1, 2, 4, 8."),
    ):
        run = stack.wait(run)
        stack.logged(run, cause)
        assert (run["state_name"], run["name"], complaints(stack, run)) == ("Failed", name, [run["state"]["message"]])
        shown = read_tab(page, run, "Logs", cause, "Copy to new run")
        assert (name in shown, re.findall(r"Traceback|--\w+", shown)) == (True, [])
    in_the_terminal = stack.json("jobs", run["id"])
    assert [own["message"] for own in in_the_terminal["log"] if own["level"] == "ERROR"] == [in_the_terminal["cause"]]


@pytest.fixture
def gpu_queue(stack):
    """Holds back the validation on the GPU pool, but not its preflight."""
    path = "/work_pools/ckptflow-gpu/queues/default"
    stack.api("PATCH", path, {"is_paused": True})
    yield lambda: stack.api("PATCH", path, {"is_paused": False})
    stack.api("PATCH", path, {"is_paused": False})


def test_the_form_starts_a_job_that_is_validated_on_the_gpu_pool(stack, page, model, gpu_queue, tmp_path):
    out = tmp_path / "tiny-llama-tp2"
    open_form(stack, page, Source="org/tiny-llama", Destination=out)
    shown = page.locator("main").inner_text()
    assert [name for name, field in Recipe.model_fields.items() if field.description not in shown] == []
    choose(page, "Select Choose", "megatron")
    choose(page, "Select Validate", "logits")
    exclude = page.get_by_text(Recipe.model_fields["exclude"].description)
    exclude.locator("xpath=following::button[contains(., 'Add item')][1]").click()
    exclude.locator("xpath=following::*[self::textarea or self::input][1]").fill("*.bak")
    page.get_by_role("button", name="Select Allow").click()
    for hazard in ("non-finite", "no-tokenizer"):
        page.get_by_role("option", name=hazard).click()
    page.keyboard.press("Escape")
    page.get_by_role("listbox").wait_for(state="detached")

    page.get_by_role("spinbutton", name=re.compile("^TP")).fill("0")
    assert page.locator("input:invalid").count() == 1
    page.get_by_role("spinbutton", name=re.compile("^TP")).fill("2")
    run = submit(page)
    eventually(lambda: progress(stack, run) == [("logits", 0), ("validate", 100), ("write", 100)])
    read_tab(page, run, "Artifacts", "write: 100%", "logits: still to do")
    assert stack.read(run)["labels"]["ckptflow.phase"] == "logits"
    gpu_queue()
    result = stack.result(run)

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
    assert (progress(stack, child), {percent for _, percent in progress(stack, run)}) == ([("logits", 100)], {100})

    flags = open_artifact(stack, page, run, "ckptflow-report").locator("pre code")
    assert flags.inner_text().strip() == result["how_to_load"]
    assert flags.evaluate("code => getComputedStyle(code).whiteSpace") == "pre"
    figure = open_artifact(stack, page, run, "ckptflow-error-per-layer")
    figure.get_by_text("The relative error after each layer").wait_for()
    assert figure.get_by_role("img").evaluate("picture => picture.decode().then(() => picture.naturalWidth)")
    assert "base64" not in page.locator("main").inner_text()
    if picture := os.environ.get("TEST_SCREENSHOT"):
        page.goto(f"/v2/runs/flow-run/{run['id']}")
        page.get_by_role("tab", name="Subflow Runs").click()
        page.wait_for_timeout(20_000)  # for the graph to settle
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
    assert progress(stack, run) == [("validate", 100), ("write", 100)]
    assert read_tab(page, run, "Artifacts", "write: 100%").count("write-progress") == 1
    assert snapshot(out) == snapshot(made(model, tmp_path / "direct", to="megatron-ranks", tp=2))


def test_cancel_stops_the_writes_and_retry_continues_them(stack, page, model, gate, out):
    run = stack.halfway(stack.submit("org/tiny-llama", out))
    (percent,) = eventually(lambda: [bar["data"] for bar in stack.artifacts(run, "progress") if bar["data"]])
    assert percent < 100
    act_on(page, run, "Cancel", confirm="Cancel Flow Run")
    assert stack.wait(run)["state_name"] == "Cancelled"
    eventually(lambda: not os.path.exists(f"/proc/{process_of(run)}"))
    gate.open()
    assert (out.exists(), complaints(stack, run)) == (False, [])
    assert not re.search("(?i)crash|traceback", read_tab(page, run, "Logs", "submitting flow run"))

    (outcome,) = stack.json("retry", run["id"][:8])["jobs"]
    assert outcome["result"]["bytes_reused"] > 0
    assert snapshot(out) == snapshot(model)


def test_a_tick_links_to_its_jobs_and_a_quiet_one_says_so(stack, page, model, tmp_path):
    def tick():
        return stack.wait(
            stack.api("POST", f"/deployments/{stack.deployment('watch/nightly')['id']}/create_flow_run", {})
        )

    (training := tmp_path / "my-run").mkdir()
    model.rename(training / "checkpoint-200")
    options = ["--destination", tmp_path / "out/{revision}", "--backfill", "--settle", "0", "--cron", "0 0 1 1 *"]
    stack.command("watch", "add", "nightly", training, *options)
    try:
        busy, quiet = tick(), tick()
        assert [run["state"]["message"] for run in (busy, quiet)] == ["Started 1 job.", "No new release."]
        stack.logged(quiet, "Looked at")
        read_tab(page, quiet, "Logs", f"No new release. Looked at {training}.")

        name = "my-run checkpoint-200 to out/checkpoint-200, by watch nightly"
        open_artifact(stack, page, busy, "ckptflow-jobs").get_by_role("link", name=name).click()
        page.wait_for_url("**/runs/flow-run/*")
        page.get_by_role("navigation", name="breadcrumb").get_by_text(name).wait_for()
        job = {"id": re.search("flow-run/([0-9a-f-]+)", page.url)[1]}
        leave(page)
        assert job["id"] in stack.logged(busy, f"Started {name}")
        assert stack.result(job)["destination"] == str(tmp_path / "out/checkpoint-200")
        assert stack.read(job)["name"] == name
    finally:
        stack.command("watch", "remove", "nightly")
