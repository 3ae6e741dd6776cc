"""torchtitan's names: Meta's up to release 0.2, and fused matrices since."""

from collections.abc import Collection
from dataclasses import replace

from ...errors import BadInputError
from ...families.common.hugging_face import by_name
from ...families.common.registry import model_of
from ...model import Checkpoint, Naming
from ...model.checkpoint import DERIVED_RULE
from ...model.rules import ROTARY_PAIRS, fused, modules
from ...model.structure import TEXT
from ...tensors import concatenate
from ...tensors.operations.stacked import entries
from .. import plain_llama

EMBEDDING, HEAD, OLD_HEAD = "tok_embeddings.weight", "lm_head.weight", "output.weight"
ATTENTION = "layers.{layer}.attention."
GATE_AND_UP = ".feed_forward.w13.weight"  # [2, I, H]
RULES = [
    *modules("embedding", tokens="tok_embeddings"),
    *plain_llama.layer_rules(""),
    *modules("attention", f"{ATTENTION}qkv_linear.", query="wq", key="wk", value="wv"),
    fused("attention", f"{ATTENTION}qkv_linear.wqkv", "query", "key", "value", by="num_key_value_heads"),
    *modules("attention", ATTENTION, query_norm="q_norm", key_norm="k_norm"),
    fused("mlp", "layers.{layer}.feed_forward.w13", "gate", "up"),
    *modules("head", norm="norm", tokens="lm_head"),
]
NAMING = Naming("torchtitan", lambda _model, place: RULES if place.component == TEXT else ())
# Its Llama rotates as Meta's code does, and its Qwen3 as transformers does.
ROTATES_PAIRS = {"llama": True, "mistral": True, "qwen3": False}


def has_its_names(names: Collection[str]) -> bool:
    return EMBEDDING in names


def translated(checkpoint: Checkpoint) -> Checkpoint:
    """Under Hugging Face's names. A tied head is still there."""
    if (kind := checkpoint.config.get("model_type")) not in ROTATES_PAIRS:
        raise BadInputError(
            f"The checkpoint has torchtitan's names, which ckptflow reads for {', '.join(ROTATES_PAIRS)}, and the "
            f"config's model_type is {kind!r}. Export it with torchtitan's convert_to_hf.py."
        )
    config, checkpoint = checkpoint.config, checkpoint.without({"freqs_cis"} & checkpoint.tensors.keys(), DERIVED_RULE)
    tensors = {
        HEAD if name == OLD_HEAD else name: concatenate(entries(tensor))
        if name.endswith(GATE_AND_UP) and len(tensor.shape) == 3 and tensor.count
        else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    untied = config | {"tie_word_embeddings": False} if HEAD in tensors else config
    named = replace(by_name(replace(checkpoint, naming=NAMING, tensors=tensors, config=untied)), config=config)
    if not ROTATES_PAIRS[kind]:
        return named
    model = model_of(config)
    attention = next(place.block for place in model.places() if place.block.slot == "attention")
    tensors = {
        name: ROTARY_PAIRS.undo(tensor, 0, attention) if ".q_proj." in name or ".k_proj." in name else tensor
        for name, tensor in named.tensors.items()
    }
    named = replace(named, tensors=tensors)
    if model.facts.rope_scaling:
        return named
    return named.warn(
        "The config has no rope scaling, and torchtitan's Llama defaults to that of Llama 3.1. "
        "The checkpoint does not say which the run used."
    )
