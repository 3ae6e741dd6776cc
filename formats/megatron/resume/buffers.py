"""Where each parameter lies in the optimizer's flat buffers, which name none."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Model
from ....model.structure import PREDICTOR
from ....tensors import DType, Tensor, Zeros, concatenate
from ....tensors.operations.flat import flattened, unflattened
from ..names import is_parameter

ALIGNMENT = 64  # of each parameter within its bucket, in elements
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
NAME = re.compile(
    r"(?:decoder\.layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?:(?<=experts)\.(?P<expert>\d+)\.(?P<linear>linear_fc[12]))?"
    r"\.(?P<parameter>\w+)"
)
# As Core registers them. The norm of `linear_qkv` is a module of its own only in local layers.
MODULES = (
    *("embedding.word_embeddings", "embedding.position_embeddings", "input_layernorm"),
    *(
        f"self_attention.{name}"
        for name in ("core_attention", "linear_proj", "linear_qkv", "q_layernorm", "k_layernorm")
    ),
    *("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2", "mlp.router", "mlp.experts", "mlp.shared_experts"),
    *("mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2", "decoder.final_layernorm", "output_layer"),
)
PARAMETERS = ("layer_norm_weight", "layer_norm_bias", "weight", "bias", "gate_weight", "softmax_offset", "expert_bias")
LOCAL_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
ROUTED = re.compile(r"(?:^|\.)mlp\.experts\.")
FLOATS = {dtype.torch_name: dtype for dtype in (DType.BF16, DType.F16, DType.F32)}

Tensors = Mapping[str, Tensor]


def is_local(args: Fields) -> bool:
    return args.get("transformer_impl") == "local"


def is_grouped(args: Fields) -> bool:
    return bool(args.get("moe_grouped_gemm")) and not is_local(args)


def spelled(name: str, args: Fields) -> str:
    """Transformer Engine's name, as the run's own layers have it."""
    for fused, apart in LOCAL_NORMS.items() if is_local(args) else ():
        name = name.replace(fused, apart)
    return name


def position(name: str, args: Fields) -> tuple[Any, ...]:
    """Sorts the tensors of a model as Core does. `name` has Transformer Engine's spelling, and `experts.N`."""
    found = NAME.fullmatch(spelled(name, args))
    if not (found and found["module"] in MODULES and found["parameter"] in PARAMETERS):
        raise BadInputError(
            f"ckptflow does not know the place of {name} in the optimizer's flat buffers, so it can move such a run "
            "only to --to megatron, and only from rank files or a save with --dist-ckpt-optim-fully-reshardable."
        )
    module, expert = MODULES.index(found["module"]), (int(found["expert"] or 0), found["linear"] or "")
    layer = (1, int(found["layer"])) if found["layer"] else (0 if name.startswith("embedding.") else 2, 0)
    return layer, module, expert[::-1] if is_grouped(args) else expert, PARAMETERS.index(found["parameter"])


def shared(model: Model, pp: int) -> tuple[str, ...]:
    """The tables that two stages hold. Each is alone in its bucket."""
    tied = (EMBEDDING, HEAD) if model.facts.tie_word_embeddings else (EMBEDDING,) * (PREDICTOR in model.components)
    return tied if pp > 1 else ()


def by_buffer(tensors: Tensors, is_chained: bool) -> dict[tuple[int, DType], dict[str, Tensor]]:
    """The parameters of one virtual stage, by the number of their optimizer and their dtype."""
    buffers: dict[tuple[int, DType], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if is_parameter(name):
            buffers.setdefault((int(is_chained and bool(ROUTED.search(name))), tensor.dtype), {})[name] = tensor
    return buffers


def places(
    parameters: Tensors, alone: tuple[str, ...], sizes: Iterable[float] = ()
) -> tuple[dict[str, int], list[int]]:
    """Where each parameter starts once the buckets lie end to end, and the buckets' lengths.

    A bucket ends with the parameter that brings it to its entry in `sizes`.
    """
    starts, lengths, start, used = {}, list[int](), 0, 0
    limit = next(limits := iter(sizes), float("inf"))

    def close() -> None:
        nonlocal start, used, limit
        lengths.append(used)
        start, used, limit = start + used, 0, next(limits, float("inf"))

    for name in reversed([*parameters]):
        used += -used % ALIGNMENT
        if name in alone and used:
            close()
        starts[name] = start + used
        used += parameters[name].count
        if name in alone or used >= limit:
            close()
    return starts, lengths + [used] * bool(used)


def taken_apart(buffer: Tensor, parameters: Tensors, starts: Mapping[str, int]) -> dict[str, Tensor]:
    return {
        name: unflattened(buffer.slice(0, starts[name], starts[name] + like.count), like.shape)
        for name, like in parameters.items()
    }


def joined(state: Tensors, starts: Mapping[str, int]) -> Tensor:
    parts, stop = [], 0
    for name, start in starts.items():
        parts += [Zeros(DType.F32, (start - stop,)), flattened(state[name])]
        stop = start + state[name].count
    return concatenate(parts)


def dtype_in(key: str) -> DType:
    """Of the weights, in any spelling of a buffer's key."""
    if not (dtype := FLOATS.get(found[1] if (found := re.search(r"torch[.:](\w+)", key)) else "")):
        raise BadInputError(
            f"The optimizer has a buffer for {key:.80}, and --optimizer moves no FP8 or FP4 parameters."
        )
    return dtype


def unproved(where: object, cause: str) -> BadInputError:
    return BadInputError(
        f"The layout of the optimizer's flat buffers in {where} cannot be proved: {cause}. Parameters may have been "
        "frozen, or built by modules of the run's own. Save with --dist-ckpt-optim-fully-reshardable."
    )
