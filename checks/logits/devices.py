"""The GPU, and what makes a device compute the same as the framework's process and as its own last pass."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

CPU, GPU = "cpu", "cuda:0"
COMPUTING = threading.Lock()  # torch's precision and generators belong to the whole process


def has_gpu() -> bool:
    """Also one that torch cannot use. A torch without CUDA counts none, but a worker names the GPU of each run."""
    return bool(torch.cuda.device_count()) or os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1].isalnum()


def title_of(device: str) -> str:
    return "CPU" if device == CPU else f"CUDA ({torch.cuda.get_device_name(device)})"


@contextmanager
def reproducibly(device: str) -> Iterator[None]:
    """Whole float32, where torch may use TF32 or bfloat16, and a fixed seed, since a few models always sample."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with COMPUTING, ExitStack() as restore, torch.random.fork_rng([] if device == CPU else [device]):
        for kernel in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            restore.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
            kernel.fp32_precision = "ieee"
        torch.default_generator.manual_seed(0)
        if device != CPU:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


def random_state(device: str) -> list[Any]:
    return [torch.get_rng_state(), *([] if device == CPU else [torch.cuda.get_rng_state(device)])]


def restore_random_state(device: str, state: list[Any]) -> None:
    torch.set_rng_state(state[0])
    if device != CPU:
        torch.cuda.set_rng_state(state[1], device)
