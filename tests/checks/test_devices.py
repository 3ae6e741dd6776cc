"""Which device validates, and how. Stand-ins play the GPU here; tests/slow/test_gpu.py needs a real one."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers

from ckptflow import BadInputError, Recipe
from ckptflow.checks.logits import devices
from ckptflow.checks.native import native_hf
from ckptflow.errors import UnusableGpuError
from ckptflow.pipeline.job import Job
from ckptflow.pipeline.plan.planning import plan_job
from ckptflow.pipeline.run import sharing, validation
from ckptflow.pipeline.run.survey import survey
from support.jobs import run
from support.models import edit_json

KERNELS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)


def precisions():
    return [kernel.fp32_precision for kernel in KERNELS]


@pytest.fixture
def gpu(monkeypatch):
    """The CPU under another name, with a number for a generator. `passes` has what each forward pass found."""
    gpu = SimpleNamespace(generator=7, passes=[], fault=None)

    def forward(self, *args, original=transformers.LlamaModel.forward, **options):
        if gpu.generator == 0 and gpu.fault:
            raise gpu.fault
        gpu.passes.append((gpu.generator, precisions()))
        return original(self, *args, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    monkeypatch.setattr(devices, "GPU", "cpu:0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device: "stand-in")
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _device: gpu.generator)
    for name in ("manual_seed", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda state, _device=None: setattr(gpu, "generator", state))
    return gpu


@pytest.fixture
def _tf32():
    earlier = precisions()
    for kernel in KERNELS:
        kernel.fp32_precision = "tf32"
    yield
    for kernel, precision in zip(KERNELS, earlier, strict=True):
        kernel.fp32_precision = precision


@pytest.mark.usefixtures("_tf32")
def test_every_pass_is_seeded_and_in_whole_float32_and_the_caller_keeps_its_settings(llama, gpu, out):
    report = run(llama, out, validate="logits").report
    assert (report.device, report.warnings) == ("CUDA (stand-in)", [])
    assert gpu.passes == [(0, ["ieee"] * 3)] * len(gpu.passes) != []
    assert (gpu.generator, precisions()) == (7, ["tf32"] * 3)


def test_a_gpu_without_kernels_is_left_for_the_cpu(llama, gpu, out):
    gpu.fault = RuntimeError("no kernel image is available")
    report = run(llama, out, validate="logits").report
    assert report.device == "CPU"
    assert ["cannot use the GPU" in text and "no kernel image" in text for text in report.warnings] == [True]


@pytest.mark.parametrize(("visible", "warnings"), [("GPU-a", 1), ("0", 1), ("-1", 0), ("", 0)])
def test_a_gpu_that_torch_does_not_find_is_named(llama, out, monkeypatch, visible, warnings):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "GPU", "cuda:99")
    report = run(llama, out, validate="logits").report
    assert (report.device, len(report.warnings)) == ("CPU", warnings)


def test_the_preflight_of_a_helper_runs_on_its_gpu(llama, gpu, out, tmp_path):
    recipe = Recipe(source=llama, destination=out, validate="logits")
    with Job(recipe, tmp_path / "a") as job, Job(recipe, tmp_path / "b") as helper:
        job.runs_models = False
        work = sharing.join(helper, sharing.ticket_for(job, survey(job, plan_job(job))))
        assert {generator for generator, _ in gpu.passes} == {7}
        gpu.fault = RuntimeError("Failed to find C compiler")
        with pytest.raises(UnusableGpuError, match="C compiler"):
            validation.admit(helper, work.blueprint)


def test_a_model_that_runs_nowhere_is_not_blamed_on_the_gpu(llama, gpu, out, tmp_path):
    edit_json(llama / "config.json", model_type="unheard_of")
    with Job(Recipe(source=llama, destination=out, validate="logits"), tmp_path / "a") as helper:
        helper.is_helper = True
        with pytest.raises(BadInputError, match="cannot run for this model"):
            validation.admit(helper, plan_job(helper))


def test_the_framework_offers_only_gpus_that_compute(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 99)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _device: (5, 9))
    assert native_hf.free_on_gpus() == []
    monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.full(shape, 1.0))
    assert native_hf.free_on_gpus() == [5] * 99
