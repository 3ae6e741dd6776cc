"""One rank of Megatron-LM's own `pretrain`, stopped three steps after the checkpoint."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import digest
import engine
import recipe
import torch
from cpu import nothing
from megatron.core.distributed import DistributedDataParallel
from megatron.core.enums import ModelType
from megatron.core.extensions import transformer_engine_spec_provider
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_train_state, initialize_megatron, pretrain, training
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import set_run_config

STEPS_AFTER = 3


class Engine(LocalSpecProvider):
    """Core's own spec for Transformer Engine gets these modules, so the names are those of a GPU run."""

    def __init__(self, **_options: Any) -> None:
        super().__init__()

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return engine.NormThenLinear

    def layer_norm(self, *_args: Any, **_options: Any) -> type:
        return engine.Norm

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> functools.partial:
        sequential = super().grouped_mlp_modules(moe_use_grouped_gemm)
        return functools.partial(engine.GroupedExperts, **sequential.keywords) if moe_use_grouped_gemm else sequential


class FinishedError(Exception):
    """Leaves the training loop before it saves a last checkpoint."""


@dataclass
class Watcher(Callback):
    """Notes the state at the checkpoint, be it saved or loaded, and the steps after it."""

    vocab: int
    save_at: int | None = None
    weights_only: bool = False
    zero_moments: bool = False
    result: dict[str, Any] = field(default_factory=dict)

    def note_state(self, context: CallbackContext) -> None:
        state = get_train_state()
        self.result = {
            "iteration": state.iteration,
            "consumed_samples": state.consumed_train_samples,
            "scheduler_samples": context.scheduler.num_steps,
            "adam_steps": sorted({group.get("step", 0) for group in context.optimizer.param_groups if group["params"]}),
            "losses": [],
            "state": digest.hashes(context.model, None if self.weights_only else context.optimizer, self.vocab),
        }

    def on_train_start(self, context: CallbackContext) -> None:
        if self.save_at:
            return
        states = [state for part in context.optimizer.chained_optimizers for state in part.optimizer.state.values()]
        if not self.weights_only and not (states and get_train_state().iteration):
            raise ValueError("Megatron-LM loaded no optimizer state, and would start from iteration 0")
        for state in states if self.zero_moments else ():
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()
        self.note_state(context)

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.note_state(context)

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self.result:  # only the last stage has a loss
            self.result["losses"].append(float(context.loss_dict.get("lm loss", torch.nan)))
            if len(self.result["losses"]) == STEPS_AFTER:
                raise FinishedError


def prepare() -> None:
    engine.use_fused_adam()
    transformer_engine_spec_provider.TESpecProvider = Engine
    training.initialize_megatron = functools.partial(initialize_megatron, True, skip_dependency_compilation=True)
    training.set_jit_fusion_options = training.warmup_training_kernels = training.report_memory = nothing
    load = DistributedDataParallel.load_state_dict  # Megatron-LM tries again with strict=False
    DistributedDataParallel.load_state_dict = lambda model, state, strict=True: load(model, state, strict=True)


def run(flags: list[str], watcher: Watcher) -> None:
    def next_batch(_iteration: int, _previous: Any) -> Iterator[torch.Tensor] | list[Iterator[torch.Tensor]]:
        consumed, chunks = get_train_state().consumed_train_samples, args.virtual_pipeline_model_parallel_size
        iterators = [RerunDataIterator(recipe.micro_batches(consumed, watcher.vocab)) for _ in range(chunks or 1)]
        return iterators if chunks else iterators[0]

    prepare()
    sys.argv = ["pretrain", *flags]
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    step = functools.partial(recipe.forward_step, watcher.vocab)
    with contextlib.suppress(FinishedError):
        pretrain(config, None, ModelType.encoder_or_decoder, step, callbacks=[watcher], next_train_iterator=next_batch)
