"""The `model` section of a MindFormers YAML file, to and from a model's facts."""

from typing import Any

from ...errors import BadInputError
from ...model import Config, Facts
from ...model.rope import ORIGINAL_LENGTH, RopeScaling, read_rope_scaling
from ...model.typed import REQUIRED, Size, typed
from ...tensors import DType
from ..plain_llama import GIVE_CONFIG, StatedLlama, reading

MODEL_CLASS, CONFIG_CLASS = "LlamaForCausalLM", "LlamaConfig"
SIZES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
NUMBERS = {"rms_norm_eps": ("rms_norm_eps", 1e-5), "theta": ("rope_theta", 10000.0)}  # with MindFormers' defaults
FLAGS = {
    "qkv_has_bias": "qkv_bias",
    "attn_proj_has_bias": "attention_bias",
    "tie_word_embeddings": "tie_word_embeddings",
}
METHODS = {"llama3": "LLAMA3", "yarn": "YARN", "linear": "PI"}  # its own `linear` refuses every factor
KINDS = {method: kind for kind, method in METHODS.items()}
LONGEST_INPUT = 4096  # a starting point: seq_length belongs to the job, and MindFormers' mask grows with its square
NO_TOKEN = -1


def can_scale(model: Facts) -> bool:
    """MindFormers refuses an original length beyond the present one, and for Llama 3 an equal one too."""
    if not (scaling := model.rope_scaling):
        return True
    room = model.max_position_embeddings - (scaling.original_max_position_embeddings or 0)
    return scaling.kind in METHODS and (scaling.factor or 0) >= 1 and room >= (scaling.kind == "llama3")


def write(model: Facts, config: Config, dtype: DType) -> Config:
    fields: Config = {"type": CONFIG_CLASS} | {key: model[name] for key, name in SIZES.items()}
    fields["seq_length"] = min(model.max_position_embeddings, LONGEST_INPUT)
    fields["max_position_embedding"] = model.max_position_embeddings
    fields |= {key: model[name] for key, (name, _) in NUMBERS.items()}
    fields |= _write_scaling(model.rope_scaling)
    fields |= {key: model[name] for key, name in FLAGS.items()}
    fields |= {"qkv_concat": False, "param_init_type": dtype.torch_name, "compute_dtype": dtype.torch_name}
    return {"model": {"arch": {"type": MODEL_CLASS}, "model_config": fields | _token_ids(config)}}


def stated(settings: Config, where: str) -> StatedLlama:
    match settings:
        case {"model": {"arch": {"type": model_class}, "model_config": dict(fields)}}:
            if model_class != MODEL_CLASS:
                raise BadInputError(
                    f"{where} is for {model_class}, and ckptflow knows only MindFormers' {MODEL_CLASS}."
                )
        case _:
            raise BadInputError(f"{where} has no model.arch.type and model.model_config, as MindFormers' files do.")
    with reading(where):
        length = typed(fields, "max_position_embedding", Size, typed(fields, "seq_length", Size, 2048))
        facts = _facts(fields)
    ids = {name: fields[name] for name in ("bos_token_id", "eos_token_id") if fields.get(name) is not None}
    return StatedLlama(where, facts, {"max_position_embeddings": length}, ids)


def _facts(fields: Config) -> Config:
    needed = ("hidden_size", "num_heads")
    facts: Config = {
        name: typed(fields, key, Size, REQUIRED) for key, name in SIZES.items() if fields.get(key) or key in needed
    }
    facts |= {name: typed(fields, key, float, default) for key, (name, default) in NUMBERS.items()}
    facts |= {name: typed(fields, key, bool, False) for key, name in FLAGS.items()}
    if facts["hidden_size"] % facts["num_attention_heads"]:
        raise BadInputError("The config's num_heads does not divide hidden_size.")
    return facts | {"head_dim": facts["hidden_size"] // facts["num_attention_heads"], "rope_scaling": _scaling(fields)}


def _scaling(fields: Config) -> RopeScaling | None:
    method, factor = str(fields.get("extend_method")), fields.get("scaling_factor")
    if method == "None":
        return None
    if method not in KINDS:
        raise BadInputError(f"The config's extend_method is {method}, which ckptflow cannot carry. {GIVE_CONFIG}")
    values = factor if isinstance(factor, dict) else {"factor": 1.0 if factor is None else factor}
    if method == "YARN" and not values.get("mscale_all_dim") and values.get("mscale") != 1:
        raise BadInputError("The config's mscale has no mscale_all_dim beside it, so transformers would ignore it.")
    if method != "PI":
        typed(values, ORIGINAL_LENGTH, Size, REQUIRED)
    return read_rope_scaling({"rope_scaling": values | {"rope_type": KINDS[method]}})


def _write_scaling(scaling: RopeScaling | None) -> Config:
    if not scaling:
        return {"extend_method": "None"}
    values = {name: value for name, value in vars(scaling).items() if name != "kind" and value is not None}
    factor = scaling.factor if scaling.kind == "linear" else values
    return {"extend_method": METHODS[scaling.kind], "scaling_factor": factor}


def _token_ids(config: Config) -> Config:
    """MindFormers hides the pad token from attention, and takes it to be 0. Tokens of real text must stay visible."""
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id") if config.get(name) is not None}
    in_text: list[Any] = [token for value in ids.values() for token in (value if isinstance(value, list) else [value])]
    pad = config.get("pad_token_id")
    return ids | {"pad_token_id": NO_TOKEN if pad is None or pad in in_text else pad}
