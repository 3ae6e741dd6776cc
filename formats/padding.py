"""The rows beyond the vocabulary, which Megatron and NeMo add so that the ranks get equal shares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..families.common.hugging_face import with_config
from ..families.common.registry import in_both_spellings, known_model, with_facts
from ..model import Checkpoint, Dropped, Padding
from ..storage import Storage
from ..tensors import Tensor, concatenate

PADDING_RULE = "vocabulary padding, as far as the output has no rows for it"


def set_padding_apart(checkpoint: Checkpoint, size: int, owners: Mapping[str, str]) -> Checkpoint:
    """Cut the tables in `owners` to `size` rows. Each maps to itself, or to the table of which it is a tied copy."""
    tensors, padding = dict(checkpoint.tensors), []
    for name, owner in owners.items():
        table = tensors.get(name)
        if table is not None and table.shape[:1] > (size,):
            tensors[name] = table.slice(0, 0, size)
            padding.append(Padding(owner, name, table.slice(0, size, table.shape[0])))
    dropped = (Dropped(f"{item.where} from row {size} on", PADDING_RULE) for item in padding)
    return replace(checkpoint, tensors=tensors, padding=tuple(padding), dropped=(*checkpoint.dropped, *dropped))


def with_rows_of_padding(checkpoint: Checkpoint[Any], size: int, count: int) -> Checkpoint[Any]:
    """Take the first `count` rows of padding into the vocabulary, which has `size` rows so far."""
    tensors = dict(checkpoint.tensors)
    for name in {item.name for item in checkpoint.padding}:
        tensors[name] = concatenate([tensors[name], checkpoint.padding_for(name, tensors[name], count)])
    rest = [replace(item, rows=item.rows.slice(0, count, item.rows.shape[0])) for item in checkpoint.padding]
    padding = tuple(item for item in rest if item.rows.shape[0])
    dropped = [item for item in checkpoint.dropped if item.rule != PADDING_RULE]
    dropped += [Dropped(f"{item.where} from row {size + count} on", PADDING_RULE) for item in padding]
    own = known_model(checkpoint.config)
    config = (
        with_facts(checkpoint.config, vocab_size=size + count)
        if own
        else checkpoint.config | {"vocab_size": size + count}
    )
    checkpoint = replace(checkpoint, tensors=tensors, padding=padding, dropped=tuple(dropped))
    return with_config(checkpoint, in_both_spellings(config)).warn(
        f"vocab_size is raised from {size} to {size + count}, since the tokenizer has tokens for those stored rows."
    )


def is_used(rows: Tensor, storage: Storage) -> bool:
    """Converters pad with zeros, and a training run leaves none."""
    return any(any(storage.read(span.file, span.start, span.size)) for span in rows.slice(0, 0, 1).ranges())
