"""What reading a run has in common for all forms: its settings, its counters, and its state by role."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....containers.torch import torch_save
from ....containers.torch.pickle_reader import fields_of
from ....errors import BadInputError, some
from ....families.common.frameworks import Fields
from ....model import Checkpoint, Copy, Dropped, Layout, Role
from ....model.checkpoint import STATE_KINDS, Run
from ....storage import Folder
from ....tensors import DType, Tensor
from .. import names
from ..directory import TRAIN_STATE, counter
from ..grid import optimizer_processes
from ..settings import saved
from ..source import WEIGHTS_ONLY
from . import buffers

SAMPLES = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
SCHEDULE, OPERATIONS = "opt_param_scheduler", "num_floating_point_operations_so_far"
RANDOM_STATE_RULE = "RNG or rerun state, which belongs to the ranks that saved it"
# Megatron-LM compares the first three with its flags. The last decides the names and order in rank files.
HANDED_ON = ("global_batch_size", "data_parallel_random_init", "add_position_embedding", "transformer_impl")
REFUSED = {
    "use_precision_aware_optimizer": "a precision-aware optimizer",
    "fp8_param_gather": "FP8 parameters",
    "fp4_param_gather": "FP4 parameters",
    "moe_mlp_glu_interleave_size": "interleaved gates",
    "moe_shared_expert_glu_interleave_size": "interleaved gates",
    "use_megatron_fsdp": "Megatron's FSDP",
    "use_torch_fsdp2": "torch's FSDP",
}
NOT_DISTRIBUTED = "The run did not have --use-distributed-optimizer, and --optimizer moves the state of no other."

State = Mapping[str, Checkpoint]  # by kind, each under the names of the stored weights


def require_distributed_adam(args: Fields) -> None:
    if (name := args.get("optimizer", "adam")) != "adam":
        raise BadInputError(f"The run's optimizer is {name!r:.40}, and --optimizer moves only Adam's state.")
    if not args.get("use_distributed_optimizer", True):
        raise BadInputError(NOT_DISTRIBUTED)
    if flag := next(filter(args.get, REFUSED), None):
        raise BadInputError(f"The run has {REFUSED[flag]} ({flag}), and --optimizer cannot move such a run.")
    if args.get("fp8") and args.get("fp8_recipe", "delayed") == "delayed":
        raise BadInputError("The run has FP8 with delayed scaling (fp8), whose history --optimizer cannot move.")


def entries_of(optimizer: Any) -> list[Fields]:
    """One for each optimizer of a chain."""
    is_numbered = isinstance(optimizer, dict) and optimizer and all(type(key) is int for key in optimizer)
    entries = [*optimizer.values()] if is_numbered else optimizer if isinstance(optimizer, list) else [optimizer]
    return [entry if isinstance(entry, dict) else {} for entry in entries]


def require_chain(entries: Sequence[object], layout: Layout) -> None:
    if len(entries) != (count := len(optimizer_processes(layout))):
        raise BadInputError(
            f"The run has {len(entries)} chained optimizers where its layout calls for {count}, as under "
            "--overlap-param-gather-with-optimizer-step. The layout of their flat buffers cannot be proved."
        )


def same_sizes(layout: Layout) -> str:
    experts = f", EP {layout.ep}, ETP {layout.etp}" if layout.etp else ""
    return f"any DP, but only TP {layout.tp}, PP {layout.pp}{experts}"


def with_run(
    checkpoint: Checkpoint[Role], weights: Checkpoint, state: State, progress: Fields, args: Fields
) -> Checkpoint[Role]:
    """`weights` are those of `checkpoint`, as they are stored."""
    copies = [
        Copy(f"{kind} of {copy.name}", copy.where, copy.kept, copy.other)
        for kind in STATE_KINDS
        for copy in dict.fromkeys((*state[kind].copies, *_tied_copies(checkpoint, state[kind])))
        if copy.kept != copy.other
    ]
    settings = {name: args[name] for name in HANDED_ON if isinstance(args.get(name), int | str)}
    run = Run(
        {kind: _by_role(checkpoint, weights, kind, state[kind].tensors) for kind in STATE_KINDS}, progress, settings
    )
    dropped = [item for item in checkpoint.dropped if item.rule != names.TRAINING_STATE_RULE]
    left = (item.name for item in checkpoint.dropped if item.rule == names.TRAINING_STATE_RULE)
    dropped += [Dropped(name, RANDOM_STATE_RULE) for name in left if name.startswith(("rng_state", "rerun_state"))]
    warnings = tuple(text for text in checkpoint.warnings if text != WEIGHTS_ONLY)
    return replace(checkpoint, run=run, copies=(*checkpoint.copies, *copies), dropped=tuple(dropped), warnings=warnings)


def progress_of(iteration: Folder, common: Fields, entries: Iterable[Fields]) -> Fields:
    """As in Megatron-LM, train_state.pt overrules the rest."""
    args, entries = fields_of(common.get("args")), list(entries)
    counters = {"iteration": common.get("iteration"), **{name: args.get(name, 0) for name in SAMPLES}}
    if file := iteration.find(TRAIN_STATE):
        content = torch_save.read(iteration.storage, file)
        counters = {name: counter(iteration, file, content, name.replace("iteration", "step")) for name in counters}
    elif SAMPLES[0] not in args:
        raise BadInputError(f"{iteration} lacks {TRAIN_STATE}, which says how many samples the run has consumed.")
    if wrong := [name for name, count in counters.items() if type(count) is not int or not 0 <= count < 2**63]:
        raise BadInputError(f"{iteration} states no {some(wrong)}, so its run cannot resume.")
    if not isinstance(schedule := common.get(SCHEDULE) or common.get("lr_scheduler"), dict):
        raise BadInputError(f"{iteration} holds no {SCHEDULE}, so its run cannot resume.")
    operations = common.get(OPERATIONS)
    scaler = next((entry["grad_scaler"] for entry in entries if entry.get("grad_scaler")), None)
    try:
        groups = [saved.plain(_inner(entry).get("param_groups")) for entry in entries]
        settings = {SCHEDULE: saved.plain(schedule), "grad_scaler": saved.plain(scaler)}
    except TypeError as error:
        raise BadInputError(f"The optimizer's settings in {iteration} cannot be carried: {error}.") from None
    # A long run counts more operations than 64 bits hold.
    operations = float(operations) if isinstance(operations, int | float) and abs(operations) < 1e300 else 0.0
    return counters | settings | {OPERATIONS: operations, "param_groups": _groups(iteration, groups)}


def _inner(entry: Fields) -> Fields:
    return inner if isinstance(inner := entry.get("optimizer"), dict) else {}


def _groups(iteration: Folder, lists: list[Any]) -> list[Fields]:
    """Each group once, whichever ranks and optimizers have it. One that is empty on a rank has no step there."""
    groups = [group for own in lists if isinstance(own, list) for group in own if isinstance(group, dict)]
    if any(isinstance(value, Tensor) for group in groups for value in group.values()):
        raise BadInputError(f"The optimizer in {iteration} keeps its rate or step as a tensor, which cannot be moved.")
    steps = sorted({repr(group["step"]): group["step"] for group in groups if "step" in group}.values(), key=repr)
    if len(steps) != 1:
        cause = f"have taken different numbers of steps, {some(steps)}" if steps else "state no step"
        raise BadInputError(f"The optimizer's groups in {iteration} {cause}, so they cannot be dealt out anew.")
    alike = [group | {"is_expert_parallel": False, "step": steps[0]} for group in groups]
    once = {repr(sorted(group.items(), key=str)): group for group in alike}
    return [once[key] for key in sorted(once)]


def _tied_copies(checkpoint: Checkpoint[Role], state: Checkpoint) -> list[Copy]:
    kept, other = (state.tensors.get(name) for name in (buffers.EMBEDDING, buffers.HEAD))
    is_tied = checkpoint.known_model.facts.tie_word_embeddings
    return [Copy(buffers.EMBEDDING, "that of the tied head", kept, other)] if is_tied and kept and other else []


def _by_role(
    checkpoint: Checkpoint[Role], weights: Checkpoint, kind: str, state: Mapping[str, Tensor]
) -> dict[Role, Tensor]:
    stored = weights.tensors
    bounds = [bound for bound in weights.naming.bind(checkpoint.known_model, stored) if bound.name in stored]
    bounds = [bound for bound in bounds if names.is_parameter(bound.name)]
    if missing := [bound.name for bound in bounds if bound.name not in state]:
        raise BadInputError(
            f"The optimizer has no {kind} for {some(missing)}. --optimizer cannot move frozen parameters."
        )
    if spare := [name for name in state if name not in stored]:
        raise BadInputError(f"The optimizer has {kind} for {some(spare)}, which the checkpoint has no weights for.")
    for name, tensor in state.items():
        if (tensor.dtype, tensor.shape) != (DType.F32, stored[name].shape):
            raise BadInputError(
                f"The optimizer's {kind} of {name} is {tensor.dtype} {[*tensor.shape]}, and --optimizer needs "
                f"{DType.F32} {[*stored[name].shape]}."
            )
    return {role: tensor for bound in bounds for role, tensor in bound.separate(state[bound.name])}
