"""What `meta` and `mindspore` share. Each holds a Llama and little else, and says only part of what a config does."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BadInputError, some
from ..families.common.family import Family
from ..families.common.hugging_face import labelled
from ..families.common.registry import family, family_named, plainest, portable_model
from ..model import Checkpoint, Config, Facts, Naming, Rule
from ..model.facts import SIZES
from ..model.rules import modules
from ..model.structure import TEXT
from ..storage import Folder
from ..tensors import DType, Tensor
from ..transforms.precision import DTYPE_FIELDS, main_dtype, state_dtype
from . import hf
from .base import SourceOptions
from .files.carried import FoundConfig, rewritten

WEIGHT_DTYPES = (DType.F32, DType.F16, DType.BF16)
# Baichuan2's head is normalised before it gets here.
ANY_LLAMA = (*SIZES, "rope_theta", "tie_word_embeddings", "attention_dropout", "normalized_head")
# The names of the tensors have room for these too, whether or not the framework can run them.
NAMEABLE = ("rope_scaling", "qkv_bias", "attention_bias", "sliding_window", "sliding_layers")
GUESSES = "guesses"  # a setting: what the framework would assume, and another would take for a fact
GIVE_CONFIG = "Give the model's config.json with --config."


@dataclass(frozen=True)
class StatedLlama:
    """What the file `where` says. A config must agree with `facts`, and `assumed` fills in where there is none.

    `warnings`, `guesses` and `doubt` count only without a config. A doubt then refuses the checkpoint.
    """

    where: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)
    token_ids: Config = field(default_factory=dict)
    family: str | None = None
    warnings: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()
    doubt: str | None = None


def has_hugging_face_weights(folder: Folder) -> bool:
    """Repositories often hold these formats beside their own, which is then the one to read."""
    return any(map(hf.ANY_WEIGHTS.fullmatch, [*folder.listing.files, *folder.listing.unreadable]))


def without_settings(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    """Another framework's writer would hand them on as its own."""
    for guess in checkpoint.settings.get(GUESSES, ()):
        checkpoint = checkpoint.risk("guessed-setting", guess)
    return replace(checkpoint, settings={})


def layer_rules(prefix: str) -> list[Rule]:
    """Meta's names within a layer, which MindFormers took over."""
    layer = prefix + "layers.{layer}."
    return [
        *modules("attention", f"{layer}attention.", query="wq", key="wk", value="wv", output="wo"),
        *modules("mlp", f"{layer}feed_forward.", gate="w1", up="w3", down="w2"),
        *modules("attention", layer, norm="attention_norm"),
        *modules("mlp", layer, norm="ffn_norm"),
    ]


def naming(title: str, rules: list[Rule]) -> Naming:
    return Naming(title, lambda _model, place: rules if place.component == TEXT else ())


def refuse_misfits(facts: Facts, allowed: Collection[str], title: str, more: Collection[str] = ()) -> None:
    """The facts, other than those allowed, in which the model is not a plain Llama."""
    plain = Facts.of({name: facts[name] for name in (*ANY_LLAMA, *allowed)})
    found = [name for name in facts.differences(plain) if name not in ("sliding_layers", "moe_layers")]
    if "sliding_window" in found and facts.sliding_window >= facts.max_position_embeddings:
        found.remove("sliding_window")  # no input is long enough to meet it
    if names := dict.fromkeys([*found, *["head_dim"] * (facts.head_dim % 2), *more]):
        listed = some(map(facts.quote, names), 8)
        raise BadInputError(f"{title} cannot express this model's {listed}. Choose another format with --to.")


