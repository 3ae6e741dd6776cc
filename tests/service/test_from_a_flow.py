"""The manual's two ways to evaluate what a job has made, run as the user's own programs."""

import subprocess
import sys
from pathlib import Path

import pytest

import ckptflow
from support.service import PATIENCE, eventually

pytestmark = pytest.mark.service

RECIPES = Path(__file__).parent / "recipes"


def test_an_evaluation_follows_as_a_subflow_and_on_the_completed_event(stack, model, out):
    env = stack.env | {
        "PREFECT_API_URL": f"{stack.url}/api",
        "PREFECT_API_AUTH_STRING": stack.password,
        "PREFECT_RUNNER_POLL_FREQUENCY": "2",
    }
    served = subprocess.Popen([sys.executable, "on_event.py"], cwd=RECIPES, env=env)
    try:
        eventually(lambda: [each for each in stack.find("automations") if "after-conversion" in each["name"]])
        program = [sys.executable, RECIPES / "as_subflow.py", "org/tiny-llama", out]
        printed = subprocess.check_output(program, env=env, text=True, timeout=PATIENCE)
        parameters = ckptflow.inspect(model).parameters
        assert int(printed) == parameters
        (parent,) = stack.find("flow_runs", flows={"name": {"any_": ["convert-and-evaluate"]}})
        children = {child["work_pool_name"]: child["parameters"] for child in stack.children(parent).values()}
        assert children.pop("ckptflow-cpu")["recipe"]["destination"] == str(out)
        assert children == {None: {"checkpoint": str(out)}}

        own = {"deployment_id": {"any_": [stack.deployment("evaluate/after-conversion")["id"]]}}
        (run,) = eventually(lambda: stack.find("flow_runs", flow_runs=own))
        assert (stack.wait(run)["state_name"], run["parameters"]) == ("Completed", {"checkpoint": str(out)})
        stack.logged(run, f"{parameters} parameters")
    finally:
        served.terminate()
        served.wait()
        for deployment in stack.find("deployments", deployments={"name": {"any_": ["after-conversion"]}}):
            stack.api("DELETE", f"/deployments/{deployment['id']}")
