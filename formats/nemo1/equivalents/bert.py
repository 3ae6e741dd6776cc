"""NeMo's bert and MegatronBERT, which both normalise before each block."""

from dataclasses import replace

from ....errors import BadInputError
from ....model import Checkpoint, Config, Dropped
from ....tensors import Zeros
from ..model import NemoModel
from ..rules import CLASSIC, Rules
from . import pairs
from .pairs import Fused

TITLE = "MegatronBERT"
PRETRAINING, MASKED = "MegatronBertForPreTraining", "MegatronBertForMaskedLM"
EMBEDDING, TOKEN_TYPES = "bert.embeddings.word_embeddings.weight", "bert.embeddings.token_type_embeddings.weight"
# MegatronBERT's field, its default, and NeMo's field.
SIZES = {
    "hidden_size": (1024, "hidden_size"),
    "num_hidden_layers": (24, "num_layers"),
    "num_attention_heads": (16, "num_attention_heads"),
    "intermediate_size": (4096, "ffn_hidden_size"),
    "max_position_embeddings": (512, "max_position_embeddings"),
}
FIXED = {
    "hidden_act": "gelu",
    "type_vocab_size": 2,
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
    "is_decoder": False,
    "add_cross_attention": False,
}
SENTENCE_HEAD = {f"{CLASSIC}pooler.dense": "bert.pooler.dense", "model.binary_head": "cls.seq_relationship"}
OUTSIDE = {
    f"{CLASSIC}encoder.final_layernorm": "bert.encoder.ln",
    "model.lm_head.dense": "cls.predictions.transform.dense",
    "model.lm_head.layernorm": "cls.predictions.transform.LayerNorm",
}
LAYER = {
    "input_layernorm": ("attention.ln",),
    "self_attention.query_key_value": tuple(f"attention.self.{part}" for part in ("query", "key", "value")),
    "self_attention.dense": ("attention.output.dense",),
    "post_attention_layernorm": ("ln",),
    "mlp.dense_h_to_4h": ("intermediate.dense",),
    "mlp.dense_4h_to_h": ("output.dense",),
}
PARAMETERS = ("weight", "bias")


def _has_sentence_head(model: NemoModel) -> bool:
    return bool(model.top.get("bert_binary_head", True))


def describe(model: NemoModel, vocab_size: int, family: str | None) -> Config:
    top, head_size = model.top, model.top.size("hidden_size") // model.top.size("num_attention_heads")
    fixed = {"position_embedding_type": "learned_absolute", "transformer_block_type": "pre_ln"}
    fixed["normalization"] = "layernorm"
    top.require({name: (value, value) for name, value in (fixed | {"kv_channels": head_size}).items()}, TITLE)
    config: Config = {"model_type": "megatron-bert", "vocab_size": vocab_size}
    config["architectures"] = [PRETRAINING if _has_sentence_head(model) else MASKED]
    config |= {name: top.size(theirs) for name, (_, theirs) in SIZES.items()}
    return config | {"layer_norm_eps": top.get("layernorm_epsilon", 1e-5), "hidden_act": "gelu", "type_vocab_size": 2}


def essentials(config: Config) -> Config:
    for name, value in pairs.stated(config, FIXED).items():
        if value != FIXED[name]:
            raise BadInputError(f"The config has {name} = {value!r}, and NeMo's bert has only {FIXED[name]!r}.")
    if (classes := config.get("architectures")) not in (None, [], [PRETRAINING], [MASKED]):
        raise BadInputError(f"The config has architectures = {classes}, and NeMo's bert is {PRETRAINING} or {MASKED}.")
    defaults = {name: default for name, (default, _) in SIZES.items()}
    return pairs.stated(config, defaults | {"vocab_size": 29056, "layer_norm_eps": 1e-12})


