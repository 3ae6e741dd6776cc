"""Settles a checkpoint's config from its own settings, the config carried beside it, `--config` and `--model-type`."""

from dataclasses import dataclass, replace

from ....errors import BadInputError, some
from ....model import Architecture, Checkpoint, Config
from ....model.architecture import SIZES, TANH_GELU, Facts
from ....model.families import FAMILIES, family_named, plainest, portable_architecture, write_config
from ....model.family import Family
from ....model.rope_spellings import in_both
from ....storage import Folder
from ....transforms.precision import DTYPE_FIELDS, main_dtype, state_dtype
from ...base import SourceOptions
from ...files import side_files
from ...files.carried import CARRIED, find_config, rewritten
from ...padding import is_used
from ...settings import typed
from ...tokenizers import hf_tokenizer
from .. import core
from ..names import EMBEDDING
from .args import SOURCE_ROWS
from .stated_settings import CODED_TRAITS, StatedSettings

TRAINING_SETTINGS = ("max_position_embeddings", "attention_dropout")
ALWAYS_NEEDED = (*SIZES, "tie_word_embeddings", "normalization", "position_embedding_type", "hidden_act", "mlp_bias")
NEEDED_BY_SOME = ("query_pre_attn_scalar", *core.BEYOND_CORE)
GELUS = {"gelu", TANH_GELU}


@dataclass(frozen=True)
class Description:
    """Without a `config`, the architecture's vocab_size is not settled yet. `config_name` says where it is from."""

    statement: StatedSettings
    architecture: Architecture
    config: Config | None = None
    config_name: str = ""
    config_is_given: bool = False
    warnings: tuple[str, ...] = ()

    def apply(self, checkpoint: Checkpoint, rows: int, folder: Folder, is_trained: bool) -> Checkpoint:
        """Give the checkpoint its config. `rows` counts the embedding's rows, padding included."""
        checkpoint = checkpoint.warn(*self.statement.warnings, *self.warnings)
        if self.config is None:
            return self._derive_config(checkpoint, rows, folder)
        config, facts = self.config, self.statement.facts
        checkpoint = self._check_vocabulary(checkpoint, rows, folder, is_trained)
        if not self.config_is_given:  # the model may have been trained since the config was put beside it
            family = FAMILIES[self.architecture.model_type]
            known = {name: facts[name] for name in TRAINING_SETTINGS if name in facts and name in family.defaults}
            changed = {name: value for name, value in known.items() if value != getattr(self.architecture, name)}
            if changed.get("max_position_embeddings", 0) < self.architecture.max_position_embeddings:
                changed.pop("max_position_embeddings", None)  # a run on short samples takes no context away
            config = config | {family.key(name): value for name, value in changed.items()}
        if (self.config_is_given or is_trained) and any(name in config for name in DTYPE_FIELDS):
            config = state_dtype(config, main_dtype(checkpoint.tensors.values()))
        return replace(checkpoint, config=config if config == self.config else in_both(config))

    def _derive_config(self, checkpoint: Checkpoint, rows: int, folder: Folder) -> Checkpoint:
        # Most tokenizers ignore --vocab-size, so a size counts only if padding it gives the rows that are there.
        statement, files = self.statement, checkpoint.side_files
        stated = (statement.assumed | statement.facts).get("vocab_size")
        if not (stated and self._is_padding(rows - stated)):
            counted = hf_tokenizer.vocab_size(folder.storage, files)
            stated = counted if counted and counted <= rows and self._is_padding(rows - counted) else None
        elif rows != stated and statement.fields.get("tokenizer_type") == "NullTokenizer":
            checkpoint = checkpoint.warn(
                f"vocab_size is taken to be {stated}, as the args say. Up to version 0.16, Megatron's NullTokenizer "
                "adds an end-of-document token after that; if the model uses it, give the true size with --config."
            )
        if (family := FAMILIES[self.architecture.model_type]).needs_code:
            checkpoint = checkpoint.warn(
                f"transformers has no class for {family.title}, and this source has none of its code. "
                "To load an export, add the release's code and auto_map."
            )
        size = stated or typed(statement.fields, SOURCE_ROWS, int) or rows
        config = write_config(replace(self.architecture, vocab_size=size))
        config |= hf_tokenizer.token_ids(folder.storage, files)
        config = state_dtype(config, main_dtype(checkpoint.tensors.values()))
        return replace(checkpoint, config=config, config_is_derived=True, vocab_is_padded=not stated)

    def _check_vocabulary(self, checkpoint: Checkpoint, rows: int, folder: Folder, is_trained: bool) -> Checkpoint:
        vocab_size = self.architecture.vocab_size
        found = f"vocab_size is {vocab_size} in {self.config_name}, and the embedding has {rows} rows"
        advice = "If tokens were added in training, give the true size with --config."
        is_confirmed = "vocab_size" in self.statement.facts
        if not self._is_padding(rows - vocab_size):
            cause = f"{found}, which is more padding than Megatron adds. {advice}"
            if not self.config_is_given:
                raise BadInputError(cause)
            is_lost = not is_confirmed and is_used(
                checkpoint.tensors[EMBEDDING].slice(0, vocab_size, rows), folder.storage
            )
            return checkpoint.risk("config-mismatch", cause) if is_lost else checkpoint
        has_witness = is_confirmed or self.config_is_given or side_files.has_tokenizer(checkpoint.side_files)
        if rows > vocab_size and is_trained and not has_witness:
            return checkpoint.warn(f"{found}. No tokenizer confirms that the rest are padding. {advice}")
        return checkpoint

    def _is_padding(self, rows: int) -> bool:
        # One more than padding alone gives, for the NullTokenizer's extra token.
        layout = self.statement.layout
        multiple = typed(self.statement.fields, "make_vocab_size_divisible_by", int) or layout.vocab_multiple
        return rows <= multiple * layout.tp


