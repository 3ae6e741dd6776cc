"""NeMo's t5 and T5 v1.1, of which FLAN-T5 is one."""

from collections.abc import Mapping
from dataclasses import replace

from ....errors import BadInputError
from ....model import Checkpoint, Config, Dropped
from ....model.blocks.mlp import TANH_GELU
from ....storage import File, Storage
from ...tokenizers import hf_tokenizer
from ..model import SIDES, Choices, NemoModel, Section
from ..rules import BOTH, Rules
from ..tokenizers import tokens
from ..tokenizers.tokenizer_files import Packed
from . import gpt, pairs
from .pairs import Fused

TITLE = "T5 v1.1"
USUAL_SENTINELS = 100
SHARED, HEAD = "shared.weight", "lm_head.weight"
UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"  # in the first releases
# For each field: NeMo's default, and then the values that T5 has.
STACK_FIELDS: Choices = {
    "bias": (True, False),
    "arch": ("transformer", "transformer"),
    "normalization": ("layernorm", "rmsnorm"),
    "position_embedding_type": ("learned_absolute", "relative"),
    "transformer_block_type": ("pre_ln", "pre_ln"),
    "normalize_attention_scores": (True, False),
    "apply_query_key_layer_scaling": (True, False),
    "relative_position_bias_self_attention_only": (True, True),
    "headscale": (False, False),
    "num_moe_experts": (1, 1),
    "activation": ("gelu", "geglu", "swiglu", "reglu", "fast-geglu", "fast-swiglu", "fast-reglu"),
}
# T5's field, its default, and NeMo's field in each stack.
SIZES = {
    "d_model": (512, "hidden_size"),
    "d_kv": (64, "kv_channels"),
    "d_ff": (2048, "ffn_hidden_size"),
    "num_heads": (8, "num_attention_heads"),
    "relative_attention_num_buckets": (32, "relative_attention_num_buckets"),
    "relative_attention_max_distance": (128, "relative_attention_max_distance"),
    "layer_norm_epsilon": (1e-6, "layernorm_epsilon"),
}
FEED_FORWARD = {TANH_GELU: "gated-gelu", "silu": "gated-silu", "relu": "gated-relu"}
GATED = {"gated-gelu": ("geglu", "gelu_new"), "gated-silu": ("swiglu", "silu"), "gated-relu": ("reglu", "relu")}


def describe(model: NemoModel, vocab_size: int, family: str | None) -> Config:
    encoder, decoder = (_describe_stack(model, side) for side in SIDES)
    if name := next((name for name in encoder if encoder[name] != decoder[name]), None):
        raise BadInputError(f"The encoder and the decoder differ in {name}, and {TITLE} has one for both.")
    top = {"share_token_embeddings": (True, True), "share_decoder_tokens_head_embeddings": (True, False)}
    model.top.require(top | ({"tokens_head_bias": (True, False)} if model.has_sides else {}), TITLE)
    counts = [model.section(side).size("num_layers") for side in SIDES]
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
    config |= {"vocab_size": vocab_size, "num_layers": counts[0], "num_decoder_layers": counts[1]}
    return config | encoder | {"tie_word_embeddings": False}


def _describe_stack(model: NemoModel, side: str) -> Config:
    section = model.section(side)
    section.require(STACK_FIELDS, TITLE)
    if not (kind := FEED_FORWARD.get(gpt.activation(model, side))):
        raise BadInputError(f"The NeMo config has {section.prefix}openai_gelu = false, and {TITLE} uses the tanh form.")
    implied = {"kv_channels": section.head_size, "layernorm_epsilon": 1e-5}
    implied["ffn_hidden_size"] = 4 * section.size("hidden_size")
    sizes = {name: section.get(theirs, implied.get(theirs, default)) for name, (default, theirs) in SIZES.items()}
    return sizes | {"feed_forward_proj": kind}


def token_ids(model: NemoModel, ids: Config) -> Config:
    """NeMo starts the decoder with bos, but a model that came from Hugging Face with pad."""
    came_from_there = model.top.get("tokenizer", {}).get("add_sentinel_tokens_first")
    start = ids.get("decoder_start_token_id", ids.get("pad_token_id" if came_from_there else "bos_token_id"))
    kept = {name: ids[name] for name in ("pad_token_id", "eos_token_id") if name in ids}
    return kept | ({} if start is None else {"decoder_start_token_id": start})


def essentials(config: Config) -> Config:
    defaults = {name: default for name, (default, _) in SIZES.items()}
    found = pairs.stated(config, defaults | {"vocab_size": 32128, "num_layers": 6, "feed_forward_proj": "relu"})
    kind = found["feed_forward_proj"]
    if kind not in GATED or config.get("dense_act_fn") not in (None, GATED[kind][1]):
        raise BadInputError(
            f"The config has feed_forward_proj = {kind!r} and dense_act_fn = {config.get('dense_act_fn')!r}. "
            f"NeMo has {TITLE}'s gated MLP, but not the plain ReLU of the first T5."
        )
    if config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)):
        raise BadInputError("The config's tie_word_embeddings makes T5 scale the decoder's output, as NeMo does not.")
    if (classes := config.get("architectures")) not in (None, [], ["T5ForConditionalGeneration"]):
        raise BadInputError(f"The config has architectures = {classes}, and NeMo's t5 is T5ForConditionalGeneration.")
    return found | pairs.stated(config, {"num_decoder_layers": found["num_layers"]})


