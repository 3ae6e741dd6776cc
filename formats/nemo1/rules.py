"""For each tensor of each type of model: how it is cut over ranks, and which pipeline stages hold it.

Whole names are matched, since `pooler.dense` is a copy although `self_attention.dense` is cut.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...errors import BadInputError, some
from ...model import Layout
from ...model.partition import COLUMNS, COPY, ROWS, Partition
from ...tensors import Tensor
from .model import SIDES, NemoModel, Section

EXTRA_STATE = "._extra_state"
CLASSIC = "model.language_model."
BOTH = "enc_dec_model."
LAYER = re.compile(r"(\d+)\.(.+)")
EXPERT = re.compile(r"(?<=^mlp\.)experts\.\d+\.")
CLASSIC_NORMS = re.compile(r"input_layernorm|post_(inter_)?attention_(layernorm|normformer_norm)")
MCORE_NORMS = re.compile(r"(input|pre_mlp|self_attention\.[qk])_layernorm")
MCORE_LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
RANK_NORM = "mlp.normalization"


class NemoStack(NamedTuple):
    prefix: str  # up to the layer's number
    side: str = ""


@dataclass(frozen=True)
class Placement:
    """`stage` is among the stages of `side`. `shape` is that of the whole tensor, as far as the config gives it."""

    partition: Partition = COPY
    stage: Literal["first", "last", "every"] = "last"
    side: str = ""
    is_vocabulary: bool = False
    shape: tuple[int, ...] | None = None


class Rules:
    def __init__(self, model: NemoModel) -> None:
        self.model = model
        self.stacks, self.embedding, self.tied_head, self._outside = _declare(model)

    def split(self, name: str) -> tuple[NemoStack, int, str] | None:
        """The stack, the layer and the rest of a name within a layer."""
        for stack in self.stacks:
            if name.startswith(stack.prefix) and (match := LAYER.fullmatch(name, len(stack.prefix))):
                return stack, int(match[1]), match[2]
        return None

    def find(self, name: str) -> Placement | None:
        """An entry of extra state goes where its module's weight does."""
        if name.endswith(EXTRA_STATE):
            return Placement() if self.split(name) else self.find(name.removesuffix(EXTRA_STATE) + ".weight")
        if not (within := self.split(name)):
            return self._outside.get(name) or self._outside.get(re.sub(r"\.(weight|bias)$", ".*", name))
        stack, _, rest = within
        module, _, parameter = rest.rpartition(".")
        if self.model.is_mcore:
            return _mcore_layer(module, parameter, self.model.top)
        return _classic_layer(module, parameter, self.model, stack.side)

    def __getitem__(self, name: str) -> Placement:
        self.require([name], "The checkpoint")
        return self.find(name) or Placement()

    def require(self, names: Collection[str], where: str) -> None:
        if unknown := [name for name in names if not self.find(name)]:
            kind = f"{'Megatron-Core ' if self.model.is_mcore else ''}{self.model.kind}"
            raise BadInputError(
                f"{where} holds {some(unknown)}, for which a {kind} model with this config has no rule. "
                "ckptflow does not guess how a tensor is cut over ranks."
            )

    def stages(self, side: str, layout: Layout) -> range:
        if not side or layout.pp == 1:
            return range(layout.pp)
        split = layout.pp_split_rank or 0
        return range(split) if side == "encoder" else range(split, layout.pp)

    def layer_counts(self, names: Collection[str]) -> dict[NemoStack, int]:
        found = [within[:2] for within in map(self.split, names) if within]
        return {stack: len({layer for own, layer in found if own == stack}) for stack in self.stacks}

    def check(self, tensors: Mapping[str, Tensor], where: str) -> None:
        """That the whole tensors are those of the model that the config describes."""
        if missing := [name for name in self._needed(tensors) if name not in tensors]:
            raise BadInputError(f"{where} lacks {some(missing)}, which its config calls for.")
        for name, tensor in tensors.items():
            if (shape := self[name].shape) and tensor.shape != shape:
                raise BadInputError(
                    f"{name} has the shape {list(tensor.shape)} over all ranks of {where}, but the config calls for "
                    f"{list(shape)}. Check that no rank is missing, and that the config belongs to these weights."
                )

    def _needed(self, names: Collection[str]) -> list[str]:
        model, needed = self.model, [self.embedding]
        if not model.has_tied_head:
            needed += [name for name in self._outside if name.endswith(("output_layer.weight", "tokens_head.weight"))]
        if model.kind == "retro":  # its layers differ from one another
            return needed
        for stack, count in self.layer_counts(names).items():
            section = model.section(stack.side)
            if count != section.size("num_layers"):
                raise BadInputError(
                    f"The NeMo config has {section.prefix}num_layers = {section.size('num_layers')}, "
                    f"but there are {count} layers under {stack.prefix}"
                )
            rests = {within[2] for within in map(self.split, names) if within and within[0] == stack}
            if section.get("num_moe_experts", 1) > 1:  # only some layers have experts
                rests = {rest for rest in rests if not rest.startswith("mlp.")}
            needed += [f"{stack.prefix}{layer}.{rest}" for layer in range(count) for rest in sorted(rests)]
            if section.get("transformer_block_type", "pre_ln") != "post_ln":
                needed.append(stack.prefix.removesuffix("layers.") + "final_layernorm.weight")
        return needed


