"""Settles a checkpoint's config from its own settings, the config carried beside it, `--config` and `--model-type`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ....errors import BadInputError, some
from ....families.common.family import Family
from ....families.common.frameworks import without
from ....families.common.registry import (
    MODEL_TYPES,
    all_families,
    equally_plain,
    family,
    family_named,
    in_both_spellings,
    portable_model,
    tied_as,
    with_facts,
)
from ....families.common.towers import require_same_towers
from ....model import Checkpoint, Config, Facts, Model
from ....model.blocks.mlp import TANH_GELU
from ....model.facts import SIZES
from ....storage import Folder
from ....tensors import Tensor
from ....transforms.precision import DTYPE_FIELDS, main_dtype, state_dtype
from ...base import SourceOptions
from ...files import side_files
from ...files.carried import CARRIED, find_config, rewritten
from ...padding import is_used
from ...tokenizers import hf_tokenizer
from ..blocks import stated
from .args import SOURCE_ROWS
from .stated_settings import StatedSettings, spec_owners

TRAINING_SETTINGS = ("max_position_embeddings", "attention_dropout")
ALWAYS_NEEDED = (*SIZES, "tie_word_embeddings", "normalization", "position_embedding_type", "hidden_act", "mlp_bias")
GELUS = {"gelu", TANH_GELU}


@dataclass(frozen=True)
class Description:
    """`config_name` says where the config is from. Without one it is derived, and its vocabulary is not settled yet."""

    statement: StatedSettings
    config: Config
    config_name: str = ""
    config_is_given: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def model(self) -> Model:
        return portable_model(self.config)

    def apply(self, checkpoint: Checkpoint, embedding: Tensor, folder: Folder) -> Checkpoint:
        """Give the checkpoint its config. The embedding still has its padding."""
        checkpoint = checkpoint.warn(*self.warnings)
        if not self.config_name:
            return self._derive_config(checkpoint, embedding.shape[0], folder)
        config, facts, own = self.config, self.statement.facts, self.model.facts
        checkpoint = self._check_vocabulary(checkpoint, embedding, folder)
        if not self.config_is_given:  # the model may have been trained since the config was put beside it
            changed = {name: facts[name] for name in TRAINING_SETTINGS if facts.get(name, own[name]) != own[name]}
            if changed.get("max_position_embeddings", 0) < own.max_position_embeddings:
                changed.pop("max_position_embeddings", None)  # a run on short samples takes no context away
            config = with_facts(config, **changed)
        if (self.config_is_given or checkpoint.is_trained) and any(name in config for name in DTYPE_FIELDS):
            config = state_dtype(config, main_dtype(checkpoint.tensors.values()))
        return replace(checkpoint, config=config if config == self.config else in_both_spellings(config))

    def _derive_config(self, checkpoint: Checkpoint, rows: int, folder: Folder) -> Checkpoint:
        # Most tokenizers ignore --vocab-size, so a size counts only if padding it gives the rows that are there.
        statement, files = self.statement, checkpoint.side_files
        size = (statement.assumed | statement.facts).get("vocab_size")
        if not (size and self._is_padding(rows - size)):
            counted = hf_tokenizer.vocab_size(folder.storage, files)
            size = counted if counted and counted <= rows and self._is_padding(rows - counted) else None
        elif rows != size and statement.fields.get("tokenizer_type") == "NullTokenizer":
            checkpoint = checkpoint.warn(
                f"vocab_size is taken to be {size}, as the args say. Up to version 0.16, Megatron's NullTokenizer "
                "adds an end-of-document token after that; if the model uses it, give the true size with --config."
            )
        if (own := family(self.model.family)).needs_code:
            checkpoint = checkpoint.warn(
                f"transformers has no class for {own.title}, and this source has none of its code. "
                "To load an export, add the release's code and auto_map."
            )
        config = with_facts(self.config, vocab_size=size or stated(statement.fields, SOURCE_ROWS, int) or rows)
        ids = without(hf_tokenizer.token_ids(folder.storage, files), *self.model.traits)  # the model may compute by one
        config = state_dtype(config | ids, main_dtype(checkpoint.tensors.values()))
        return replace(checkpoint, config=config, config_is_derived=True, vocab_is_padded=not size)

    def _check_vocabulary(self, checkpoint: Checkpoint, embedding: Tensor, folder: Folder) -> Checkpoint:
        size, rows = self.model.facts.vocab_size, embedding.shape[0]
        found = f"vocab_size is {size} in {self.config_name}, and the embedding has {rows} rows"
        advice = "If tokens were added in training, give the true size with --config."
        is_confirmed = "vocab_size" in self.statement.facts
        if not self._is_padding(rows - size):
            cause = f"{found}, which is more padding than Megatron adds. {advice}"
            if not self.config_is_given:
                raise BadInputError(cause)
            is_lost = not is_confirmed and is_used(embedding.slice(0, size, rows), folder.storage)
            return checkpoint.risk("config-mismatch", cause) if is_lost else checkpoint
        has_witness = is_confirmed or self.config_is_given or side_files.has_tokenizer(checkpoint.side_files)
        if rows > size and checkpoint.is_trained and not has_witness:
            return checkpoint.warn(f"{found}. No tokenizer confirms that the rest are padding. {advice}")
        return checkpoint

    def _is_padding(self, rows: int) -> bool:
        # One more than padding alone gives, for the NullTokenizer's extra token.
        layout = self.statement.layout
        multiple = stated(self.statement.fields, "make_vocab_size_divisible_by", int) or layout.vocab_multiple
        return bool(rows <= multiple * layout.tp)


def describe(folder: Folder, statement: StatedSettings, options: SourceOptions) -> Description:
    """Settings that fit no family, and a config that contradicts the settings, are refused."""
    (config, name), is_given = find_config(folder, CARRIED, options), options.config is not None
    stated_types = statement.family, (config or {}).get("model_type")
    wanted = family_named(options.model_type, *stated_types) if options.model_type else None
    if config is None:
        return _from_settings(folder, statement, wanted)
    model = portable_model(config := tied_as(config, statement.facts.get("tie_word_embeddings")))
    require_same_towers(statement.facts, config, name)
    warnings = _check_agreement(statement, model.facts, name)
    if wanted and wanted.model_type != model.family:
        if is_given and not model.facts.normalized_head:  # such a head may have been trained as a plain one
            raise BadInputError(f"--model-type is {wanted.model_type}, but --config is of {model.family}.")
        _require_fit(model.facts, wanted, statement, None)
        config = rewritten(config, wanted, model.facts)
    return Description(statement, config, name, is_given, warnings)


def _from_settings(folder: Folder, statement: StatedSettings, wanted: Family | None) -> Description:
    if not statement.title:
        raise BadInputError(
            f"{folder} does not state its architecture: its family, attention heads, norm epsilon, rope settings and "
            "vocabulary size are unknown. Give the model's config.json with --config."
        )
    if statement.doubt and not wanted:
        raise BadInputError(
            f"The family of {folder} is unknown, since {statement.doubt}. Give a config.json with --config, "
            f"or one of {', '.join(MODEL_TYPES)} with --model-type."
        )
    facts = {"vocab_size": 1} | statement.assumed | statement.facts
    needed = [*ALWAYS_NEEDED, *(wanted.megatron.needs if wanted else ())]
    needed += ["rope_theta", "rope_scaling"] if facts.get("position_embedding_type") == "rope" else []
    needed += ["num_experts_per_tok"] if facts.get("num_experts") else []
    if unstated := [name for name in needed if name not in facts]:
        raise BadInputError(
            f"The {statement.title} of {folder} leave open {some(unstated, 12)}. Give a config.json with --config."
        )
    settled, warnings = Facts.of(facts), tuple[str, ...]()
    if wanted:
        if "hidden_act" in wanted.misfits(settled):
            forgiven, warnings = _forgiving(facts, wanted.read(wanted.write(settled)).facts, "--model-type")
            settled = Facts.of(forgiven)
        _require_fit(settled, wanted, statement, facts)
    chosen = wanted or _choose_family(settled, statement, facts)
    return Description(statement, chosen.write(settled), warnings=warnings + statement.guesses)


def _choose_family(facts: Facts, statement: StatedSettings, among: Collection[str]) -> Family:
    """The one that the checkpoint's classes are for, or else the plainest that computes the same."""
    named = family(statement.family) if statement.family else None
    kin = [each for each in all_families() if named and each.megatron.own_classes == named.megatron.own_classes != ""]
    for each in filter(None, (named, *kin)):
        if not _misfits(facts, each, among):
            return each
    if not named or named.plainness is not None:
        builders = spec_owners(statement.fields)
        found = (builders and equally_plain(facts, builders)) or equally_plain(facts)
        if len(found) > 1:
            raise BadInputError(
                f"The model in the checkpoint's {statement.title} could be of several families. Give one of "
                f"{', '.join(each.model_type for each in found)} with --model-type, or its config.json with --config."
            )
        if found:
            return found[0]
    near = [
        each for each in all_families() if each.plainness and bool(each.key("num_experts")) == bool(facts.num_experts)
    ]
    closest = named or min(near, key=lambda each: len(_misfits(facts, each, None)))
    raise BadInputError(
        f"The model in the checkpoint's {statement.title} is of no known family. The closest, {closest.model_type}, "
        f"cannot have {_list_misfits(facts, closest, statement, among if named else None)}. "
        f"The known ones are {', '.join(MODEL_TYPES)}."
    )


