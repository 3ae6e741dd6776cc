"""Start Megatron-LM's own `pretrain` from a command line, on the CPU, and stop it when it has loaded the checkpoint.

The argument is a JSON list of jobs, which is replaced with their failures. A job has `flags`, and any of:

    logits    a file for the logits, at TP 1 and PP 1
    step      whether to take an optimizer step, on random gradients
    state     a file for a hash of each whole weight, master and moment; it needs `vocab`, the rows to count
    save      whether to save a checkpoint, under --save
"""

import argparse
import contextlib
import functools
import io
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cpu  # first: it prepares torch for Megatron
import torch
from megatron.core.enums import ModelType
from megatron.core.optimizer import optimizer
from megatron.core.tensor_parallel import random as parallel_random
from megatron.core.utils import unwrap_model
from megatron.training import get_train_state, initialize_megatron, pretrain, training
from megatron.training.argument_utils import model_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.checkpointing import save_checkpoint
from megatron.training.global_vars import set_run_config
from safetensors.torch import save_file

RESUME = Path(__file__).parents[1] / "resume"
IDS = [5, 9, 17, 4, 33, 21, 8, 12]
SIZES = {"tp": "tensor-model", "pp": "pipeline-model", "ep": "expert-model", "etp": "expert-tensor"}
RUN = """
    --seq-length 8 --micro-batch-size 1 --train-iters 9 --lr 0.01 --eval-iters 0 --eval-interval 99 --save-interval 99
    --distributed-backend gloo --use-cpu-initialization --no-one-logger --no-gradient-accumulation-fusion --mock-data
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion --moe-token-dispatcher-type allgather
    --tokenizer-type NullTokenizer --vocab-size 100 --dist-ckpt-strictness raise_unexpected --use-distributed-optimizer
    --exit-on-missing-checkpoint --clip-grad 0
"""


class FinishedError(Exception):
    pass


class Job(Callback):
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job

    @torch.no_grad()
    def on_train_start(self, context: CallbackContext) -> None:
        job, model = self.job, unwrap_model(context.model[0])
        if holes := [name for name, weight in model.named_parameters() if weight.isnan().any()]:
            raise ValueError(f"never filled: {holes[:5]}")
        if "logits" in job:
            ids = torch.tensor([IDS])
            logits = model.eval()(input_ids=ids, position_ids=torch.arange(len(IDS))[None], attention_mask=None)
            save_file({"logits": logits[0].float().contiguous()}, job["logits"])
        if job.get("step"):
            context.scheduler.step(8)
            for weight in model.parameters():  # equal weights get equal gradients, as copies on other ranks must
                weight.main_grad.copy_((weight.float() * 1234).sin() + 0.1)
            context.optimizer.step()
        if "state" in job:
            hashes = runpy.run_path(str(RESUME / "digest.py"))["hashes"](context.model, context.optimizer, job["vocab"])
            if torch.distributed.get_rank() == 0:
                Path(job["state"]).write_text(json.dumps(hashes))
        if job.get("save"):
            get_train_state().consumed_train_samples = 8
            save_checkpoint(1, context.model, context.optimizer, context.scheduler, 0)
        raise FinishedError


def pretend_cuda() -> None:
    def nothing(*_args: Any, **_options: Any) -> None:
        return None

    cuda, cast = torch.cuda, torch.Tensor.type
    cuda.device_count = lambda: 1
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0, name="cpu", total_memory=0)
    cuda.empty_cache = cuda.set_device = cuda.manual_seed = parallel_random._set_cuda_rng_state = nothing
    cuda.Stream = cuda.current_stream = lambda *_, **__: SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    # The optimizer sorts its parameters by this name.
    torch.Tensor.type = lambda own, *to: cast(own, *to) if to else f"torch.cuda.{cast(own).rpartition('.')[2]}"
    training.initialize_megatron = functools.partial(initialize_megatron, True, skip_dependency_compilation=True)
    training.set_jit_fusion_options = training.warmup_training_kernels = training.report_memory = nothing
    optimizer.get_grad_norm_fp32 = lambda *_, **__: 1.0  # no gradient is clipped
    runpy.run_path(str(RESUME / "engine.py"))["use_fused_adam"]()


def start(job: dict[str, Any]) -> None:
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), CUDA_DEVICE_MAX_CONNECTIONS="1")
    pretend_cuda()
    sys.argv = ["pretrain", *RUN.split(), *job["flags"]]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(FinishedError):
        args = parse_and_validate_args()
        set_run_config(config := pretrain_cfg_container_from_args(args, model_config_from_args(args)))
        pretrain(config, None, ModelType.encoder_or_decoder, None, callbacks=[Job(job)], next_train_iterator=print)
        raise ValueError("Megatron-LM left without training")


def main(batch: Path) -> None:
    parser, failures = argparse.ArgumentParser(allow_abbrev=False), {}
    for name, flag in SIZES.items():
        parser.add_argument(f"--{flag}-parallel-size", dest=name, type=int, default=None if name == "etp" else 1)
    for at, job in enumerate(json.loads(batch.read_text())):
        sizes = parser.parse_known_args(job["flags"])[0]
        try:
            cpu.run_ranks(functools.partial(start, job), sizes.tp, sizes.pp, sizes.ep, sizes.etp or sizes.tp)
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            failures[at] = str(error)[-3000:]
    batch.write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[-1]))
