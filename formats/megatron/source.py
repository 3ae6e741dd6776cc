"""What reading has in common for both forms: finding the iteration, the model's config, and its side files."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ...containers import json_text
from ...errors import BadInputError, some
from ...models import Architecture, Checkpoint, Config, Dropped
from ...models.families import portable_architecture, read_architecture, write_config
from ...models.naming import canonical
from ...models.precision import DTYPE_FIELDS, main_dtype, state_dtype
from ...storage import Folder
from .. import side_files
from ..base import SourceOptions
from .args import Args, read_facts
from .names import EMBEDDING, HEAD, TRAINING_STATE_RULE

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
CARRIED = "huggingface"  # the folder in which the config and side files wait for the way back
TRAINING_SETTINGS = ("max_position_embeddings", "attention_dropout")


def iteration_folder(folder: Folder) -> Folder:
    """The folder that the tracker names; without a tracker, `folder` itself."""
    if not (tracker := folder.find(TRACKER)):
        return folder
    text = json_text.decode(folder.storage.read(tracker)).strip()
    if text != RELEASE and not (text.isascii() and text.isdigit()):
        raise BadInputError(f"{tracker.location} must hold an iteration number or the word release, not {text!r:.60}.")
    name = text if text == RELEASE else f"iter_{int(text):07d}"
    if name not in folder.listing.folders:
        raise BadInputError(f"{folder}/{name} is missing, but {TRACKER} names it.")
    return folder / name


def check_version(saved: dict[str, Any], where: object) -> None:
    version = saved.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or not 2 <= version < 4:
        raise BadInputError(
            f"{where} has checkpoint_version {version!r}. ckptflow knows the QKV order of versions 2 and 3 only."
        )


@dataclass(frozen=True)
class Description:
    """What a checkpoint's args state, and the Hugging Face config that goes with it, if there is one."""

    facts: dict[str, Any]
    config: Config | None
    config_name: str
    config_is_given: bool


def describe(folder: Folder, args: Args, options: SourceOptions) -> Description:
    """Args that name another family, and a config that contradicts the args, are refused."""
    facts, config, name = read_facts(args), options.config, "--config"
    if config is None and (carried := folder.find(f"{CARRIED}/{side_files.CONFIG}")):
        config, name = json_text.parse_object(folder.storage.read(carried), carried.location), carried.location
    if config is not None:
        _check_agreement(facts, portable_architecture(config), name)
    elif not args:
        raise BadInputError(f"{folder} does not state its architecture. Give the model's config.json with --config.")
    elif unstated := [field.name for field in fields(Architecture) if field.name not in {*facts, "vocab_size"}]:
        raise BadInputError(f"The args of {folder} do not settle {some(unstated)}. Give a config.json with --config.")
    return Description(facts, config, name, options.config is not None)


def complete(checkpoint: Checkpoint, folder: Folder, description: Description) -> Checkpoint:
    """Give bare tensors their config and side files, cut off the padding, and account for every tensor."""
    embedding = checkpoint.tensors.get(EMBEDDING)
    if embedding is None or len(embedding.shape) != 2:
        raise BadInputError(f"{folder} has no matrix {EMBEDDING}. Its tensors are {some(checkpoint.tensors)}.")
    checkpoint = _with_config(checkpoint, description, rows=embedding.shape[0])
    architecture = read_architecture(checkpoint.config)
    checkpoint = canonical(_without_padding(checkpoint, architecture.vocab_size), architecture)

    source = folder / CARRIED if CARRIED in folder.listing.folders else iteration_folder(folder) / "tokenizer"
    carried, left = side_files.collect(source)
    if any(item.rule == TRAINING_STATE_RULE for item in checkpoint.dropped):
        checkpoint = checkpoint.warn(
            "The source's optimizer, scheduler and RNG state is dropped. The output holds weights only: "
            "it can start a new training run (--finetune), but cannot resume this one."
        )
    return replace(checkpoint, side_files=carried, dropped=checkpoint.dropped + left)


def _check_agreement(facts: dict[str, Any], architecture: Architecture, config_name: str) -> None:
    for name, saved in facts.items():
        stated = getattr(architecture, name)
        # A config's vocab_size is often above the tokenizer's, and keeping more rows loses nothing.
        if saved != stated and name not in TRAINING_SETTINGS and not (name == "vocab_size" and stated > saved):
            raise BadInputError(
                f"{name} is {stated} in {config_name}, but {saved} by the checkpoint's own args. "
                "Give the config that belongs to these weights with --config."
            )


def _with_config(checkpoint: Checkpoint, description: Description, rows: int) -> Checkpoint:
    facts, config, dtype = description.facts, description.config, main_dtype(checkpoint.tensors.values())
    if config is None:
        settled: dict[str, Any] = {"vocab_size": rows, **facts}
        config = state_dtype(write_config(Architecture(**settled)), dtype)
        return replace(checkpoint, config=config, vocab_is_padded="vocab_size" not in facts)
    if description.config_is_given:
        stated = any(name in config for name in DTYPE_FIELDS)
        return replace(checkpoint, config=state_dtype(config, dtype) if stated else config)

    # The model may have been trained since the config was put beside it.
    architecture = read_architecture(config)
    changed = {
        name: facts[name] for name in TRAINING_SETTINGS if facts.get(name) not in (None, getattr(architecture, name))
    }
    if "vocab_size" not in facts and rows > architecture.vocab_size:
        checkpoint = checkpoint.warn(
            f"The args do not state vocab_size, so {architecture.vocab_size} is taken from {description.config_name}. "
            "If tokens were added in training, give the new config with --config."
        )
    return replace(checkpoint, config=config | changed)


def _without_padding(checkpoint: Checkpoint, vocab_size: int) -> Checkpoint:
    tensors, padding = dict(checkpoint.tensors), {}
    for name in (EMBEDDING, HEAD):
        table = tensors.get(name)
        if table is not None and table.shape[:1] > (vocab_size,):
            tensors[name], padding[name] = table.slice(0, 0, vocab_size), table.slice(0, vocab_size, table.shape[0])
    dropped = (Dropped(f"{name} from row {vocab_size} on", "vocabulary padding") for name in padding)
    return replace(checkpoint, tensors=tensors, padding=padding, dropped=(*checkpoint.dropped, *dropped))
