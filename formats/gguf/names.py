"""Between a model's roles and the tensors that llama.cpp loads."""

from collections.abc import Iterator
from dataclasses import replace

from gguf import MODEL_TENSOR, TENSOR_NAMES

from ...families.common.hugging_face import by_name, by_role
from ...families.common.llama_cpp import Gguf
from ...families.common.registry import family, model_of
from ...model import Checkpoint, Facts, Model, Naming, Role, Rule
from ...model.blocks.latent_attention import LatentAttention
from ...model.rules import Offset
from ...model.structure import Place
from ...tensors import DType, Tensor, cast, concatenate
from ...tensors.operations.stacked import entries, stack

PARTS = {
    "embedding": {"tokens": "TOKEN_EMBD"},
    "head": {"norm": "OUTPUT_NORM", "tokens": "OUTPUT"},
    "attention": {"norm": "ATTN_NORM", "query": "ATTN_Q", "key": "ATTN_K", "value": "ATTN_V", "output": "ATTN_OUT"}
    | {"query_norm": "ATTN_Q_NORM", "key_norm": "ATTN_K_NORM", "output_norm": "ATTN_POST_NORM", "sinks": "ATTN_SINKS"},
    "mlp": {"norm": "FFN_NORM", "gate": "FFN_GATE", "up": "FFN_UP", "down": "FFN_DOWN", "output_norm": "FFN_POST_NORM"},
    "experts": {"norm": "FFN_NORM", "router": "FFN_GATE_INP", "router_bias": "FFN_EXP_PROBS_B"}
    | {part: f"FFN_{part.upper()}_EXP" for part in ("gate", "up", "down")}
    | {f"shared_{part}": f"FFN_{part.upper()}_SHEXP" for part in ("gate", "up", "down")},
}
LATENT = {"query_down": "ATTN_Q_A", "query_norm": "ATTN_Q_A_NORM", "query_up": "ATTN_Q_B"}
LATENT |= {"key_value_down": "ATTN_KV_A_MQA", "key_value_norm": "ATTN_KV_A_NORM", "key_value_up": "ATTN_KV_B"}
ROTARY_TABLES = ("ROPE_FREQS", "ROPE_FACTORS_LONG", "ROPE_FACTORS_SHORT")


def weight(member: str, layer: int | None = None) -> str:
    return TENSOR_NAMES[MODEL_TENSOR[member]].format(bid=layer) + ".weight"


def declared(model: Model) -> Gguf:
    own = family(model.family).gguf
    assert own
    return own


def _rules(model: Model, place: Place) -> list[Rule]:
    slot = place.block.slot
    parts = PARTS.get(slot, {}) | (LATENT if isinstance(place.block, LatentAttention) else {})
    usual = [Rule(slot, member, (part,), stacked=member.endswith("_EXP")) for part, member in parts.items()]

    def spelled(rule: Rule) -> Rule:
        name = TENSOR_NAMES[MODEL_TENSOR[rule.name]].format(bid="{layer}")
        is_shifted = model.facts.zero_centered_norm and rule.name.endswith("NORM")
        parameter = ".bias" if rule.parts == ("router_bias",) else ".{parameter}"
        return replace(rule, name=name + parameter, steps=(Offset(1),) if is_shifted else rule.steps)

    return [spelled(rule) for rule in (*declared(model).rules, *usual)]


RULES = Naming("GGUF", _rules)  # all but the halves of a latent attention's keys and values


def named(checkpoint: Checkpoint[Role]) -> Checkpoint:
    """Vectors and routers become float32."""
    wide = {
        role: cast(tensor, DType.F32, role.part)
        for role, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 1 or role.part == "router"
    }
    result = by_name(replace(checkpoint, tensors=checkpoint.tensors | wide, padding=()), RULES)
    facts, tensors = checkpoint.known_model.facts, result.tensors
    for joined, keys, values in _latent_names(facts):
        heads, unrotated = (
            tensors.pop(joined).split(0, facts.num_attention_heads),
            facts.head_dim - facts.qk_rope_head_dim,
        )
        tensors[keys] = stack([head.slice(0, 0, unrotated).transpose() for head in heads])
        tensors[values] = stack([head.slice(0, unrotated, head.shape[0]) for head in heads])
    return result


def export(checkpoint: Checkpoint) -> Checkpoint[Role]:
    """The inverse of `named`, for running the output in transformers."""
    tensors = dict(checkpoint.tensors)
    for member in ROTARY_TABLES:
        tensors.pop(weight(member), None)
    for joined, keys, values in _latent_names(model_of(checkpoint.config).facts):
        heads = zip(entries(_wide(tensors.pop(keys))), entries(_wide(tensors.pop(values))), strict=True)
        tensors[joined] = concatenate([half for key, value in heads for half in (key.transpose(), value)])
    return by_role(replace(checkpoint, naming=RULES, tensors=tensors))


def _wide(tensor: Tensor) -> Tensor:
    """Only one half may have been quantised."""
    return cast(tensor, DType.F32, "")


def _latent_names(facts: Facts) -> Iterator[list[str]]:
    for layer in range(facts.num_hidden_layers if facts.kv_lora_rank else 0):
        yield [weight(member, layer) for member in ("ATTN_KV_B", "ATTN_K_B", "ATTN_V_B")]
