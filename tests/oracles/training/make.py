"""Trains tiny models for two steps on a CPU, and lets each library save them.

    python make.py OUT [CASE ...]

A case gets `checkpoint/`, and in `hf/` its live weights as the library gathers them and `save_pretrained` writes them.
A ZeRO case also gets `master.safetensors`, from DeepSpeed's own merger, and a LoRA case `base/`. Each forks its ranks.
"""

import argparse
import json
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import save_file
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from transformers import Trainer

STEPS, RATE = 2, 0.01
LLAMA = dict(
    model_type="llama", vocab_size=67, hidden_size=21, intermediate_size=37, num_hidden_layers=2,
    num_attention_heads=3, num_key_value_heads=1, head_dim=6, max_position_embeddings=64, tie_word_embeddings=False,
)  # fmt: skip
TIED = LLAMA | dict(tie_word_embeddings=True)
MIXTRAL = LLAMA | dict(model_type="mixtral", num_local_experts=3, num_experts_per_tok=2)
QWEN3 = TIED | dict(model_type="qwen3", hidden_size=20, num_attention_heads=4, num_key_value_heads=2, rope_theta=1e6)
# Of no family, and with a buffer that is saved.
GLM = LLAMA | dict(
    model_type="glm4_moe", head_dim=8, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=5,
    first_k_dense_replace=1,
)  # fmt: skip
LORA = dict(r=3, lora_alpha=7, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


@dataclass
class Case:
    save: Callable
    config: dict
    world: int
    dtype: torch.dtype = torch.float32
    lora: dict | None = None
    options: dict = field(default_factory=dict)


class ClientState:
    """A class of the training script's, which no reader has."""

    def __init__(self):
        self.seen, self.best = {1, 2}, torch.ones(2)


def build(case):
    """The same model on every rank. No two of its tensors are equal."""
    torch.manual_seed(case.world)
    config = transformers.AutoConfig.for_model(**case.config, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=case.dtype, attn_implementation="eager", experts_implementation="eager"
    ).to(case.dtype)
    model.config.architectures = [type(model).__name__]
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    if not case.lora:
        return model
    model.name_or_path = model.config.name_or_path = str(Path("base").resolve())
    return peft.get_peft_model(model, peft.LoraConfig(**case.lora, init_lora_weights=False))


def batches(case):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(case.config["vocab_size"], (STEPS, 2, 12), generator=generator)


def write_hf(case, weights):
    if dist.get_rank() == 0:
        model = build(case)
        for name, tensor in model.state_dict(keep_vars=True).items():  # DeepSpeed keeps some in float32
            tensor.data = tensor.data.to(weights.get(name, tensor).dtype)
        model.load_state_dict(weights, strict=not case.lora)
        with mock.patch.object(dist, "is_initialized", return_value=False):  # it would wait for the other ranks
            (model.merge_and_unload() if case.lora else model).save_pretrained("hf")


def gather(model):
    return states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))


def sharded(case):
    """A model after its steps, with its optimizer and scheduler. `mesh` of None leaves FSDP 1 without one."""
    model, shape = build(case), case.options.get("mesh", (case.world,))
    mesh = shape and init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    if case.options.get("fsdp1"):
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([type(layers[0])]), device_mesh=mesh,
            device_id=torch.device("cpu"), use_orig_params=True,
        )  # fmt: skip
    else:

        def first_even_axis(parameter):
            return Shard(next((axis for axis, size in enumerate(parameter.shape) if size % shape[-1] == 0), 0))

        for module in [*layers, model]:
            fsdp.fully_shard(module, mesh=mesh, shard_placement_fn=first_even_axis)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=RATE, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    for ids in batches(case):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, optimizer, scheduler


def save_dcp(case):
    model, optimizer, _ = sharded(case)
    weights, moments = states.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": torch.tensor(STEPS)}, checkpoint_id="checkpoint")
    write_hf(case, gather(model))


