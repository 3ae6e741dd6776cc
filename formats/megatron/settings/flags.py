"""The Megatron-LM command line that builds the model of a checkpoint's args. Each block has its share of the flags."""

import shlex
from itertools import groupby
from typing import Any

from ....errors import some
from ....families.common.frameworks import Fields
from ....model.structure import PREDICTOR, TEXT
from ..blocks import Flag, entries, implied, negated, own_flags
from ..target import Target

# For the args that every model has, and those of a hybrid stack.
USUAL: dict[str, Flag] = {
    **own_flags("ckpt_format", "transformer_impl", "tensor_model_parallel_size", "pipeline_model_parallel_size"),
    **own_flags("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "bf16", "fp16"),
    **own_flags("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels"),
    **own_flags("group_query_attention", "num_query_groups", "max_position_embeddings", "position_embedding_type"),
    **own_flags("normalization", "norm_epsilon", "apply_layernorm_1p", "swiglu", "squared_relu", "quick_geglu"),
    **own_flags("add_qkv_bias", "qk_layernorm", "untie_embeddings_and_output_weights", "make_vocab_size_divisible_by"),
    **own_flags("rotary_base", "rotary_percent", "rotary_seq_len_interpolation_factor"),
    **own_flags("use_rope_scaling", "rope_scaling_factor", "hybrid_layer_pattern"),
    **own_flags("num_experts", "expert_model_parallel_size", "expert_tensor_parallel_size", "moe_grouped_gemm"),
    "rotary_interleaved": lambda value: {"rotary_interleaved": value, "no_rope_fusion": value},
    "spec": lambda words: {"spec": [*map(str, words)]},
    **negated(add_bias_linear="disable_bias_linear", bias_gelu_fusion="no_bias_gelu_fusion"),
    **implied("layernorm_epsilon", "layernorm_zero_centered_gamma", "is_hybrid_model", "params_dtype"),
    # These leave the model as it is, or are the user's to choose.
    **implied("vocab_size", "padded_vocab_size", "seq_length", "attention_dropout", "hidden_dropout"),
    **implied("add_position_embedding", "apply_query_key_layer_scaling", "use_legacy_models"),
    **implied("data_parallel_random_init", "no_save_optim", "no_save_rng"),
}
ROPE = ("rotary_base", "rotary_percent", "rotary_interleaved", "rotary_seq_len_interpolation_factor")
INTEGER_FLAGS = ("rotary_base", "rotary_seq_len_interpolation_factor")


def beyond_flags(target: Target, args: Fields) -> str | None:
    """Why no command line of Megatron-LM builds this model."""
    model = target.model
    lacking = target.family.megatron.beyond_flags
    lacking = lacking or some(f"its {name} tower" for name in model.components if name not in (TEXT, PREDICTOR))
    lacking = lacking or some({f"its {block.slot} tensors" for block in model.blocks() if type(block) not in entries()})
    lacking = lacking or some(name for name, given in _flags(args).items() if given is None)
    if not lacking and model.components.get(PREDICTOR) and args["position_embedding_type"] not in ("rope", "none"):
        lacking = f"a prediction layer beside {args['position_embedding_type']}"
    title = target.family.title if target.family.megatron.beyond_flags else f"this {target.family.title} model"
    return lacking and f"Megatron-LM cannot express {title}: it has no flag for {lacking}"


def model_flags(args: Fields) -> list[str]:
    """All of them, since `--use-checkpoint-args` restores only some, and not the same ones in every version."""
    values: Fields = {}
    for given in _flags(args).values():
        values |= {name: value for name, value in (given or {}).items() if value is not None and value is not False}
    if args["num_experts"] and args["tensor_model_parallel_size"] > 1:
        values["sequence_parallel"] = True
    return [spelled(name, value) for name, value in values.items()]


def _flags(args: Fields) -> dict[str, Fields | None]:
    """By each of the args that has an effect."""
    idle = [] if args["group_query_attention"] else ["num_query_groups"]
    idle += ROPE if args["position_embedding_type"] in ("learned_absolute", "none") else ()
    idle += [] if args["use_rope_scaling"] else ["rope_scaling_factor"]
    idle += [] if args["num_experts"] else ["expert_model_parallel_size"]
    known = USUAL | {name: flag for entry in entries().values() for name, flag in entry.flags.items()}
    stated = [name for name in {**known, **args} if args.get(name) is not None and name not in idle]
    return {name: known[name](args[name]) if name in known else None for name in stated}


def flag_warnings(args: Fields) -> tuple[str, ...]:
    found = [
        f"{name} is {args[name]}, but Megatron-LM's flag for it takes only whole numbers. Pass it to GPTModel in code."
        for name in INTEGER_FLAGS
        if isinstance(args[name], float)
    ]
    if args["rotary_seq_len_interpolation_factor"] or (args["use_rope_scaling"] and args["rope_scaling_factor"] != 8):
        found.append("Megatron-LM 0.16 accepts the flag for the rope factor, and ignores it. Use a later release.")
    if args.get("multi_latent_attention") and not args["q_lora_rank"]:
        found.append(
            "Without a q_lora_rank, Megatron-LM 0.21 puts a norm before the queries, which this model lacks. "
            "Load it in 0.16, or use --to bridge."
        )
    return tuple(found)


def spelled(name: str, value: Any) -> str:
    """A list is of words if it holds text, and else of a mark for each layer."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, list) and isinstance(value[0], str):
        return f"{flag} {shlex.join(value)}"
    if isinstance(value, list):
        return f'{flag} "' + "+".join(f"[{mark}]*{len(list(run))}" for mark, run in groupby(value)) + '"'
    if isinstance(value, tuple):
        return f"{flag} {','.join(map(str, value))}"
    return flag if value is True else f"{flag} {shlex.quote(str(value))}"
