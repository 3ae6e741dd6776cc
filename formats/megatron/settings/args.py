"""Megatron-LM's `args`, the command line that a checkpoint was saved with: to and from Core's settings."""

from dataclasses import replace
from typing import Any

from ....containers.torch import torch_layout
from ....families.common.frameworks import Fields, Symbol, Writing
from ....families.common.registry import MODEL_TYPES
from ....model.blocks.mlp import TANH_GELU
from ....model.rope import ORIGINAL_LENGTH
from ....tensors import DType
from ...parallel_sizes import padded_vocab
from .. import core
from ..blocks import stated
from ..blocks.rotary import YARN_FLAGS
from ..target import Target
from .stated_settings import StatedSettings, coded_facts

# Core's field, and the field of args with the same value.
RENAMED = {
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
EPSILONS = ("layernorm_epsilon", "norm_epsilon")
SETTINGS = ("hidden_dropout", "seq_length", "tokenizer_type", "tokenizer_model")
ROPE_DEFAULTS = {"rope_theta": 10000, "rope_scaling": None}
HYBRID_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
OLDER_SPECS = (
    [module, "mamba_stack_spec"] for module in (HYBRID_SPEC[0], "megatron.core.models.mamba.mamba_layer_specs")
)
USUAL_SPECS = (None, ["local"], HYBRID_SPEC, *OLDER_SPECS)
# Bridge reads these when it builds a model from args. Each has the value that leaves the model as it is.
FOR_BRIDGE = {
    "no_persist_layer_norm": True,
    **dict.fromkeys(
        ("overlap_p2p_comm", "bias_swiglu_fusion", "bias_gelu_fusion", "init_method_xavier_uniform"), False
    ),
    **dict.fromkeys(("moe_grouped_gemm", "multi_latent_attention", "qk_l2_norm", "fp16_lm_cross_entropy"), False),
    **dict.fromkeys(("heterogeneous_layers_config_path", "mtp_num_layers")),
    "init_model_with_meta_device": False,
}
# Two fields of ckptflow's own, which Megatron-LM ignores.
FAMILY = "hf_model_type"  # for a family that Megatron-LM cannot express
SOURCE_ROWS = "source_vocab_rows"  # where the padding surely starts, if the vocabulary's size is unknown


def read(args: Fields) -> StatedSettings:
    fields = args | {ours: args[theirs] for ours, theirs in RENAMED.items() if theirs in args}
    fields |= {"rope_scaling": args["rope_scaling"]} if args.get("rope_scaling") else {}
    if args.get("consumed_train_samples") and args.get("use_distributed_optimizer"):
        fields.setdefault("rope_scaling", False)  # a run saves every flag that its release has
    epsilons = {stated(args, name, float) for name in EPSILONS} - {None}
    fields["layernorm_epsilon"] = epsilons.pop() if len(epsilons) == 1 else None
    if args.get("apply_layernorm_1p"):
        fields["layernorm_zero_centered_gamma"] = True
    if "untie_embeddings_and_output_weights" in args:
        fields["share_embeddings_and_output_weights"] = not args["untie_embeddings_and_output_weights"]
    if not args.get("group_query_attention", True):
        fields["num_query_groups"] = None
    elif "group_query_attention" not in args and args.get("num_query_groups") == 1:  # the flag's old default
        del fields["num_query_groups"]
    if args.get("position_embedding_type") == "yarn" and "yarn_rotary_scaling_factor" not in args:
        fields |= _yarn(args) if "yarn_beta_fast" in args else {}
    if args.get("use_rotary_position_embeddings"):
        fields["position_embedding_type"] = "rope"

    named = args[FAMILY] if str(args.get(FAMILY)) in MODEL_TYPES else None
    statement = StatedSettings.of("args", args, fields | ({} if named else _activation(args)), named, "args")
    facts = statement.facts | (coded_facts(named) if named else {})
    if vocab_size := stated(args, "vocab_size", int):
        facts["vocab_size"] = vocab_size
    if _is_imported(args):
        # Megatron-LM's importer leaves these at their defaults, and tells users to pass the true values at launch.
        facts = {name: value for name, value in facts.items() if (name, value) not in ROPE_DEFAULTS.items()}
    settings = {name: args[name] for name in SETTINGS if isinstance(args.get(name), str | int | float)}
    settings |= {"moe_grouped_gemm": True} if facts.get("num_experts") and args.get("moe_grouped_gemm") else {}
    spec = args.get("spec")
    doubt = None if spec in USUAL_SPECS else f"its layers were built by --spec {spec!r:.80}"
    return replace(statement, facts=facts, assumed={"gated_mlp": False}, doubt=doubt, settings=settings)


def write(target: Target) -> Fields:
    """The order of the fields decides the bytes of the files, and so their fingerprints."""
    facts, layout, dtype, megatron = target.facts, target.layout, target.dtype, target.family.megatron
    fields = core.write_fields(target.model) | core.write_layout(layout, target.blocks_per_layer)
    fields = megatron.write(Writing(fields, facts, target.checkpoint.config, "args"))
    fields = {RENAMED.get(name, name): _plain(value) for name, value in fields.items()}

    def take(*names: str) -> Fields:
        return {name: fields.pop(name, None) for name in names}

    activation = take("activation_func", "gated_linear_unit")
    args = take("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels")
    args["vocab_size"] = facts.vocab_size
    args |= take("max_position_embeddings", "rotary_base", "add_bias_linear", "attention_dropout")
    args |= take(*(RENAMED.get(name, name) for ours, name in core.LAYOUT_FIELDS.items() if ours not in ("ep", "etp")))
    args |= take("normalization") | {"swiglu": facts.hidden_act == "silu"} | take("position_embedding_type")
    args |= dict.fromkeys(EPSILONS, fields.pop("layernorm_epsilon"))
    args |= {"use_rope_scaling": fields.pop("use_rope_scaling", False)}
    args |= take("rope_scaling_factor", "rotary_seq_len_interpolation_factor", "rotary_percent", "rotary_interleaved")
    args |= {
        "add_position_embedding": True,  # Megatron-LM compares it, and leaves it true under rope
        "seq_length": facts.max_position_embeddings,
        "group_query_attention": facts.num_key_value_heads != facts.num_attention_heads,
        **take("num_query_groups"),
        "untie_embeddings_and_output_weights": not fields.pop("share_embeddings_and_output_weights"),
        **take("add_qkv_bias", "qk_layernorm"),
        "squared_relu": facts.hidden_act == "relu2",
        "apply_layernorm_1p": facts.zero_centered_norm,
        **take("layernorm_zero_centered_gamma"),
        "apply_query_key_layer_scaling": False,
        **take("num_experts"),
        "hidden_dropout": 0.0,
        "padded_vocab_size": padded_vocab(facts.vocab_size, layout),
        **take("expert_model_parallel_size"),
        "virtual_pipeline_model_parallel_size": None,
        "transformer_impl": "transformer_engine",
        "use_legacy_models": False,
        "params_dtype": torch_layout.dtype_global(dtype),
        "bf16": dtype == DType.BF16,
        "fp16": dtype == DType.F16,
        "data_parallel_random_init": False,
        "no_save_optim": True,
        "no_save_rng": True,
    }
    if not fields["window_size"]:
        del fields["window_size"]
    if facts.num_experts:
        is_grouped = megatron.is_hybrid or megatron.has_grouped_experts
        fields |= take("expert_tensor_parallel_size") | {"moe_grouped_gemm": is_grouped}
    fields |= {"spec": HYBRID_SPEC} if megatron.is_hybrid and not megatron.beyond_flags else {}
    if megatron.beyond_flags:
        fields |= activation | {FAMILY: target.family.model_type}
    elif facts.hidden_act == "quick_gelu":
        fields["quick_geglu"] = True
    elif facts.hidden_act in ("gelu", TANH_GELU):
        fields["bias_gelu_fusion"] = facts.hidden_act == TANH_GELU
    return args | fields


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()}
    return value.path if isinstance(value, Symbol) else value