def _require_fit(facts: Facts, wanted: Family, statement: StatedSettings, among: Collection[str] | None) -> None:
    if _misfits(facts, wanted, among):
        raise BadInputError(
            f"--model-type {wanted.model_type} does not fit the checkpoint: "
            f"such a model cannot have {_list_misfits(facts, wanted, statement, among)}."
        )


def _misfits(facts: Facts, candidate: Family, among: Collection[str] | None) -> list[str]:
    """Megatron's head is used as it is stored, whatever the family does with it."""
    return [name for name in candidate.misfits(facts, among) if name != "normalized_head"]


def _list_misfits(facts: Facts, candidate: Family, statement: StatedSettings, among: Collection[str] | None) -> str:
    return some(f"{facts.quote(name)}{statement.quote(name)}" for name in _misfits(facts, candidate, among))


def _forgiving(facts: dict[str, Any], own: Facts, where: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Two slips of the frameworks' own importers give way to what the user states, with a warning."""
    slips = {
        "hidden_act": {facts.get("hidden_act"), own.hidden_act} == GELUS,
        "sliding_window": own.sliding_window and facts.get("sliding_window") == own.sliding_window + 1,
    }
    names = [name for name, slipped in slips.items() if slipped]
    warnings = tuple(
        f"{name} is {own[name]} by {where}, and {facts[name]} by the checkpoint's own settings. The first is used."
        for name in names
    )
    return facts | {name: own[name] for name in names}, warnings


def _check_agreement(statement: StatedSettings, own: Facts, config_name: str) -> tuple[str, ...]:
    chosen = {name: value for name, value in statement.alternatives.items() if own[name] == value}
    facts, warnings = _forgiving(statement.facts | chosen, own, config_name)
    for name, (configured, saved) in own.differences(own.but(**facts)).items():
        # A config's vocab_size is often above the tokenizer's, and keeping more rows loses nothing.
        if name not in TRAINING_SETTINGS and not (name == "vocab_size" and configured > saved):
            raise BadInputError(
                f"{name} is {configured} in {config_name}, but {saved} by the checkpoint's own {statement.title}"
                f"{statement.quote(name)}. Give the config that belongs to these weights with --config."
            )
    return warnings
