"""What a load directory holds beside the weights, and the flags to give, if Megatron-LM is to resume from it."""

from collections.abc import Mapping

from ....containers.torch import torch_layout
from ....families.common.frameworks import Fields
from ....model.checkpoint import MASTER, Run
from ....tensors import DType, Tensor
from ...load_line import for_file, for_shell
from .. import names
from ..grid import optimizer_processes
from ..settings import flags
from ..target import Target
from ..torch_dist import RESHARDABLE
from . import buffers
from .carried import OPERATIONS, SAMPLES, SCHEDULE

SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
SPLIT = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "hybrid_layer_pattern")
EXPERT_SIZES = ("expert_model_parallel_size", "expert_tensor_parallel_size")


def args_of(run: Run) -> Fields:
    """The buckets' fields say how rank files are laid out here."""
    own = {"optimizer": "adam", "use_distributed_optimizer": True, "no_save_optim": False, "overlap_grad_reduce": False}
    return run.settings | own | {name: run.progress[name] for name in SAMPLES}


def common_state(run: Run, target: Target, has_rank_files: bool) -> Fields:
    """Every optimizer gets every group, since Megatron-LM picks those that it needs."""
    entries = []
    for number in range(len(optimizer_processes(target.layout))):
        groups = [group | {"is_expert_parallel": bool(number)} for group in run.progress["param_groups"]]
        entry: Fields = {"optimizer": {"param_groups": groups}}
        entry |= {"grad_scaler": scaler} if (scaler := run.progress["grad_scaler"]) else {}
        entries.append(entry | ({} if has_rank_files else {"param_state_sharding_type": RESHARDABLE}))
    chain = entries if has_rank_files else dict(enumerate(entries))
    common = {name: run.progress[name] for name in ("iteration", OPERATIONS, SCHEDULE)}
    return common | {"optimizer": chain if entries[1:] else entries[0]}


def flat_buffers(
    target: Target, process: int, weights: Mapping[str, Tensor], state: Mapping[str, Mapping[str, Tensor]]
) -> object:
    """The content of a rank's optimizer file, from its slices. Only the first data-parallel ranks have one."""
    counts, alone = optimizer_processes(target.layout), buffers.shared(target.model, target.layout.pp)
    entries: list[dict[int | str, object] | None] = [
        {"buckets_coalesced": True} if process < count else None for count in counts
    ]
    for (number, dtype), parameters in buffers.by_buffer(weights, len(counts) > 1).items():
        if entry := entries[number]:
            starts, _ = buffers.places(parameters, alone)
            flat = {kind: buffers.joined(own, starts) for kind, own in state.items()}
            # Core 0.21 looks up the word, and earlier releases the dtypes of the weights and of their gradients.
            pairs = [(*map(torch_layout.dtype_global, (dtype, grads)),) for grads in (DType.F32, dtype)]
            keys = (f"param_torch:{dtype.torch_name}", *pairs)
            entry[len(entry) - 1] = dict.fromkeys(keys, flat | {"numel_unpadded": flat[MASTER].count})
    return (entries if entries[1:] else entries[0]) if any(entries) else None


def how_to_resume(target: Target, args: Fields) -> str:
    has_rank_files, experts = args["ckpt_format"] == "torch", target.facts.num_experts
    named = ["ckpt_format", *SIZES, *SPLIT, *EXPERT_SIZES * bool(experts), "make_vocab_size_divisible_by"]
    named += ["padded_vocab_size"] * target.checkpoint.vocab_is_padded + ["transformer_impl"] * has_rank_files
    line = ["--use-distributed-optimizer", "--no-load-rng"]
    line += [flags.spelled(name, args[name]) for name in named if args.get(name)]
    line += ["--sequence-parallel"] * (bool(experts) and target.layout.tp > 1)
    without = ["--finetune", "--no-load-optim"]
    if not has_rank_files:
        line.append("--dist-ckpt-optim-fully-reshardable")
    else:
        line += [f"--{'' if buffers.is_grouped(args) else 'no-'}moe-grouped-gemm"] * bool(experts)
        without += ["virtual stages"] * (target.layout.pp > 1) + ["--overlap-grad-reduce"] * _has_gaps(target)
    return (
        f"Megatron-LM with the run's own flags and global batch size, without {', '.join(without[:-1])} "
        f"or {without[-1]}, and with --load {for_shell()} {for_file(line)}"
    )


def _has_gaps(target: Target) -> bool:
    """Without any, a flat buffer is the same for every size of bucket. Only the first stage has several."""
    stage = target.stages[0]
    shares = (
        (placed, target.layout.tp if placed.bound.expert is None else target.etp)
        for placed in stage.shared + stage.experts[0]
    )
    return any(
        placed.bound.partition.shard(placed.tensor, 0, ranks).count % buffers.ALIGNMENT
        for placed, ranks in shares
        if names.is_parameter(placed.bound.name)
    )