def writable(checkpoint: Checkpoint[Any], title: str, allowed: Collection[str], *, scaling_fits: bool) -> None:
    """Refuse a checkpoint that the framework would not load, or would compute something else with."""
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            f"The source does not state its vocab_size, so its padding cannot be told from real rows. {GIVE_CONFIG}"
        )
    facts = checkpoint.known_model.facts
    is_narrow = facts.head_dim * facts.num_attention_heads != facts.hidden_size
    refuse_misfits(facts, [*allowed, "rope_scaling"] if scaling_fits else allowed, title, ["head_dim"] * is_narrow)
    for name, tensor in labelled(checkpoint).tensors.items():
        if tensor.dtype not in WEIGHT_DTYPES:
            raise BadInputError(f"{name} is {tensor.dtype}, and {title} needs fp32, fp16 or bf16. Give --dtype.")


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Makes the refusals of `typed` name the file."""
    try:
        yield
    except BadInputError as error:
        raise BadInputError(str(error).replace("The config's", f"In {where},")) from None


def matrix_shape(tensors: Mapping[str, Tensor], name: str) -> tuple[int, int]:
    if name not in tensors or len(shape := tensors[name].shape) != 2 or not all(shape):
        raise BadInputError(f"The checkpoint has no matrix {name}. Its tensors are {some(tensors) or 'none'}.")
    return shape[0], shape[1]


def layer_count(tensors: Mapping[str, Tensor], prefix: str) -> int:
    return len({name.removeprefix(prefix).partition(".")[0] for name in tensors if name.startswith(prefix)})


def with_config(
    checkpoint: Checkpoint, statement: StatedLlama, found: FoundConfig, options: SourceOptions
) -> Checkpoint:
    """Give bare tensors the config that was found, or else one that is derived from the statement."""
    config, name = found
    if odd := [name for name, tensor in checkpoint.tensors.items() if not tensor.dtype.is_plain_float]:
        raise BadInputError(f"{odd[0]} is {checkpoint.tensors[odd[0]].dtype}. ckptflow reads unquantised weights only.")
    dtype = main_dtype(checkpoint.tensors.values())
    wanted = family_named(options.model_type) if options.model_type else None
    if config is None:
        if statement.doubt:
            raise BadInputError(statement.doubt)
        config = _derive(statement, wanted) | statement.token_ids
        checkpoint = replace(checkpoint, settings=checkpoint.settings | {GUESSES: statement.guesses})
        return replace(checkpoint, config=state_dtype(config, dtype), config_is_derived=True).warn(*statement.warnings)

    model = portable_model(config)
    facts = model.facts
    if wanted and wanted.model_type != model.family:
        if options.config is not None and not facts.normalized_head:
            raise BadInputError(
                f"--model-type is {wanted.model_type}, but the model_type in {name} is {model.family}. "
                "Leave the option out, or give another config with --config."
            )
        facts = facts.but(normalized_head=False)
        config = rewritten(config, _fitting(wanted, facts), facts)
    for fact, value in statement.facts.items():
        if facts[fact] != value:
            raise BadInputError(
                f"{fact} is {facts[fact]} in {name}, but {value} by {statement.where}. "
                "Give the config that belongs to these weights with --config."
            )
    refuse_misfits(facts, NAMEABLE, checkpoint.naming.title)
    if options.config is not None:
        config = state_dtype(config, dtype) if any(key in config for key in DTYPE_FIELDS) else config
        if facts.normalized_head:
            checkpoint = checkpoint.warn("Outside Hugging Face the head is used as it is stored, and not normalised.")
    return replace(checkpoint, config=config)


def _derive(statement: StatedLlama, wanted: Family | None) -> Config:
    stated = statement.assumed | statement.facts
    facts = Facts.of({"sliding_layers": tuple(range(stated["num_hidden_layers"]))} | stated)
    if (
        chosen := _fitting(wanted, facts)
        if wanted
        else family(statement.family)
        if statement.family
        else plainest(facts)
    ):
        return chosen.write(facts)
    raise BadInputError(f"The model that {statement.where} describes is of no known family. {GIVE_CONFIG}")


def _fitting(wanted: Family, facts: Facts) -> Family:
    if unfit := wanted.misfits(facts):
        found = some(map(facts.quote, unfit))
        raise BadInputError(
            f"--model-type {wanted.model_type} does not fit the checkpoint: such a model cannot have {found}."
        )
    return wanted
