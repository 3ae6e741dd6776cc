"""What `meta` and `mindspore` share. Each holds a Llama and little else, and says only part of what a config does."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..errors import BadInputError, some
from ..model import Architecture, Checkpoint, Config, Rule
from ..model.architecture import SIZES, Facts
from ..model.families import FAMILIES, family_named, plainest, portable_architecture, write_config
from ..storage import Folder
from ..tensors import DType, Tensor
from ..transforms.precision import DTYPE_FIELDS, main_dtype, state_dtype
from . import hf
from .base import SourceOptions
from .files.carried import FoundConfig, rewritten

WEIGHT_DTYPES = (DType.F32, DType.F16, DType.BF16)
# Baichuan2's head is normalised before it gets here.
ANY_LLAMA = (*SIZES, "model_type", "rope_theta", "tie_word_embeddings", "attention_dropout", "normalized_head")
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
    facts: Facts = field(default_factory=dict)
    assumed: Facts = field(default_factory=dict)
    token_ids: Config = field(default_factory=dict)
    family: str | None = None
    warnings: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()
    doubt: str | None = None


def has_hugging_face_weights(folder: Folder) -> bool:
    """Repositories often hold these formats beside their own, which is then the one to read."""
    return any(map(hf.ANY_WEIGHTS.fullmatch, [*folder.listing.files, *folder.listing.unreadable]))


def without_settings(checkpoint: Checkpoint) -> Checkpoint:
    """Another framework's writer would hand them on as its own."""
    for guess in checkpoint.settings.get(GUESSES, ()):
        checkpoint = checkpoint.risk("guessed-setting", guess)
    return replace(checkpoint, settings={})


def layer_rules(prefix: str) -> list[Rule]:
    """Meta's names within a layer, which MindFormers took over."""
    names = {
        "query": "attention.wq",
        "key": "attention.wk",
        "value": "attention.wv",
        "attention_output": "attention.wo",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
        "attention_norm": "attention_norm",
        "mlp_norm": "ffn_norm",
    }
    return [Rule(f"{prefix}layers.{{layer}}.{name}.{{parameter}}", (module,)) for module, name in names.items()]


def misfits(architecture: Architecture, allowed: Collection[str]) -> list[str]:
    """The fields, other than those allowed, in which the model is not a plain Llama."""
    plain = Architecture.of({name: getattr(architecture, name) for name in (*ANY_LLAMA, *allowed)})
    found = [name for name in architecture.differences(plain) if name not in ("sliding_layers", "moe_layers")]
    if "sliding_window" in found and (architecture.sliding_window or 0) >= architecture.max_position_embeddings:
        found.remove("sliding_window")  # no input is long enough to meet it
    return found + (["head_dim"] if architecture.head_dim % 2 else [])


def refuse_misfits(architecture: Architecture, names: Collection[str], title: str) -> None:
    if names:
        found = some((f"{name} = {getattr(architecture, name)!s:.120}" for name in dict.fromkeys(names)), 8)
        raise BadInputError(f"{title} cannot express this model's {found}. Choose another format with --to.")


def writable(checkpoint: Checkpoint, title: str, allowed: Collection[str], *, scaling_fits: bool) -> None:
    """Refuse a checkpoint that the framework would not load, or would compute something else with."""
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            f"The source does not state its vocab_size, so its padding cannot be told from real rows. {GIVE_CONFIG}"
        )
    architecture = portable_architecture(checkpoint.config)
    names = misfits(architecture, [*allowed, "rope_scaling"] if scaling_fits else allowed)
    if architecture.head_dim * architecture.num_attention_heads != architecture.hidden_size:
        names.append("head_dim")
    refuse_misfits(architecture, names, title)
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype not in WEIGHT_DTYPES:
            raise BadInputError(f"{name} is {tensor.dtype}, and {title} needs fp32, fp16 or bf16. Give --dtype.")


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Makes the refusals of `config_fields` name the file."""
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
    wanted = family_named(options.model_type).model_type if options.model_type else None
    if config is None:
        if statement.doubt:
            raise BadInputError(statement.doubt)
        config = write_config(_derive(statement, wanted)) | statement.token_ids
        checkpoint = replace(checkpoint, settings=checkpoint.settings | {GUESSES: statement.guesses})
        return replace(checkpoint, config=state_dtype(config, dtype), config_is_derived=True).warn(*statement.warnings)

    architecture = portable_architecture(config)
    if wanted and wanted != architecture.model_type and (options.config is None or architecture.normalized_head):
        architecture = _as_family(replace(architecture, normalized_head=False), wanted)
        config = rewritten(config, architecture)
    if wanted not in (None, architecture.model_type):
        raise BadInputError(
            f"--model-type is {wanted}, but the model_type in {name} is {architecture.model_type}. "
            "Leave the option out, or give another config with --config."
        )
    for fact, value in statement.facts.items():
        if (stated := getattr(architecture, fact)) != value:
            raise BadInputError(
                f"{fact} is {stated} in {name}, but {value} by {statement.where}. "
                "Give the config that belongs to these weights with --config."
            )
    if options.config is not None:
        config = state_dtype(config, dtype) if any(key in config for key in DTYPE_FIELDS) else config
        if architecture.normalized_head:
            checkpoint = checkpoint.warn("Outside Hugging Face the head is used as it is stored, and not normalised.")
    return replace(checkpoint, config=config)


def _derive(statement: StatedLlama, wanted: str | None) -> Architecture:
    facts = statement.assumed | statement.facts
    every_layer = tuple(range(facts["num_hidden_layers"]))
    architecture = Architecture.of({"model_type": "llama", "sliding_layers": every_layer} | facts)
    if wanted:
        return _as_family(architecture, wanted)
    if statement.family:
        return replace(architecture, model_type=statement.family)
    if plain := plainest(architecture):
        return plain
    raise BadInputError(f"The model that {statement.where} describes is of no known family. {GIVE_CONFIG}")


def _as_family(architecture: Architecture, wanted: str) -> Architecture:
    if unfit := FAMILIES[wanted].misfits(architecture):
        found = some(f"{name} = {getattr(architecture, name)!s:.80}" for name in unfit)
        raise BadInputError(f"--model-type {wanted} does not fit the checkpoint: such a model cannot have {found}.")
    return replace(architecture, model_type=wanted)
