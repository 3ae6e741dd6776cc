"""What reading has in common for archives and Lightning checkpoints, once the weights and the config are found."""

from dataclasses import replace

from ...containers import json_text
from ...errors import BadInputError, some
from ...hazards import Hazard
from ...model import Checkpoint, Copy, Dropped
from ..base import SourceOptions
from ..files import side_files
from ..padding import set_padding_apart
from . import equivalents, hyperparameters, merging
from .found import Found
from .merging import Whole
from .model import CARRIED, NEMO_NAMES, SIDES, TARGETS, NemoModel, named_kind, settings_of, settle_kind
from .rules import BOTH, Rules
from .tokenizer import with_vocabulary
from .tokenizers.vocabulary import Size

CARRIED_CONFIG = CARRIED + side_files.CONFIG
TIED_RULE = "copy of the tied embedding, which is written again wherever NeMo expects it"


def complete(found: Found, options: SourceOptions) -> Checkpoint:
    model = _model(found, options)
    rules, whole = Rules(model), found.whole or merging.merge(model, found.ranks)
    rules.require(whole.tensors, found.where)
    rules.check(whole.tensors, found.where)
    extra_state = {name: value for name, value in whole.extra_state.items() if rules.find(name)}
    model = replace(model, extra_state=extra_state, ties=_untie(found, rules, whole))
    carried = found.members.pop(CARRIED_CONFIG, None)

    tables = {name: tensor for name, tensor in whole.tensors.items() if rules[name].is_vocabulary}
    rows = {tensor.shape[:1] for tensor in tables.values()}
    if len(rows) > 1 or () in rows:
        raise BadInputError(f"{some(tables)} in {found.where} do not have the same number of rows.")
    model, size, special = with_vocabulary(found, model, rows.pop()[0], options)
    hazards = []
    if options.config and type(stated := options.config.get("vocab_size")) is int:
        if not 0 < stated <= model.vocabulary.rows:
            raise BadInputError(f"vocab_size is {stated} in --config, but there are {model.vocabulary.rows} rows.")
        if stated < size.rows and not size.is_padded:
            cause = f"vocab_size is {stated} in --config, and {size.rows} by the checkpoint itself."
            hazards.append(Hazard("config-mismatch", f"{cause} Trained rows would be lost. Correct the config."))
        size = Size(stated)

    checkpoint = Checkpoint(
        NEMO_NAMES,
        whole.tensors,
        {},
        found.members,
        model.layout,
        tuple(_real_rows(copy, size.rows) if copy.name in tables else copy for copy in whole.copies),
        dropped=tuple(found.dropped),
        warnings=tuple(found.warnings),
        hazards=tuple(hazards),
        vocab_is_padded=size.is_padded,
        settings=settings_of(model),
    )
    checkpoint = set_padding_apart(checkpoint, size.rows, {name: name for name in tables})
    family = named_kind(options.model_type)[1] if options.model_type else None
    checkpoint = equivalents.described(checkpoint, family, special)
    if options.config:
        return equivalents.with_config(checkpoint, options.config, "--config")
    try:
        if carried and not family:
            return equivalents.with_config(checkpoint, json_text.read_config(found.storage, carried), CARRIED_CONFIG)
    except BadInputError as error:
        return checkpoint.warn(f"{error} That file is left out.")
    return checkpoint


def _model(found: Found, options: SourceOptions) -> NemoModel:
    names = found.whole.tensors if found.whole else {name for rank in found.ranks for name in rank.state}
    found.fields, lost = hyperparameters.without_unresolved(found.fields)
    if lost:
        found.warnings.append(f"The config has {some(lost)}, which the checkpoint cannot resolve. That becomes null.")
    kind = settle_kind(found.fields, names, options.model_type, found.where)
    model = NemoModel(kind, found.fields | {"target": found.fields.get("target") or TARGETS[kind]})
    if kind == "gpt" and "mcore_gpt" not in model.fields and any(name.startswith("model.decoder.") for name in names):
        model = replace(model, fields=model.fields | {"mcore_gpt": True})
    if options.own.get("megatron_legacy"):
        if model.is_mcore or kind == "retro":
            raise BadInputError(f"--megatron-legacy does not apply to {found.where}: NeMo has one QKV order for it.")
        for side in SIDES if model.has_two_stacks else ("",):
            model = replace(model, fields=model.with_fields(side, megatron_legacy=True))
    if found.ranks:
        model = merging.with_layout(model, found.layout, found.ranks)
    return model


def _untie(found: Found, rules: Rules, whole: Whole) -> dict[str, str]:
    """Keep each tied tensor once. Returns the second names that every layout has."""
    model, ties = rules.model, {}
    if model.has_two_stacks and model.top.get("share_token_embeddings", True):
        names = [f"{BOTH}{{}}_embedding.{kind}_embeddings.weight" for kind in ("word", "position")]
        ties = {name.format("decoder"): name.format("encoder") for name in names}
        ties = {second: first for second, first in ties.items() if {first, second} <= whole.tensors.keys()}
    for second, first in (ties | {rules.tied_head or "": rules.embedding}).items():
        if (tensor := whole.tensors.pop(second, None)) is not None:
            if tensor.shape != whole.tensors[first].shape:
                raise BadInputError(f"{second} is tied to {first} in {found.where}, but has another shape.")
            where = f"{second} in {whole.holders[second]} (the first is in {whole.holders[first]})"
            whole.copies += [] if tensor == whole.tensors[first] else [Copy(first, where, whole.tensors[first], tensor)]
            found.dropped.append(Dropped(second, TIED_RULE))
    return ties


def _real_rows(copy: Copy, rows: int) -> Copy:
    return replace(copy, kept=copy.kept.slice(0, 0, rows), other=copy.other.slice(0, 0, rows))
