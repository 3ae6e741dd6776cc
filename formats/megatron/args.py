"""Megatron-LM's `args`, the command line that a checkpoint was saved with: to and from an `Architecture`."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

from ...containers import torch_save
from ...errors import BadInputError, some
from ...models import Architecture, Layout, RopeScaling
from ...tensors import DType
from ..partition import padded_vocab

Args = dict[str, Any]

# Architecture's field, and the field of args with the same value.
SAME_VALUE = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "head_dim": "kv_channels",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "rope_theta": "rotary_base",
    "attention_bias": "add_bias_linear",
    "mlp_bias": "add_bias_linear",
    "attention_dropout": "attention_dropout",
}
EPSILONS = ("layernorm_epsilon", "norm_epsilon")
LLAMA = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}
NEUTRAL = {"rotary_percent": 1.0, "softmax_type": "vanilla", "rope_type": "rope", "expert_model_parallel_size": 1}
# Each of these changes the model's output when it is set, and Llama has no equivalent.
UNSET = (
    "activation_func_clamp_value",
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "is_hybrid_model",
    "layernorm_zero_centered_gamma",
    "mrope_section",
    "mtp_num_layers",
    "multi_latent_attention",
    "no_rope_freq",
    "num_experts",
    "openai_gelu",
    "qk_l2_norm",
    "qk_layernorm",
    "quick_geglu",
    "rotary_interleaved",
    "softmax_scale",
    "squared_relu",
    "use_mup",
    "window_size",
)
SETTINGS = ("hidden_dropout", "seq_length", "tokenizer_type", "tokenizer_model")
ROPE_DEFAULTS = {"rope_theta": 10000, "rope_scaling": None}
INTEGER_FLAGS = ("rotary_base", "rotary_seq_len_interpolation_factor")
LAYOUT_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
    "vocab_multiple": "make_vocab_size_divisible_by",
}
NUMBERS = (*SAME_VALUE.values(), *EPSILONS, *INTEGER_FLAGS, "num_query_groups", "rope_scaling_factor")
LLAMA3_CONSTANTS = (1.0, 4.0, 8192)  # Core fixes the low and high frequency factors and the original length


def read_facts(args: Args) -> dict[str, Any]:
    """The fields of an `Architecture` that these args state. Args of any other model than Llama are refused."""
    _require_type(args, NUMBERS, (int, float))
    _refuse_other_models(args)
    facts = {ours: args[theirs] for ours, theirs in SAME_VALUE.items() if args.get(theirs) is not None}
    if all(name in args for name in LLAMA) and args.get("spec") in (None, ["local"]):
        facts["model_type"] = "llama"
    if len(epsilons := {args[name] for name in EPSILONS if args.get(name) is not None}) == 1:
        facts["rms_norm_eps"] = epsilons.pop()
    if "untie_embeddings_and_output_weights" in args:
        facts["tie_word_embeddings"] = not args["untie_embeddings_and_output_weights"]
    if "group_query_attention" in args:
        groups = args.get("num_query_groups") if args["group_query_attention"] else None
        if groups := groups or args.get("num_attention_heads"):
            facts["num_key_value_heads"] = groups
    if "use_rope_scaling" in args or "rotary_seq_len_interpolation_factor" in args:
        facts["rope_scaling"] = _read_rope_scaling(args)
    if _is_imported(args):
        # Megatron-LM's importer leaves these at their defaults, and tells users to pass the true values at launch.
        return {name: value for name, value in facts.items() if (name, value) not in ROPE_DEFAULTS.items()}
    return facts


def read_layout(args: Args) -> Layout:
    _require_type(args, LAYOUT_FIELDS.values(), (int,))
    return Layout(**{ours: args[theirs] for ours, theirs in LAYOUT_FIELDS.items() if args.get(theirs)})


def read_settings(args: Args) -> Args:
    """What `--use-checkpoint-args` restores beside the architecture."""
    return {name: args[name] for name in SETTINGS if isinstance(args.get(name), str | int | float)}


def write_args(architecture: Architecture, layout: Layout, dtype: DType) -> Args:
    if architecture.attention_bias != architecture.mlp_bias:
        raise BadInputError(
            "The config's attention_bias and mlp_bias differ, and Megatron has one switch for both (add_bias_linear)."
        )
    args = {theirs: getattr(architecture, ours) for ours, theirs in SAME_VALUE.items()}
    args |= {theirs: getattr(layout, ours) for ours, theirs in LAYOUT_FIELDS.items()}
    args |= LLAMA | dict.fromkeys(EPSILONS, architecture.rms_norm_eps) | _write_rope_scaling(architecture.rope_scaling)
    return args | {
        "rotary_base": _whole(architecture.rope_theta),
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "add_position_embedding": True,  # Megatron-LM compares it, and leaves it true under rope
        "seq_length": architecture.max_position_embeddings,
        "group_query_attention": architecture.num_key_value_heads != architecture.num_attention_heads,
        "num_query_groups": architecture.num_key_value_heads,
        "untie_embeddings_and_output_weights": not architecture.tie_word_embeddings,
        "add_qkv_bias": architecture.attention_bias,
        "qk_layernorm": False,
        "squared_relu": False,
        "apply_layernorm_1p": False,
        "layernorm_zero_centered_gamma": False,
        "apply_query_key_layer_scaling": False,
        "num_experts": None,
        "hidden_dropout": 0.0,
        "padded_vocab_size": padded_vocab(architecture.vocab_size, layout),
        "expert_model_parallel_size": 1,
        "virtual_pipeline_model_parallel_size": None,
        "transformer_impl": "transformer_engine",
        "use_legacy_models": False,
        "params_dtype": torch_save.dtype_global(dtype),
        "bf16": dtype == DType.BF16,
        "fp16": dtype == DType.F16,
        "data_parallel_random_init": False,
        "no_save_optim": True,
        "no_save_rng": True,
    }


def load_flags(args: Args) -> list[str]:
    """The flags that `--use-checkpoint-args` does not restore, in some version or in any."""
    names = ["ckpt_format", "transformer_impl", "tensor_model_parallel_size", "pipeline_model_parallel_size"]
    names += ["decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "norm_epsilon", "bf16", "fp16"]
    names += [*INTEGER_FLAGS, "use_rope_scaling"]
    names += ["rope_scaling_factor"] if args["use_rope_scaling"] else []
    flags = {f"--{name.replace('_', '-')}": args[name] for name in names if args[name]}
    return [flag if value is True else f"{flag} {value}" for flag, value in flags.items()]


def flag_warnings(args: Args) -> tuple[str, ...]:
    return tuple(
        f"{name} is {args[name]}, but Megatron-LM's flag for it takes only whole numbers. Pass it to GPTModel in code."
        for name in INTEGER_FLAGS
        if isinstance(args[name], float)
    )


def _require_type(args: Args, names: Iterable[str], kinds: tuple[type, ...]) -> None:
    for name in names:
        if args.get(name) is not None and not isinstance(args[name], kinds):
            raise BadInputError(f"The checkpoint's args have {name} = {args[name]!r}, where a number belongs.")


def _is_imported(args: Args) -> bool:
    """Whether Megatron-LM's tools/checkpoint/convert.py saved these args, and no training run has since."""
    untrained = not args.get("consumed_train_samples")
    return untrained and args.get("perform_initialization") is False and bool(args.get("no_save_optim"))