def describe(folder: Folder, statement: StatedSettings, options: SourceOptions) -> Description:
    """Settings that fit no family, and a config that contradicts the settings, are refused."""
    family = family_named(options.model_type) if options.model_type else None
    (config, name), is_given = find_config(folder, CARRIED, options), options.config is not None
    if config is None:
        return _from_settings(folder, statement, family)

    architecture = portable_architecture(config)
    warnings = _check_agreement(statement, architecture, name)
    if family and family.model_type != architecture.model_type:
        if is_given and not architecture.normalized_head:  # Baichuan2's head may have been trained as a Llama's
            raise BadInputError(f"--model-type is {family.model_type}, but --config is of {architecture.model_type}.")
        architecture = _as_family(architecture, family, statement)
        config = rewritten(config, architecture)
    return Description(statement, architecture, config, name, is_given, warnings)


def _from_settings(folder: Folder, statement: StatedSettings, family: Family | None) -> Description:
    if not statement.title:
        raise BadInputError(
            f"{folder} does not state its architecture: its family, attention heads, norm epsilon, rope settings and "
            "vocabulary size are unknown. Give the model's config.json with --config."
        )
    if statement.doubt and not family:
        raise BadInputError(
            f"The family of {folder} is unknown, since {statement.doubt}. Give a config.json with --config, "
            f"or one of {', '.join(FAMILIES)} with --model-type."
        )
    traits = family.traits if family else {}
    facts, warnings = _forgiving(statement.facts, dict(traits), "--model-type")
    facts = statement.assumed | {name: traits[name] for name in (*CODED_TRAITS, "gated_mlp") if name in traits} | facts
    needed = [*ALWAYS_NEEDED, *(name for name in NEEDED_BY_SOME if family and name in family.defaults)]
    needed += ["rope_theta", "rope_scaling"] if facts.get("position_embedding_type") == "rope" else []
    needed += ["num_experts_per_tok"] if facts.get("num_experts") else []
    facts = {"vocab_size": 1} | facts
    if unstated := [name for name in needed if name not in facts]:
        raise BadInputError(
            f"The {statement.title} of {folder} leave open {some(unstated, 12)}. Give a config.json with --config."
        )
    architecture = Architecture.of(facts | {"model_type": "llama"})
    settled = _as_family(architecture, family, statement) if family else _choose_family(architecture, statement)
    return Description(statement, settled, warnings=warnings + statement.guesses)


def _choose_family(architecture: Architecture, statement: StatedSettings) -> Architecture:
    """The one that the checkpoint's classes are for, or else the plainest that computes the same."""
    if statement.family and not _misfits(architecture, named := FAMILIES[statement.family]):
        return _as_family(architecture, named, statement)
    if found := plainest(architecture):
        return found
    near = [
        family for family in FAMILIES.values() if ("num_experts" in family.defaults) == bool(architecture.num_experts)
    ]
    closest = min(near, key=lambda family: len(_misfits(architecture, family)))
    raise BadInputError(
        f"The model in the checkpoint's {statement.title} is of no known family. The closest, {closest.model_type}, "
        f"cannot have {_list_misfits(architecture, closest, statement)}. The known ones are {', '.join(FAMILIES)}."
    )


def _as_family(architecture: Architecture, family: Family, statement: StatedSettings) -> Architecture:
    if _misfits(architecture, family):
        raise BadInputError(
            f"--model-type {family.model_type} does not fit the checkpoint: "
            f"such a model cannot have {_list_misfits(architecture, family, statement)}."
        )
    return replace(architecture, model_type=family.model_type, normalized_head="normalized_head" in family.traits)


def _misfits(architecture: Architecture, family: Family) -> list[str]:
    """Megatron's head is used as it is stored, whatever the family does with it."""
    return [name for name in family.misfits(architecture) if name != "normalized_head"]


def _list_misfits(architecture: Architecture, family: Family, statement: StatedSettings) -> str:
    names = _misfits(architecture, family)
    return some(f"{name} = {getattr(architecture, name)!s:.80}{statement.quote(name)}" for name in names)


def _forgiving(facts: Facts, stated: Facts, where: str) -> tuple[Facts, tuple[str, ...]]:
    """Two slips of the frameworks' own importers give way to what the user states, with a warning."""
    window = stated.get("sliding_window")
    slips = {
        "hidden_act": {facts.get("hidden_act"), stated.get("hidden_act")} == GELUS,
        "sliding_window": window and facts.get("sliding_window") == window + 1,
    }
    names = [name for name, slipped in slips.items() if slipped]
    warnings = tuple(
        f"{name} is {stated[name]} by {where}, and {facts[name]} by the checkpoint's own settings. The first is used."
        for name in names
    )
    return facts | {name: stated[name] for name in names}, warnings


def _check_agreement(statement: StatedSettings, architecture: Architecture, config_name: str) -> tuple[str, ...]:
    chosen = {name: value for name, value in statement.alternatives.items() if getattr(architecture, name) == value}
    facts, warnings = _forgiving(statement.facts | chosen, vars(architecture), config_name)
    for name, (stated, saved) in architecture.differences(Architecture.of(vars(architecture) | facts)).items():
        # A config's vocab_size is often above the tokenizer's, and keeping more rows loses nothing.
        if name not in TRAINING_SETTINGS and not (name == "vocab_size" and stated > saved):
            raise BadInputError(
                f"{name} is {stated} in {config_name}, but {saved} by the checkpoint's own {statement.title}"
                f"{statement.quote(name)}. Give the config that belongs to these weights with --config."
            )
    return warnings