def own_shards(model):
    if not isinstance(model, fsdp.FullyShardedDataParallel):
        return model.state_dict()
    with model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def save_verl(case):
    """torch writes the files, under the names that verl gives them."""
    model, optimizer, scheduler = sharded(case)
    (actor := Path(f"checkpoint/global_step_{STEPS}/actor")).mkdir(parents=True, exist_ok=True)
    extra = dict(lr_scheduler=scheduler.state_dict(), rng=dict(cpu=torch.get_rng_state()))
    for kind, value in dict(model=own_shards(model), optim=optimizer.state_dict(), extra_state=extra).items():
        torch.save(value, actor / f"{kind}_world_size_{case.world}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        model.config.save_pretrained(actor / "huggingface")
        Path("checkpoint/latest_checkpointed_iteration.txt").write_text(str(STEPS))
        if case.lora:
            settings = {name: case.lora[name] for name in ("r", "lora_alpha", "task_type")}
            (actor / "lora_train_meta.json").write_text(json.dumps(settings))
    write_hf(case, gather(model))


def save_rank_files(case):
    """As accelerate does with use_dcp=False."""
    model, *_ = sharded(case)
    Path("checkpoint").mkdir(exist_ok=True)
    torch.save(own_shards(model), f"checkpoint/pytorch_model_fsdp_0_rank{dist.get_rank()}.bin")
    write_hf(case, gather(model))


class FsdpTrainer(Trainer):
    def create_accelerator_and_postprocess(self):
        """accelerate chooses FSDP only on a GPU."""
        super().create_accelerator_and_postprocess()
        self.accelerator.state.distributed_type = DistributedType.FSDP
        self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=False,
        )  # fmt: skip
        self.is_fsdp_enabled = True


