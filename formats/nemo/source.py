"""What reading has in common for archives and Lightning checkpoints, once the weights and the config are found."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...containers import json_text
from ...errors import BadInputError, some
from ...models import Checkpoint, Config, Copy, Dropped, Layout
from ...storage import File, Storage
from .. import side_files, tokenizer_swap
from ..base import SourceOptions
from ..padding import set_padding_apart
from ..partition import padded_vocab
from . import artifacts, equivalents, hyperparameters, merging, tokens, vocabulary
from .artifacts import Files, Reference
from .merging import Rank, Whole
from .model import CARRIED, NEMO_NAMES, SIDES, TARGETS, Model, Vocabulary, named_kind, settings_of, settle_kind
from .rules import BOTH, Rules
from .vocabulary import Size

CARRIED_CONFIG = CARRIED + side_files.CONFIG
TIED_RULE = "copy of the tied embedding, which is written again wherever NeMo expects it"


@dataclass
class Found:
    """The weights are either `ranks`, at `layout`, or `whole`. `find` looks for a file that is not a member."""

    storage: Storage
    where: str
    fields: Config
    ranks: list[Rank] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)
    whole: Whole | None = None
    members: Files = field(default_factory=dict)
    find: Callable[[Reference], File | None] | None = None
    dropped: list[Dropped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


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
    model, size, special = _with_vocabulary(found, model, rows.pop()[0], options)
    if options.config and type(stated := options.config.get("vocab_size")) is int:
        if not 0 < stated <= model.vocabulary.rows:
            raise BadInputError(f"vocab_size is {stated} in --config, but there are {model.vocabulary.rows} rows.")
        if stated < size.rows and not size.is_padded:
            found.warnings.append(f"vocab_size is {stated} in --config, and {size.rows} by the checkpoint itself.")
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
            return equivalents.with_config(checkpoint, json_text.read(found.storage, carried), CARRIED_CONFIG)
    except BadInputError as error:
        return checkpoint.warn(f"{error} That file is left out.")
    return checkpoint


def _model(found: Found, options: SourceOptions) -> Model:
    names = found.whole.tensors if found.whole else {name for rank in found.ranks for name in rank.state}
    found.fields, lost = hyperparameters.without_unresolved(found.fields)
    if lost:
        found.warnings.append(f"The config has {some(lost)}, which the checkpoint cannot resolve. That becomes null.")
    kind = settle_kind(found.fields, names, options.model_type, found.where)
    model = Model(kind, found.fields | {"target": found.fields.get("target") or TARGETS[kind]})
    if kind == "gpt" and "mcore_gpt" not in model.fields and any(name.startswith("model.decoder.") for name in names):
        model = replace(model, fields=model.fields | {"mcore_gpt": True})
    if options.megatron_legacy:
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


def _with_vocabulary(found: Found, model: Model, rows: int, options: SourceOptions) -> tuple[Model, Size, Config]:
    """Settle the tokenizer, and with it the real rows and the ids of the special tokens."""
    storage, override = found.storage, vocabulary.override_of(model)
    if override and (override > rows if found.whole else override != rows):
        raise BadInputError(f"The config has {vocabulary.OVERRIDE} = {override}, but {found.where} has {rows} rows.")
    model, found.members, lost = artifacts.gather(storage, model, found.members, found.find or (lambda _: None))
    model, special = _counted(found, model, rows, is_own=True)
    size = vocabulary.real_size(model)
    portable = {name.removeprefix(CARRIED): file for name, file in found.members.items() if name.startswith(CARRIED)}
    if options.tokenizer:
        old = [name for name in portable if tokenizer_swap.belongs(name)]
        found.dropped += [
            Dropped(name, tokenizer_swap.REPLACED) for name in (item.value for item in artifacts.references(model))
        ]
        members = {name: file for name, file in found.members.items() if name.removeprefix(CARRIED) not in old}
        members |= {CARRIED + name: file for name, file in options.tokenizer.items() if portable}
        portable = {name: file for name, file in portable.items() if name not in old} | dict(options.tokenizer)
        lost = [item for item in lost if not item.section]
        try:
            model, packed = artifacts.with_tokenizer(storage, model, members, options.tokenizer)
        except BadInputError as error:  # another format may still take these files
            return replace(model, portable_files=portable, refusal=str(error)), size, {}
        found.members = packed.files
        found.warnings += packed.warnings
        model, special = _counted(found, model, rows, is_own=False)
        size = _size_for_new_tokenizer(found, model, size)
    elif not side_files.has_tokenizer(portable):
        portable |= artifacts.unpack(storage, model, found.members)
    listed = some(f"{item.label} = {item.value}" for item in lost)
    if lost and not found.find and not any(item.value.startswith(tokens.REFERENCE) for item in lost):
        found.warnings.append(f"The config has {listed}, outside the archive. --tokenizer would pack the tokenizer.")
    elif lost:
        advice = "Put the files beside the checkpoint, or give --tokenizer, or an hparams.yaml with --config."
        message = f"The config of {found.where} has {listed}, which cannot be found, and NeMo needs it. "
        model = replace(model, refusal=message + (advice if found.find else "Give it with --tokenizer."))
    return replace(model, portable_files=portable), size, special


def _counted(found: Found, model: Model, rows: int, *, is_own: bool) -> tuple[Model, Config]:
    first, *others = (tokens.read(found.storage, model, name, found.members) for name in artifacts.sections(model))
    count, layout = first.count if first else None, model.layout
    is_by_count = not vocabulary.override_of(model)
    is_exact = is_by_count and not found.whole  # a distributed checkpoint keeps the padding of whichever run saved it
    if is_own and count and is_by_count and (padded_vocab(count, layout) != rows if is_exact else count > rows):
        found.warnings.append(
            f"The tokenizer has {count} tokens, for which NeMo makes {padded_vocab(count, layout)} rows, but "
            f"{found.where} has {rows}. Check that it is the model's tokenizer."
        )
        count, is_exact = None, False
    multiple = layout.vocab_multiple * layout.tp
    least = max((other.count if other else rows for other in others), default=0)
    counted = Vocabulary(count, rows, multiple if is_own and is_exact and rows % multiple == 0 else None, least)
    special = {f"{role}_token_id": at for role, at in first.special.items() if at < rows} if first else {}
    return replace(model, vocabulary=counted), special


def _size_for_new_tokenizer(found: Found, model: Model, old: Size) -> Size:
    counted = model.vocabulary
    if not (count := counted.tokens and max(counted.tokens, counted.least)):
        return old
    if count > counted.rows:
        raise BadInputError(f"--tokenizer gives {count} tokens, but the model has embeddings for only {counted.rows}.")
    if old.is_padded:
        return Size(count) if padded_vocab(counted.tokens or 0, model.layout) == counted.rows else old
    if count > old.rows:
        found.warnings.append(
            f"--tokenizer gives {count} tokens, and the model's rows from {old.rows} on were padding."
        )
    return Size(max(count, old.rows))
