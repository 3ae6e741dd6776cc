"""Settles a Megatron checkpoint's config from its args, the config carried beside it, and `--config`."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ...containers import json_text
from ...errors import BadInputError, some
from ...models import Architecture, Checkpoint, Config
from ...models.families import portable_architecture, read_architecture, write_config
from ...models.precision import DTYPE_FIELDS, main_dtype, state_dtype
from ...storage import Folder
from .. import side_files
from ..base import SourceOptions
from .args import Args, read_facts
from .directory import CARRIED, RELEASE, iteration_folder

TRAINING_SETTINGS = ("max_position_embeddings", "attention_dropout")


@dataclass(frozen=True)
class Description:
    """`facts` are what the args state. `config_name` says where `config` is from, if there is one."""

    args: Args
    facts: dict[str, Any]
    config: Config | None
    config_name: str
    config_is_given: bool
    is_release: bool

    def apply(self, checkpoint: Checkpoint, rows: int) -> Checkpoint:
        """Give the checkpoint its config. `rows` counts the embedding's rows, padding included."""
        if self.config is None:
            return self._from_args(checkpoint, rows)
        architecture, config = read_architecture(self.config), self.config
        checkpoint = checkpoint.warn(*self._check_vocabulary(checkpoint, architecture.vocab_size, rows))
        if not self.config_is_given:  # the model may have been trained since the config was put beside it
            known = {name: self.facts[name] for name in TRAINING_SETTINGS if name in self.facts}
            config = config | {name: value for name, value in known.items() if value != getattr(architecture, name)}
        if (self.config_is_given or not self.is_release) and any(name in config for name in DTYPE_FIELDS):
            config = state_dtype(config, main_dtype(checkpoint.tensors.values()))
        return replace(checkpoint, config=config)

    def _from_args(self, checkpoint: Checkpoint, rows: int) -> Checkpoint:
        # Most tokenizers ignore --vocab-size, so it counts only if padding it gives the rows that are there.
        stated = self.facts.get("vocab_size")
        is_known = stated is not None and _is_padding(rows - stated, checkpoint)
        settled: dict[str, Any] = self.facts | {"vocab_size": stated if is_known else rows}
        config = state_dtype(write_config(Architecture(**settled)), main_dtype(checkpoint.tensors.values()))
        if is_known and rows != stated and self.args.get("tokenizer_type") == "NullTokenizer":
            checkpoint = checkpoint.warn(
                f"vocab_size is taken to be {stated}, as the args say. Up to version 0.16, Megatron's NullTokenizer "
                "adds an end-of-document token after that; if the model uses it, give the true size with --config."
            )
        return replace(checkpoint, config=config, config_is_derived=True, vocab_is_padded=not is_known)

    def _check_vocabulary(self, checkpoint: Checkpoint, vocab_size: int, rows: int) -> list[str]:
        found = f"vocab_size is {vocab_size} in {self.config_name}, and the embedding has {rows} rows"
        advice = "If tokens were added in training, give the true size with --config."
        if not _is_padding(rows - vocab_size, checkpoint):
            if self.config_is_given:
                return [f"{found}. That is more padding than Megatron adds: check that no real tokens are cut off."]
            raise BadInputError(f"{found}, which is more padding than Megatron adds. {advice}")
        if rows > vocab_size and "vocab_size" not in self.facts and not self.config_is_given:
            return [f"{found}. The args do not confirm that the rest are padding. {advice}"]
        return []


def describe(folder: Folder, args: Args, options: SourceOptions) -> Description:
    """Args that name another family, and a config that contradicts the args, are refused."""
    facts, config, name = read_facts(args), options.config, "--config"
    if config is None and (carried := folder.find(f"{CARRIED}/{side_files.CONFIG}")):
        config, name = json_text.read(folder.storage, carried), carried.location
    if config is not None:
        _check_agreement(facts, portable_architecture(config), name)
    elif not args:
        raise BadInputError(f"{folder} does not state its architecture. Give the model's config.json with --config.")
    elif unstated := [field.name for field in fields(Architecture) if field.name not in {*facts, "vocab_size"}]:
        raise BadInputError(f"The args of {folder} do not settle {some(unstated)}. Give a config.json with --config.")
    is_release = iteration_folder(folder).location.endswith(f"/{RELEASE}")
    return Description(args, facts, config, name, options.config is not None, is_release)


def _is_padding(rows: int, checkpoint: Checkpoint) -> bool:
    # One more than padding alone gives, for the NullTokenizer's extra token.
    return rows <= checkpoint.layout.vocab_multiple * checkpoint.layout.tp


def _check_agreement(facts: dict[str, Any], architecture: Architecture, config_name: str) -> None:
    for name, saved in facts.items():
        stated = getattr(architecture, name)
        # A config's vocab_size is often above the tokenizer's, and keeping more rows loses nothing.
        if saved != stated and name not in TRAINING_SETTINGS and not (name == "vocab_size" and stated > saved):
            raise BadInputError(
                f"{name} is {stated} in {config_name}, but {saved} by the checkpoint's own args. "
                "Give the config that belongs to these weights with --config."
            )