def save_trainer(case):
    arguments = transformers.TrainingArguments(
        "checkpoint", use_cpu=True, ddp_backend="gloo", max_steps=STEPS, save_steps=1, learning_rate=RATE,
        per_device_train_batch_size=2, optim="adamw_torch", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    rows = torch.randint(case.config["vocab_size"], (2 * STEPS * case.world, 12))
    trainer = FsdpTrainer(build(case), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    if case.lora and dist.get_rank() == 0:
        trainer.model.peft_config["default"].save_pretrained(".")
    write_hf(case, gather(trainer.model))


def save_zero(case):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
    deepspeed.init_distributed("gloo")
    zero, model = case.options["zero"], build(case)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not any(part in name for part in case.options.get("frozen", ()))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[each for each in trained if (each.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    config = dict(train_micro_batch_size_per_gpu=2, zero_optimization=dict(reduce_bucket_size=100_000) | zero)
    config |= dict(bf16=dict(enabled=case.dtype == BF16), fp16=dict(enabled=case.dtype == F16, loss_scale=1))
    optimizer = torch.optim.AdamW([dict(params=group) for group in groups if group], lr=RATE)
    with mock.patch.object(type(deepspeed.get_accelerator()), "is_fp16_supported", return_value=True):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for ids in batches(case):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        client_state = dict(mine=ClientState(), arguments=argparse.Namespace(path=Path("data")))
        engine.save_checkpoint("checkpoint", client_state=client_state, exclude_frozen_parameters=bool(case.lora))
    assert engine.skipped_steps == 0
    write_hf(case, engine._zero3_consolidated_16bit_state_dict() if zero["stage"] == 3 else engine.module_state_dict())
    if dist.get_rank() == 0:
        master = get_fp32_state_dict_from_zero_checkpoint("checkpoint")
        save_file({name: value.detach().clone() for name, value in master.items()}, "master.safetensors")
        if case.lora:
            model.peft_config["default"].save_pretrained("checkpoint")


def save_titan_qwen3(case):
    """Also saves torchtitan's logits, since only they show the rotary order."""
    for unused in ["datasets", "datasets.distributed", "torch.utils.tensorboard", "torchtitan.models.moe.kernels"]:
        sys.modules[unused] = mock.MagicMock()
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs, Qwen3StateDictAdapter

    sizes = case.config
    arguments = Qwen3ModelArgs(
        dim=sizes["hidden_size"], n_layers=sizes["num_hidden_layers"], n_heads=sizes["num_attention_heads"],
        n_kv_heads=sizes["num_key_value_heads"], vocab_size=sizes["vocab_size"], head_dim=sizes["head_dim"],
        hidden_dim=sizes["intermediate_size"], max_seq_len=64, enable_weight_tying=True,
    )  # fmt: skip
    adapter, model = Qwen3StateDictAdapter(arguments, None), Qwen3Model(arguments)
    model.output.weight = model.tok_embeddings.weight
    model.load_state_dict(adapter.from_hf(build(case).state_dict()))
    if dist.get_rank() == 0:
        save_file({"logits": model(torch.tensor([[5, 9, 17, 4, 33, 21, 8, 12]]))[0].detach()}, "logits.safetensors")
    fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (case.world,)))
    dcp.save(states.get_model_state_dict(model), checkpoint_id=f"checkpoint/step-{STEPS}")
    write_hf(case, build(case).state_dict())


F16, BF16 = torch.float16, torch.bfloat16
FSDP1, FROZEN = dict(fsdp1=True), ["embed_tokens", "0.mlp.up_proj", "1.input_layernorm"]
CASES = {
    "fsdp1-dcp": Case(save_dcp, TIED, 3, options=FSDP1 | dict(mesh=None)),
    "fsdp1-verl": Case(save_verl, LLAMA, 3, options=FSDP1),
    "fsdp1-rank-files": Case(save_rank_files, MIXTRAL, 4, options=FSDP1 | dict(mesh=None)),
    "replicated-dcp-fp16": Case(save_dcp, GLM, 4, F16, options=dict(mesh=(2, 2))),
    "replicated-verl": Case(save_verl, GLM, 4, BF16, options=dict(mesh=(2, 2))),
    "verl-lora": Case(save_verl, LLAMA, 3, lora=LORA | dict(modules_to_save=["lm_head"])),
    "trainer": Case(save_trainer, MIXTRAL, 3),
    "trainer-lora": Case(save_trainer, TIED, 2, lora=LORA),
    "zero1-bf16": Case(save_zero, TIED, 3, BF16, options=dict(zero=dict(stage=1), frozen=FROZEN)),
    "zero2-fp16": Case(save_zero, LLAMA, 5, F16, options=dict(zero=dict(stage=2, round_robin_gradients=True))),
    "zero3-fp16": Case(save_zero, TIED, 5, F16, options=dict(zero=dict(stage=3), frozen=FROZEN)),
    "zero3-experts": Case(save_zero, GLM, 3, BF16, options=dict(zero=dict(stage=3, sub_group_size=2000))),
    "zero3-one-rank": Case(save_zero, LLAMA, 1, options=dict(zero=dict(stage=3))),
    "zero3-lora": Case(save_zero, TIED, 2, lora=LORA, options=dict(zero=dict(stage=3))),
    "zero2-lora": Case(save_zero, TIED, 2, lora=LORA, options=dict(zero=dict(stage=2))),
    "torchtitan-qwen3": Case(save_titan_qwen3, QWEN3, 3),
}


def run_rank(case, folder, rank, port):
    os.chdir(folder)  # a distributed checkpoint records the path that it is given
    size = str(case.world)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, LOCAL_SIZE=size)
    torch.set_num_threads(1)
    if case.lora and rank == 0:
        build(replace(case, lora=None)).save_pretrained("base")
    dist.init_process_group("gloo")
    case.save(case)
    dist.barrier()


def make(out, *names):
    fork = multiprocessing.get_context("fork")
    for name in names or CASES:
        (folder := Path(out, name)).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        case = CASES[name]
        ranks = [fork.Process(target=run_rank, args=(case, folder, rank, port)) for rank in range(case.world)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit(f"{name} failed")


if __name__ == "__main__":
    make(*sys.argv[1:])
