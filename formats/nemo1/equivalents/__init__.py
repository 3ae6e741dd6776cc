"""The way between NeMo's names and the other formats, for models that exist in both."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from ....errors import BadInputError, some
from ....model import Checkpoint, Config
from ....storage import Storage
from ....transforms.precision import DTYPE_FIELDS, is_quantised, main_dtype, state_dtype
from ...tokenizers import tokenizer_swap
from ..model import CARRIED, NEMO_NAMES, TARGETS, NemoModel, Vocabulary, nemo_of, settings_of
from ..rules import Rules
from ..tokenizers import tokenizer_files, tokens
from . import bert, gpt, t5

TRAINER = {"micro_batch_size": 1, "global_batch_size": 1, "optim": {}, "data": {}}
OF_THE_LAYOUT = re.compile("model_parallel|vocab|tokenizer$|^(nemo_version|precision|megatron_amp_O2)$")


class Equivalent(Protocol):
    """A module that pairs a type of NeMo's with Hugging Face models. Each function refuses what has no partner."""

    def describe(self, model: NemoModel, vocab_size: int, family: str | None) -> Config:
        """The Hugging Face config."""

    def essentials(self, config: Config) -> Config:
        """All in a Hugging Face config that decides the output."""

    def write_fields(self, config: Config) -> Config:
        """NeMo's config."""

    def enter(self, checkpoint: Checkpoint, model: NemoModel) -> tuple[Checkpoint, NemoModel]: ...

    def leave(self, checkpoint: Checkpoint, model: NemoModel) -> Checkpoint[Any]: ...


EQUIVALENTS: dict[str, Equivalent] = {"gpt": gpt, "t5": t5, "bert": bert}


def described(checkpoint: Checkpoint, family: str | None, token_ids: Config) -> Checkpoint:
    """With the config of the same Hugging Face model, or else with a few sizes in that spelling."""
    model, dtype = nemo_of(checkpoint), main_dtype(checkpoint.tensors.values())
    rules = Rules(model)
    size, unfit = checkpoint.tensors[rules.embedding].shape[0], None
    try:
        if model.kind not in EQUIVALENTS:
            raise BadInputError(f"NeMo's {model.kind} is a model of its own.")
        config = EQUIVALENTS[model.kind].describe(model, size, family)
        config |= t5.token_ids(model, token_ids) if model.kind == "t5" else token_ids
    except BadInputError as error:
        if family:
            raise
        counts = [*rules.layer_counts(checkpoint.tensors).values()]
        layers = dict(zip(("encoder_layers", "decoder_layers"), counts, strict=False)) if model.has_two_stacks else {}
        layers = layers or {"num_hidden_layers": model.top.get("dec_num_layers", counts[-1])}
        config, unfit = {"model_type": f"nemo-{model.kind}", **layers, "vocab_size": size}, str(error)
    settings = settings_of(replace(model, unfit=unfit, dtype=model.dtype or dtype))
    return replace(checkpoint, config=state_dtype(config, dtype), config_is_derived=True, settings=settings)


def with_config(checkpoint: Checkpoint, config: Config, name: str) -> Checkpoint:
    """With a Hugging Face config in place of the derived one, if both describe the same model."""
    model = nemo_of(checkpoint)
    if model.unfit:
        raise BadInputError(f"{name} is a Hugging Face config, but this model has none. {model.unfit}")
    if _kind_for(config) != model.kind:
        raise BadInputError(f"{name} is of a {config.get('model_type')} model, and not of NeMo's {model.kind}.")
    if differences := _differences(model.kind, config, checkpoint.config):
        raise BadInputError(f"{name} does not describe this checkpoint: it has {differences} by NeMo's config.")
    if name == "--config" and any(field in config for field in DTYPE_FIELDS):
        config = state_dtype(config, main_dtype(checkpoint.tensors.values()))
    return replace(checkpoint, config=config, config_is_derived=False)


def _kind_for(config: Config) -> str:
    if config.get("model_type") == "bert":
        raise BadInputError(
            "NeMo's BERT normalises before each block and plain BERT after it, so they are different models. "
            "Only the model_type megatron-bert has a NeMo equivalent."
        )
    return {"t5": "t5", "megatron-bert": "bert"}.get(str(config.get("model_type")), "gpt")


def _differences(kind: str, config: Config, other: Config) -> str:
    stated, found = (EQUIVALENTS[kind].essentials(each) for each in (config, other))
    return some(f"{name} = {value} ({found.get(name)})" for name, value in stated.items() if value != found.get(name))


