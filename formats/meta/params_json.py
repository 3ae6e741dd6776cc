"""`params.json`, in Meta's spelling and in Mistral's, to and from a model's facts."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...errors import BadInputError, some
from ...model import Config, Facts
from ...model.rope import RopeScaling
from ...model.typed import REQUIRED, Size, typed
from ..plain_llama import GIVE_CONFIG, StatedLlama, reading

SCALED_ROPE = RopeScaling("llama3", 8.0, 1.0, 4.0, 8192)  # constants of Meta's code
LLAMA_2_THETA, LLAMA_3_THETA, CODE_LLAMA_THETA = 10000.0, 500000.0, 1000000.0
SENTENCEPIECE_VOCABULARIES = (32000, 32016)  # of Llama 1, Llama 2 and Code Llama
LLAMA_3_VOCABULARY = 128256
LLAMA_3_2_WIDTHS = (2048, 3072)

SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
}
NUMBERS = {"norm_eps": "rms_norm_eps", "rope_theta": "rope_theta"}
LENGTHS = ("max_position_embeddings", "max_seq_len")
UNDERSTOOD = (
    *SIZES,
    *NUMBERS,
    *LENGTHS,
    *("multiple_of", "ffn_dim_multiplier", "use_scaled_rope", "sliding_window", "tied_embeddings"),
    *("max_batch_size", "model_parallel_size", "vision_max_num_chunks", "architecture", "_comment"),  # without effect
)


class Signs(NamedTuple):
    """What the tensor files show of the code that they are for."""

    vocab_size: int
    is_llama_2: bool
    is_llama_3: bool


@dataclass(frozen=True)
class WidthFormula:
    multiple_of: int
    ffn_dim_multiplier: float | None

    def size(self, dim: int) -> int:
        size = 8 * dim // 3
        size = size if self.ffn_dim_multiplier is None else int(self.ffn_dim_multiplier * size)
        return -(-size // self.multiple_of) * self.multiple_of

    @classmethod
    def giving(cls, size: int, dim: int) -> "WidthFormula":
        """The values of Meta's releases where some fit, and else ones that fit any size."""
        multiples = (256, 1024, 4096, 128, 64, 32)
        usual = (cls(multiple, factor) for factor in (None, 1.3, 1.2, 1.5) for multiple in multiples)
        return next((found for found in usual if found.size(dim) == size), cls(1, (size + 0.5) / (8 * dim // 3)))


def is_mistral(params: Config) -> bool:
    return "head_dim" in params and "hidden_dim" in params


def stated(params: Config, where: str) -> StatedLlama:
    """Only what the file spells out. It may be as little as `dim` and `n_heads`."""
    with reading(where):
        facts = _facts(params)
        length = next((typed(params, name, Size, REQUIRED) for name in LENGTHS if params.get(name) is not None), None)
    doubt = None
    if unknown := [name for name, value in params.items() if name not in UNDERSTOOD and value and value != -1]:
        found = some(f"{name} = {params[name]!r:.60}" for name in unknown)
        doubt = f"{where} has {found}, which may change the model, and which ckptflow cannot carry. {GIVE_CONFIG}"
    assumed = {"max_position_embeddings": length} if length else {}
    if "head_dim" not in facts:
        facts["head_dim"] = facts["hidden_size"] // facts["num_attention_heads"]
    return StatedLlama(where, facts, assumed, family="mistral" if is_mistral(params) else None, doubt=doubt)


def as_loaded(params: Config, where: str, signs: Signs, config: Facts | None) -> StatedLlama:
    """With what Meta's and Mistral's code take for the fields that are left out."""
    statement = stated(params, where)
    facts, warnings = dict(statement.facts), []
    facts.setdefault("rope_scaling", None)
    if not is_mistral(params):
        facts.setdefault("intermediate_size", WidthFormula(256, None).size(facts["hidden_size"]))
    if facts["rope_scaling"] and facts["hidden_size"] in LLAMA_3_2_WIDTHS:
        warnings.append(
            "use_scaled_rope is read as a factor of 8, as in Meta's code. Hugging Face's Llama 3.2 1B and 3B have 32, "
            "and tie the embedding: for that model, give its config.json with --config."
        )
    if config and facts["rope_scaling"] and config.rope_scaling == replace(SCALED_ROPE, factor=32.0):
        del facts["rope_scaling"]

    assumed: Config = {"num_key_value_heads": facts["num_attention_heads"], "rms_norm_eps": 1e-5}
    theta = facts.get("rope_theta") or _usual_theta(params, signs)
    doubt = statement.doubt
    if theta is None:
        doubt = doubt or (
            f"{where} has no rope_theta, and the loaders of this format differ in what they take for it. "
            "Add it to the file, or give the model's config.json with --config."
        )
    elif "rope_theta" not in facts and (is_mistral(params) or theta != LLAMA_2_THETA):
        warnings.append(f"{where} has no rope_theta. It is taken to be {theta:.0f}.")
    assumed |= {"rope_theta": theta, "max_position_embeddings": _usual_length(params, theta)}
    return replace(
        statement,
        facts=facts,
        assumed=assumed | statement.assumed,
        token_ids=token_ids(signs.vocab_size),
        warnings=tuple(warnings),
        doubt=doubt,
    )


def token_ids(vocab_size: int) -> Config:
    first, last = (128000, 128001) if vocab_size == LLAMA_3_VOCABULARY else (1, 2)
    return {"bos_token_id": first, "eos_token_id": last}


def write(model: Facts, *, for_llama_2: bool) -> Config:
    """Llama 2's code refuses keys that it does not know, such as rope_theta, and counts the vocabulary itself."""
    feed_forward = WidthFormula.giving(model.intermediate_size, model.hidden_size)
    params = {key: model[SIZES[key]] for key in ("dim", "n_layers", "n_heads", "n_kv_heads")}
    params |= {key: value for key, value in vars(feed_forward).items() if value is not None}
    params["norm_eps"] = model.rms_norm_eps
    if for_llama_2 and model.rope_theta == LLAMA_2_THETA:
        return params | {"vocab_size": -1}
    params |= {"vocab_size": model.vocab_size, "rope_theta": model.rope_theta}
    return params | ({"use_scaled_rope": True} if model.rope_scaling else {})


def _facts(params: Config) -> Config:
    given = {key: value for key, value in params.items() if value is not None and (key, value) != ("vocab_size", -1)}
    facts: Config = {
        name: typed(given, key, Size, REQUIRED)
        for key, name in SIZES.items()
        if key in given or key in ("dim", "n_heads")
    }
    facts |= {name: typed(given, key, float, REQUIRED) for key, name in NUMBERS.items() if key in given}
    if "head_dim" not in facts and facts["hidden_size"] % facts["num_attention_heads"]:
        raise BadInputError("The config's n_heads does not divide dim.")
    if "hidden_dim" not in given and ("multiple_of" in given or "ffn_dim_multiplier" in given):
        multiplier = typed(given, "ffn_dim_multiplier", float, REQUIRED) if "ffn_dim_multiplier" in given else None
        facts["intermediate_size"] = WidthFormula(typed(given, "multiple_of", Size, 256), multiplier).size(given["dim"])
    if "use_scaled_rope" in given:
        facts["rope_scaling"] = SCALED_ROPE if typed(given, "use_scaled_rope", bool, REQUIRED) else None
    if typed(given, "tied_embeddings", bool, False):
        facts["tie_word_embeddings"] = True
    if window := given.get("sliding_window"):
        window = int(window) if isinstance(window, str) and window.isdecimal() else window
        facts["sliding_window"] = typed({"sliding_window": window}, "sliding_window", Size, REQUIRED)
    return facts


def _usual_theta(params: Config, signs: Signs) -> float | None:
    if is_mistral(params):  # only the first Mistral, which has a window, leaves it out
        return LLAMA_2_THETA if params.get("sliding_window") else None
    if signs.is_llama_2 or signs.vocab_size in SENTENCEPIECE_VOCABULARIES:
        return LLAMA_2_THETA
    is_llama_3 = signs.is_llama_3 or signs.vocab_size == LLAMA_3_VOCABULARY or params.get("use_scaled_rope")
    return LLAMA_3_THETA if is_llama_3 else None


def _usual_length(params: Config, theta: float | None) -> int:
    if is_mistral(params):
        return 32768
    if params.get("use_scaled_rope"):
        return 131072
    return {LLAMA_2_THETA: 4096, CODE_LLAMA_THETA: 16384}.get(theta or 0, 8192)