def write_fields(config: Config) -> Config:
    found = essentials(config)
    dropout, length = pairs.stated(config, {"dropout_rate": 0.1, "n_positions": 512}).values()
    stack = {name: values[1] for name, values in STACK_FIELDS.items()}
    stack |= {theirs: found[name] for name, (_, theirs) in SIZES.items()}
    stack |= {"activation": GATED[found["feed_forward_proj"]][0], "megatron_legacy": True, "init_method_std": 0.02}
    stack |= {"openai_gelu": found["feed_forward_proj"] == "gated-gelu"}
    stack |= dict.fromkeys(("bias_activation_fusion", "bias_dropout_add_fusion", "masked_softmax_fusion"), False)
    stack |= dict.fromkeys(("hidden_dropout", "attention_dropout", "ffn_dropout"), dropout)
    return {
        "encoder": {"num_layers": found["num_layers"]} | stack,
        "decoder": {"num_layers": found["num_decoder_layers"]} | stack,
        "seq_length": length,
        "max_position_embeddings": length,
        "embedding_dropout": dropout,
        "share_token_embeddings": True,
        "share_decoder_tokens_head_embeddings": False,
        "tokens_head_bias": False,
    }


def tokenizer_fields(storage: Storage, files: Mapping[str, File], packed: Packed, vocab_size: int) -> Config:
    """Sentinels get the ids that they have in Hugging Face: after the pieces, and counting down."""
    names = ("sentencepiece_legacy", "add_sentinel_tokens_first", "add_sentinel_tokens_in_reverse_order")
    fields: Config = {"num_sentinel_tokens": 0} | dict.fromkeys(names, True)
    bare = tokens.read(storage, NemoModel("t5", {"tokenizer": packed.fields | fields}), "tokenizer", packed.files)
    if not bare or packed.fields["library"] != "sentencepiece":
        return fields
    count = hf_tokenizer.read_settings(storage, files).get("extra_ids")
    if type(count) is not int:
        pieces = bare.ids["<cls>"]  # the first that NeMo adds
        count = USUAL_SENTINELS if pieces + USUAL_SENTINELS <= vocab_size else max(0, vocab_size - bare.count)
    return fields | {"num_sentinel_tokens": count}


def _table(model: NemoModel) -> list[Fused]:
    table = [Fused(f"{BOTH}encoder_embedding.word_embeddings.weight", (SHARED,))]
    table.append(Fused(f"{BOTH}tokens_head.weight", (HEAD,)))
    for side in SIDES:
        section, root = model.section(side), f"{BOTH}{BOTH}{side}.model."
        groups = 1 if model.is_legacy(side) else section.size("num_attention_heads")
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table.append(Fused(f"{BOTH}{side}_relative_position_embedding.relative_position_embedding.weight", (bias,)))
        table.append(Fused(f"{root}final_layernorm.weight", (f"{side}.final_layer_norm.weight",)))
        for layer in range(section.size("num_layers")):
            for name, modules in _layer(side, is_fused=section.activation.startswith("fast-")).items():
                theirs = tuple(f"{side}.block.{layer}.layer.{module}.weight" for module in modules)
                table.append(Fused(f"{root}layers.{layer}.{name}.weight", theirs, groups if "attention" in name else 1))
    return table


def _layer(side: str, *, is_fused: bool) -> dict[str, list[str]]:
    mlp = f"{2 if side == 'decoder' else 1}.DenseReluDense."
    names = {
        "input_layernorm": ["0.layer_norm"],
        "self_attention.query_key_value": [f"0.SelfAttention.{part}" for part in "qkv"],
        "self_attention.dense": ["0.SelfAttention.o"],
        "post_attention_layernorm": ["1.layer_norm"],
        "mlp.dense_h_to_4h": [f"{mlp}wi_0", f"{mlp}wi_1"],
        "mlp.dense_4h_to_h": [f"{mlp}wo"],
    }
    if not is_fused:
        names |= {"mlp.dense_h_to_4h": [f"{mlp}wi_0"], "mlp.dense_h_to_4h_2": [f"{mlp}wi_1"]}
    crossing = {
        "inter_attention.query": ["1.EncDecAttention.q"],
        "inter_attention.key_value": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
        "inter_attention.dense": ["1.EncDecAttention.o"],
        "post_inter_attention_layernorm": ["2.layer_norm"],
    }
    return names | crossing if side == "decoder" else names


def enter(checkpoint: Checkpoint, model: NemoModel) -> tuple[Checkpoint, NemoModel]:
    checkpoint = pairs.without_copies(checkpoint, {f"{side}.embed_tokens.weight": SHARED for side in SIDES})
    tensors = dict(checkpoint.tensors)
    if checkpoint.config.get("tie_word_embeddings") and SHARED in tensors:  # transformers 5 ties only what is absent
        tensors.setdefault(HEAD, tensors[SHARED])
    unused = [Dropped(UNUSED, "weight that T5 never uses")] if tensors.pop(UNUSED, None) else []
    checkpoint = replace(checkpoint, tensors=tensors, dropped=(*checkpoint.dropped, *unused))
    rules = Rules(model)
    checkpoint = pairs.fuse(checkpoint, _table(model), rules, essentials(checkpoint.config)["vocab_size"])
    return checkpoint, replace(model, ties={rules.embedding.replace("encoder_", "decoder_"): rules.embedding})


def leave(checkpoint: Checkpoint, model: NemoModel) -> Checkpoint:
    section = Section(model.top.get("tokenizer", {}), "tokenizer.")
    names = ("add_sentinel_tokens_first", "add_sentinel_tokens_in_reverse_order")
    if section.get("num_sentinel_tokens", 0) and not all(section.get(name, False) for name in names):
        cause = "NeMo gave the <extra_id_N> tokens other ids than T5's tokenizer gives them."
        checkpoint = checkpoint.risk("tokenizer-mismatch", f"{cause} Only text without them gives the same output.")
    return pairs.separate(checkpoint, _table(model))