def write_fields(config: Config) -> Config:
    found = essentials(config)
    return {theirs: found[name] for name, (_, theirs) in SIZES.items()} | {
        "encoder_seq_length": found["max_position_embeddings"],
        "layernorm_epsilon": found["layer_norm_eps"],
        "hidden_dropout": config.get("hidden_dropout_prob", 0.1),
        "bert_binary_head": True,  # it also switches the token types on
        "apply_query_key_layer_scaling": False,
        "bias_gelu_fusion": False,
        "bias_dropout_add_fusion": False,
    }


def _table(model: NemoModel) -> list[Fused]:
    table = [
        Fused(f"{CLASSIC}embedding.word_embeddings.weight", (EMBEDDING,)),
        Fused(f"{CLASSIC}embedding.position_embeddings.weight", ("bert.embeddings.position_embeddings.weight",)),
        Fused("model.lm_head.bias", ("cls.predictions.bias",)),
    ]
    modules: dict[str, tuple[str, ...]] = {name: (theirs,) for name, theirs in OUTSIDE.items()}
    if _has_sentence_head(model):
        table.append(Fused(f"{CLASSIC}embedding.tokentype_embeddings.weight", (TOKEN_TYPES,)))
        modules |= {name: (theirs,) for name, theirs in SENTENCE_HEAD.items()}
    for layer in range(model.top.size("num_layers")):
        for name, parts in LAYER.items():
            modules[f"{CLASSIC}encoder.layers.{layer}.{name}"] = tuple(f"bert.encoder.layer.{layer}.{p}" for p in parts)
    groups = 1 if model.is_legacy() else model.top.size("num_attention_heads")
    for name, parts in modules.items():
        table += [Fused(f"{name}.{end}", tuple(f"{part}.{end}" for part in parts), groups) for end in PARAMETERS]
    return table


def enter(checkpoint: Checkpoint, model: NemoModel) -> tuple[Checkpoint, NemoModel]:
    tied = {"cls.predictions.decoder.weight": EMBEDDING, "cls.predictions.decoder.bias": "cls.predictions.bias"}
    checkpoint = pairs.without_copies(checkpoint, tied)
    if checkpoint.config.get("architectures") == [MASKED] and EMBEDDING in checkpoint.tensors:
        dtype, hidden = checkpoint.tensors[EMBEDDING].dtype, model.top.size("hidden_size")
        rows = dict(zip(SENTENCE_HEAD.values(), (hidden, 2), strict=True))
        zeros = {f"{name}.weight": Zeros(dtype, (count, hidden)) for name, count in rows.items()}
        zeros |= {f"{name}.bias": Zeros(dtype, (count,)) for name, count in rows.items()}
        checkpoint = replace(checkpoint, tensors={**zeros, **checkpoint.tensors}).warn(
            "NeMo's bert has token types only together with a pooler and a binary head. The absent ones are zeros."
        )
    return pairs.fuse(checkpoint, _table(model), Rules(model), essentials(checkpoint.config)["vocab_size"]), model


def leave(checkpoint: Checkpoint, model: NemoModel) -> Checkpoint:
    checkpoint = pairs.separate(checkpoint, _table(model))
    tensors, embedding = dict(checkpoint.tensors), checkpoint.tensors[EMBEDDING]
    tensors.setdefault(TOKEN_TYPES, Zeros(embedding.dtype, (2, embedding.shape[1])))
    is_masked = checkpoint.config.get("architectures") == [MASKED]
    spare = [name for name in tensors if is_masked and name.rpartition(".")[0] in SENTENCE_HEAD.values()]
    dropped = (*checkpoint.dropped, *(Dropped(name, f"head that {MASKED} does not have") for name in spare))
    if model.top.get("bias_gelu_fusion", True):
        checkpoint = checkpoint.warn(
            "With bias_gelu_fusion, NeMo uses the tanh form of GELU in the layers and the exact form in the head. "
            f"{TITLE} uses the exact form in both, so its logits differ slightly."
        )
    return replace(checkpoint, tensors={name: tensors[name] for name in tensors if name not in spare}, dropped=dropped)
