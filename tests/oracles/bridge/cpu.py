"""Let Megatron-Bridge and Megatron-Core run on the CPU: stand-ins for GPU libraries and CUDA calls, and gloo ranks."""

import contextlib
import importlib.abc
import importlib.machinery
import logging
import math
import os
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from typing import Any

import engine
import recurrences
import torch

sys.dont_write_bytecode = False  # from here on only installed packages are imported, and compiling them is slow
os.environ |= {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

LAYERS = ("Linear", "LayerNormLinear", "GroupedLinear", "RMSNorm", "LayerNorm", "DotProductAttention")
TE = "transformer_engine.pytorch"
STAND_INS: dict[str, dict[str, Any]] = {
    "transformer_engine": {"__version__": "2.14.0"},
    TE: {name: getattr(engine, name) for name in LAYERS},
    f"{TE}.fp8": {"FP8GlobalStateManager": engine.FP8GlobalStateManager},
    f"{TE}.quantization": {"FP8GlobalStateManager": engine.FP8GlobalStateManager},
    f"{TE}.module.base": {"TransformerEngineBaseModule": engine.Projection},
    "fla.modules.convolution": {"causal_conv1d": recurrences.causal_conv1d},
    "fla.modules.l2norm": {"l2norm": recurrences.l2norm},
    "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": recurrences.gated_delta_rule},
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": recurrences.GroupedRMSNorm},
    "mamba_ssm.ops.triton.ssd_combined": {"mamba_split_conv1d_scan_combined": recurrences.mamba_scan},
    "fast_hadamard_transform": {"hadamard_transform": recurrences.hadamard_transform},
    # ModelOpt has nothing to save or restore for a model that it has not changed.
    "modelopt.torch.opt.plugins": dict.fromkeys(
        ("save_sharded_modelopt_state", "restore_modelopt_state"), lambda *_: None
    ),
}
# Imported on start, but used only for FP8, training data and image generators.
UNUSED = ("datasets", "webdataset", "diffusers", "transformer_engine_torch")
# Core has a plain path of its own where these cannot be imported.
OPTIONAL = (
    f"{TE}.attention._SplitAlongDim",
    f"{TE}.attention.linear_attention",
    f"{TE}.cpp_extensions",
    f"{TE}.cpu_offload",
    "fla.ops.cp",
)


class Absent(type):
    """A name from a GPU library: it can be imported and subclassed, and fails when it is used."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{cls.__name__} has no stand-in for the CPU")


class Library(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        setattr(self, name, importlib.import_module(path) if path in STAND_INS else Absent(path, (), {}))
        return vars(self)[name]


class Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    roots = {name.partition(".")[0] for name in (*STAND_INS, *UNUSED)}

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in self.roots and name not in OPTIONAL:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Library:
        return Library(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(STAND_INS.get(module.__name__, {}))


sys.meta_path.insert(0, Libraries())

import megatron.bridge  # noqa: F401
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe import token_dispatcher

torch.cuda.current_device = lambda: 0
torch.cuda.synchronize = lambda *_, **__: None
torch.cuda.Stream = lambda *_, **__: None
torch.cuda.is_current_stream_capturing = lambda: False
CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
# Two kernels that must be present to build a model, and that are never called here.
layers._grad_accum_fusion_available = True
token_dispatcher.hybrid_ep_dispatch = Absent("hybrid_ep_dispatch", (), {})


class OnCpu(torch.overrides.TorchFunctionMode):
    """Whatever is meant for a GPU goes to the CPU."""

    def __torch_function__(
        self, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def place(value: Any) -> Any:
            return (
                "cpu"
                if type(value) is int or (isinstance(value, str | torch.device) and "cuda" in str(value))
                else value
            )

        kwargs = {name: place(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device and args and place(args[0]) == "cpu":
            args = ("cpu",)
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], place(args[1]), *args[2:])
        return function(*args, **kwargs)


def run_ranks(work: Callable[[], None], tp: int, pp: int, ep: int, etp: int) -> None:
    """Call `work` once in each process of the layout, with Megatron's groups set up."""
    size = pp * math.lcm(tp, ep * etp)

    def start(rank: int, store: str) -> None:
        if size > 1:
            torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=size)
        parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
        with OnCpu():
            work()
        torch.distributed.barrier()

    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.start_processes(start, (store,), size, start_method="fork")