def _refuse_other_models(args: Args) -> None:
    found = [name for name in UNSET if args.get(name)]
    found += [name for name, value in (LLAMA | NEUTRAL).items() if args.get(name) not in (None, value)]
    if args.get("add_qkv_bias") and not args.get("add_bias_linear"):
        found.append("add_qkv_bias")
    if found:
        raise BadInputError(
            f"The checkpoint's args have {some(f'{name} = {args[name]!r}' for name in found)}. "
            "That is not a Llama model, and ckptflow converts no other family of Megatron checkpoints."
        )


def _read_rope_scaling(args: Args) -> RopeScaling | None:
    linear = args.get("rotary_seq_len_interpolation_factor")
    if not args.get("use_rope_scaling"):
        return RopeScaling("linear", float(linear)) if linear else None
    if linear not in (None, 1):
        raise BadInputError(
            "The checkpoint's args set both use_rope_scaling and rotary_seq_len_interpolation_factor, "
            "and a Llama config can hold only one kind of rope scaling."
        )
    return RopeScaling("llama3", float(args.get("rope_scaling_factor") or 8), *LLAMA3_CONSTANTS)


def _write_rope_scaling(scaling: RopeScaling | None) -> Args:
    args: Args = {"use_rope_scaling": False, "rope_scaling_factor": 8.0, "rotary_seq_len_interpolation_factor": None}
    if scaling is None:
        return args
    if scaling.kind == "linear" and scaling.factor:
        return args | {"rotary_seq_len_interpolation_factor": _whole(scaling.factor)}
    if scaling.kind == "llama3" and astuple(scaling)[2:] == LLAMA3_CONSTANTS:
        return args | {"use_rope_scaling": True, "rope_scaling_factor": scaling.factor}
    raise BadInputError(
        f"The config's rope_scaling (or rope_parameters) is {scaling}, which Megatron has no equivalent of. It has "
        "linear, and llama3 with low_freq_factor 1, high_freq_factor 4 and original_max_position_embeddings 8192."
    )


def _whole(number: float) -> int | float:
    """Megatron-LM's flags for these take integers."""
    return int(number) if number.is_integer() else number