def _declare(model: NemoModel) -> tuple[list[NemoStack], str, str | None, dict[str, Placement]]:
    """The stacks, the embedding, the name of its duplicate on the last stage, and the rules outside the layers."""
    first, last, every = Placement(stage="first"), Placement(), Placement(stage="every")
    table, head = Placement(ROWS, "first", is_vocabulary=True), Placement(ROWS, is_vocabulary=True)
    if model.has_two_stacks:
        return _declare_two_stacks(model, head)
    if model.kind == "retro":
        parts = ("encoder", "pre_decoder", "post_decoder")
        embedding = "model.encoder_embedding.word_embeddings.weight"
        outside = {embedding: table, "model.tokens_head.bias": head}
        outside["model.encoder_embedding.position_embeddings.weight"] = first
        for part in parts:
            outside |= {f"model.{part}.model.final_layernorm.*": last, f"model.{part}.rotary_pos_emb.inv_freq": last}
        return [NemoStack(f"model.{part}.model.layers.") for part in parts], embedding, None, outside

    root, stack = ("model.", "model.decoder.") if model.is_mcore else (CLASSIC, f"{CLASSIC}encoder.")
    embedding = f"{root}embedding.word_embeddings.weight"
    head_name = "model.word_embeddings.weight" if model.has_tied_head and not model.is_mcore else None
    head_name = head_name or f"{root}output_layer.weight"
    outside = {embedding: table, head_name: head, f"{stack}final_layernorm.*": last}
    outside[f"{root}embedding.position_embeddings.weight"] = first
    outside[f"{root}rotary_pos_emb.inv_freq"] = every
    if model.kind == "bert":
        outside |= {f"{root}embedding.tokentype_embeddings.weight": first, "model.lm_head.bias": head}
        modules = (f"{root}pooler.dense", "model.binary_head", "model.lm_head.dense", "model.lm_head.layernorm")
        outside |= {f"{module}.*": last for module in modules}
    return [NemoStack(f"{stack}layers.")], embedding, head_name if model.has_tied_head else None, outside


