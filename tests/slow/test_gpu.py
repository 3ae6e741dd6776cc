"""Validation on a real GPU. Without one these fail, so that a pass always means something."""

import pytest
import torch
import transformers

from ckptflow.checks.logits import devices
from support.jobs import run
from support.models import SIZES, save_random
from support.mutations import HF_MUTATIONS, fails, skip_bytes, tamper

pytestmark = pytest.mark.gpu

WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}  # so that TF32 would be used, and show
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**WIDE),
    "mixtral": lambda: transformers.MixtralConfig(**WIDE, num_local_experts=4),
    "mamba": lambda: transformers.MambaConfig(num_hidden_layers=4, hidden_size=128, vocab_size=101),
}


@pytest.fixture(autouse=True)
def _gpu_with_tf32(monkeypatch):
    assert torch.cuda.is_available(), "These tests need a GPU that torch can use."
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    earlier, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = earlier


@pytest.mark.parametrize(("name", "to"), [*((name, "hf") for name in MODELS), ("llama", "megatron")])
def test_a_right_model_passes_natively(tmp_path, out, name, to):
    report = run(save_random(MODELS[name](), tmp_path / name), out, to=to, layers=2, validate="native").report
    details = {check.name: check.detail for check in report.checks}
    assert ("on CUDA" in details["logits"], "on CUDA" in details["native"], "cut" in details) == (True, True, True)


def test_a_wrong_model_fails(llama, out, monkeypatch):
    skip_bytes(monkeypatch)
    tamper(monkeypatch, HF_MUTATIONS["kv"].plant)
    fails("first at layer 2", llama, out, validate="logits")


def test_passes_sample_alike():
    def sample():
        with devices.reproducibly(devices.GPU):
            return torch.rand(8, device=devices.GPU).tolist()

    first = sample()
    assert torch.rand(8, device=devices.GPU).tolist() != first == sample()
