"""A GPU worker whose torch cannot use the GPU that it was given."""

import shlex
import sys

import pytest

pytestmark = pytest.mark.service


@pytest.fixture
def _unusable_gpu(stack):
    """Its runs are told of a GPU that no machine has."""
    deployment = stack.deployment("gpu-preflight/default")
    command = shlex.join(["env", "CUDA_VISIBLE_DEVICES=GPU-absent", sys.executable, "-m", "prefect.engine"])
    variables = deployment["job_variables"] | {"command": command}
    stack.api("PATCH", f"/deployments/{deployment['id']}", {"job_variables": variables})
    yield
    stack.api("PATCH", f"/deployments/{deployment['id']}", {"job_variables": deployment["job_variables"]})
    stack.command("deploy", "--without-gpu", "fail")


@pytest.mark.usefixtures("_unusable_gpu")
def test_the_job_fails_before_any_write_or_falls_back_as_the_policy_says(stack, model, out):
    done = stack.command("convert", model, out, "--validate", "logits", "--submit", status=3)
    assert ("cannot use the GPU" in done.stderr, out.exists()) == (True, False)

    policy = stack.api("GET", "/variables/name/ckptflow_policy")["value"]
    stack.api("PATCH", "/variables/name/ckptflow_policy", {"value": policy | {"without_gpu": "cpu"}})
    report = stack.result(stack.submit(model, out, validate="logits"))["report"]
    assert (report["level"], report["device"]) == ("logits", "CPU")
    assert ["cannot use the GPU" in text and "ran on the CPU worker" in text for text in report["warnings"]] == [True]
