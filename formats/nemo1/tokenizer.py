"""Settles which tokenizer a NeMo 1 source has, its own or --tokenizer, and with it how many rows are real."""

from dataclasses import replace

from ...errors import BadInputError, some
from ...model import Config, Dropped
from ..base import SourceOptions
from ..files import side_files
from ..parallel_sizes import padded_vocab
from ..tokenizers import tokenizer_swap
from .found import Found
from .model import CARRIED, NemoModel, Vocabulary
from .tokenizers import artifacts, tokenizer_files, tokens, vocabulary
from .tokenizers.vocabulary import Size


def with_vocabulary(
    found: Found, model: NemoModel, rows: int, options: SourceOptions
) -> tuple[NemoModel, Size, Config]:
    """Also gives the real rows, and the ids of the special tokens."""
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
            model, packed = tokenizer_files.with_tokenizer(storage, model, members, options.tokenizer)
        except BadInputError as error:  # another format may still take these files
            return replace(model, portable_files=portable, refusal=str(error)), size, {}
        found.members = packed.files
        model = replace(model, mismatches=packed.mismatches)
        model, special = _counted(found, model, rows, is_own=False)
        size = _size_for_new_tokenizer(found, model, size)
    elif not side_files.has_tokenizer(portable):
        portable |= tokenizer_files.unpack(storage, model, found.members)
    listed = some(f"{item.label} = {item.value}" for item in lost)
    if lost and not found.find and not any(item.value.startswith(tokens.REFERENCE) for item in lost):
        found.warnings.append(f"The config has {listed}, outside the archive. --tokenizer would pack the tokenizer.")
    elif lost:
        advice = "Put the files beside the checkpoint, or give --tokenizer, or an hparams.yaml with --config."
        message = f"The config of {found.where} has {listed}, which cannot be found, and NeMo needs it. "
        model = replace(model, refusal=message + (advice if found.find else "Give it with --tokenizer."))
    return replace(model, portable_files=portable), size, special


def _counted(found: Found, model: NemoModel, rows: int, *, is_own: bool) -> tuple[NemoModel, Config]:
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


def _size_for_new_tokenizer(found: Found, model: NemoModel, old: Size) -> Size:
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
