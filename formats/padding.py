"""The rows beyond the vocabulary, which Megatron and NeMo add so that the ranks get equal shares."""

from collections.abc import Mapping
from dataclasses import replace

from ..models import Checkpoint, Dropped, Padding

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