def _declare_two_stacks(
    model: NemoModel, head: Placement
) -> tuple[list[NemoStack], str, str | None, dict[str, Placement]]:
    relative = "relative_position_embedding.relative_position_embedding.weight"
    head_name = f"{BOTH}word_embeddings.weight" if model.has_tied_head else f"{BOTH}tokens_head.weight"
    outside = {head_name: head, f"{BOTH}tokens_head.bias": head}
    outside[f"{BOTH}decoder_cross_attention_{relative}"] = Placement(stage="every", side="decoder")
    for side in SIDES:
        outside[f"{BOTH}{side}_embedding.word_embeddings.weight"] = Placement(ROWS, "first", side, is_vocabulary=True)
        outside[f"{BOTH}{side}_embedding.position_embeddings.weight"] = Placement(stage="first", side=side)
        outside[f"{BOTH}{side}_{relative}"] = Placement(stage="every", side=side)
        outside[f"{BOTH}{BOTH}{side}.model.final_layernorm.*"] = Placement(side=side)
    stacks = [NemoStack(f"{BOTH}{BOTH}{side}.model.layers.", side) for side in SIDES]
    embedding = f"{BOTH}encoder_embedding.word_embeddings.weight"
    return stacks, embedding, head_name if model.has_tied_head else None, outside


def _linear(partition: Partition, parameter: str, shape: tuple[int, int]) -> Placement | None:
    """The bias of a matrix that is cut by columns is added once, after the ranks' results are summed."""
    if parameter == "bias":
        return Placement(COPY if partition == COLUMNS else partition, shape=shape[:1])
    return Placement(partition, shape=shape) if parameter == "weight" else None


def _classic_layer(module: str, parameter: str, model: NemoModel, side: str) -> Placement | None:
    section, is_legacy = model.section(side), model.is_legacy(side)
    if parameter == "head_scale_tensor" and module in ("self_attention", "inter_attention"):
        return Placement(COLUMNS)
    if CLASSIC_NORMS.fullmatch(module) or module == RANK_NORM:
        return Placement(ROWS if module == RANK_NORM else COPY) if parameter in ("weight", "bias") else None
    hidden, width = section.size("hidden_size"), section.get("ffn_hidden_size", 0) or 4 * section.size("hidden_size")
    heads = section.size("num_attention_heads") * section.head_size
    halves = 2 if section.activation.startswith("fast-") else 1
    linears = {
        "self_attention.query_key_value": (Partition(0, (1,) * (3 if is_legacy else 1)), (3 * heads, hidden)),
        "inter_attention.key_value": (Partition(0, (1,) * (2 if is_legacy else 1)), (2 * heads, hidden)),
        "inter_attention.query": (ROWS, (heads, hidden)),
        "self_attention.dense": (COLUMNS, (hidden, heads)),
        "inter_attention.dense": (COLUMNS, (hidden, heads)),
        "mlp.dense_h_to_4h": (Partition(0, (1,) * halves), (halves * width, hidden)),
        "mlp.dense_h_to_4h_2": (ROWS, (width, hidden)),
        "mlp.dense_4h_to_h": (COLUMNS, (hidden, width)),
        "mlp.router": (COLUMNS, (section.get("num_moe_experts", 1), hidden)),
    }
    module = module.replace(".cross_attention.", ".") if model.kind == "retro" else EXPERT.sub("", module)
    return _linear(linears[module][0], parameter, linears[module][1]) if module in linears else None


def _mcore_layer(module: str, parameter: str, section: Section) -> Placement | None:
    is_fused_norm = module in MCORE_LINEARS[::2] and parameter in ("layer_norm_weight", "layer_norm_bias")
    if is_fused_norm or (MCORE_NORMS.fullmatch(module) and parameter in ("weight", "bias")):
        return Placement()
    hidden, width = section.size("hidden_size"), section.get("ffn_hidden_size", 0) or 4 * section.size("hidden_size")
    heads, halves = section.size("num_attention_heads"), 2 if section.activation.endswith("glu") else 1
    fused = (heads + 2 * (section.get("num_query_groups", 0) or heads)) * section.head_size
    partitions = (ROWS, COLUMNS, Partition(0, (1,) * halves), COLUMNS)
    shapes = ((fused, hidden), (hidden, heads * section.head_size), (halves * width, hidden), (hidden, width))
    if module not in MCORE_LINEARS:
        return None
    return _linear(partitions[MCORE_LINEARS.index(module)], parameter, shapes[MCORE_LINEARS.index(module)])