def _yarn(args: Fields) -> Fields:
    """As Megatron-LM fills it in. `rope_scaling_factor` is Llama 3's, and `mscale` and the like have no prefix."""
    given = {ours: args.get(theirs) for ours, theirs in YARN_FLAGS.items()}
    return given | {f"yarn_{ORIGINAL_LENGTH}": args.get(f"yarn_{ORIGINAL_LENGTH}") or 4096}


def _activation(args: Fields) -> Fields:
    for flag, function, is_gated in (("swiglu", "silu", True), ("quick_geglu", "quick_gelu", True)):
        if args.get(flag):
            other = {"activation_func": "both swiglu and squared_relu"} if args.get("squared_relu") else {}
            return {"activation_func": function, "gated_linear_unit": is_gated} | other
    if args.get("squared_relu"):
        return {"activation_func": "relu2", "gated_linear_unit": False}
    is_tanh = args.get("bias_gelu_fusion") or args.get("openai_gelu")
    return {"activation_func": TANH_GELU if is_tanh else "gelu"} if "swiglu" in args else {}


def _is_imported(args: Fields) -> bool:
    """Whether Megatron-LM's tools/checkpoint/convert.py saved these args, and no training run has since."""
    untrained = not args.get("consumed_train_samples")
    return untrained and args.get("perform_initialization") is False and bool(args.get("no_save_optim"))