def comparable(first: Checkpoint, second: Checkpoint) -> list[Checkpoint]:
    """With configs that differ only where the models do, if either is NeMo's. Families need no such help."""
    sides = [first, second]
    models = [nemo_of(side) for side in sides if side.naming == NEMO_NAMES]
    if len(models) == 2 and any(model.unfit for model in models):
        configs = [
            {name: own for name, own in model.fields.items() if not OF_THE_LAYOUT.search(name)} for model in models
        ]
        return [replace(side, config=config) for side, config in zip(sides, configs, strict=True)]
    if (
        models
        and models[0].kind in ("t5", "bert")
        and first.config.get("model_type") == second.config.get("model_type")
    ):
        with suppress(BadInputError):
            return [replace(side, config=EQUIVALENTS[models[0].kind].essentials(side.config)) for side in sides]
    return sides


def export(checkpoint: Checkpoint) -> Checkpoint[Any]:
    model = nemo_of(checkpoint)
    if model.unfit:
        raise BadInputError(f"No other format has this model, so it can only be written with --to nemo. {model.unfit}")
    checkpoint = replace(checkpoint, side_files=model.portable_files, settings={})
    return EQUIVALENTS[model.kind].leave(checkpoint, model)


def adopt(checkpoint: Checkpoint, storage: Storage) -> Checkpoint:
    if checkpoint.naming == NEMO_NAMES:
        if refusal := nemo_of(checkpoint).refusal:
            raise BadInputError(refusal)
        for cause in nemo_of(checkpoint).mismatches:
            checkpoint = checkpoint.risk("tokenizer-mismatch", cause)
        return _following_the_layers(checkpoint)
    if is_quantised(checkpoint):
        raise BadInputError("The source is quantised, and NeMo needs plain floats. Choose some with --dtype.")
    config, kind = checkpoint.config, _kind_for(checkpoint.config)
    equivalent = EQUIVALENTS[kind]
    model = NemoModel(kind, TRAINER | equivalent.write_fields(config) | {"target": TARGETS[kind]})
    size = equivalent.essentials(config)["vocab_size"]
    if differences := _differences(kind, config, equivalent.describe(model, size, None)):
        raise BadInputError(f"The model has {differences} in NeMo 1, which cannot compute that. Try --to nemo2.")
    checkpoint, model = equivalent.enter(checkpoint, model)

    own = {name: file for name, file in checkpoint.side_files.items() if tokenizer_swap.belongs(name)}
    try:
        packed = tokenizer_files.pack(storage, own, {})
    except BadInputError as error:  # the weights are still of use, and NeMo stops at a tokenizer without a name
        packed = tokenizer_files.Packed({"library": "huggingface", "type": None} | tokenizer_files.NO_FILES, {})
        checkpoint = checkpoint.warn(
            f"{error} Otherwise NeMo restores the archive only if tokenizer.type is set to a Hugging Face one."
        )
    for cause in packed.mismatches:
        checkpoint = checkpoint.risk("tokenizer-mismatch", cause)
    section = packed.fields | (t5.tokenizer_fields(storage, own, packed, size) if kind == "t5" else {})
    model = replace(model, fields=model.fields | {"tokenizer": section}, portable_files=checkpoint.side_files)
    counted = tokens.read(storage, model, "tokenizer", packed.files)
    model = replace(model, vocabulary=Vocabulary(counted.count if counted else None, size))
    members = packed.files | {CARRIED + name: file for name, file in checkpoint.side_files.items()}
    adopted = replace(checkpoint, naming=NEMO_NAMES, side_files=members, settings=settings_of(model))
    return replace(adopted, config_is_derived=checkpoint.vocab_is_padded)


def _following_the_layers(checkpoint: Checkpoint) -> Checkpoint:
    """--layers knows only the Hugging Face config."""
    model = before = nemo_of(checkpoint)
    rules = Rules(model)
    counts = rules.layer_counts(checkpoint.tensors)
    if model.kind == "retro":
        if checkpoint.config["num_hidden_layers"] != model.top.get("dec_num_layers", [*counts.values()][-1]):
            raise BadInputError("--layers cannot cut a retro model, whose layers differ from one another.")
        return checkpoint
    for stack, count in counts.items():
        if count != before.section(stack.side).size("num_layers"):
            if len(set(counts.values())) > 1 and not model.has_sides:
                raise BadInputError("--layers would leave stacks of two lengths, and this config has one num_layers.")
            model = replace(model, fields=model.with_fields(stack.side, num_layers=count), extra_state={})
    if model is before:
        return checkpoint
    checkpoint = replace(checkpoint, settings=settings_of(model))
    if not checkpoint.config_is_derived:
        return checkpoint
    ids = {name: value for name, value in checkpoint.config.items() if name.endswith("_token_id")}
    return described(checkpoint, None, ids)
