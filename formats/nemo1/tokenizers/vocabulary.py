"""How many rows of the vocabulary tensors are real, and how many NeMo expects at another TP."""

from typing import NamedTuple

from ....model import Config, Layout
from ...parallel_sizes import padded_vocab
from ..model import DIVISOR, NemoModel, Section, Vocabulary

OVERRIDE = "override_vocab_size"
NOTE = "ckptflow_vocabulary"  # for a real size that neither the tokenizer nor the override gives; NeMo ignores it
NOTE_VERSION = 1
LARGEST_USUAL_DIVISOR = 1024


class Size(NamedTuple):
    rows: int
    is_padded: bool = False  # where the padding starts is unknown, so it is counted too


def override_of(model: NemoModel) -> int:
    return int(model.top.get(OVERRIDE, 0)) if model.kind == "gpt" else 0


def real_size(model: NemoModel) -> Size:
    """A note counts only while the tokenizer and the rows are those that it was written for."""
    found, note = model.vocabulary, Section(model.top.get(NOTE, {}), f"{NOTE}.")
    is_current = (note.get("tokens", 0), note.get("rows", 0)) == (found.tokens or 0, found.rows)
    if note.get("version", 0) == NOTE_VERSION and is_current and 0 < note.get("size", 0) <= found.rows:
        return Size(note.get("size", 0), note.get("is_padded", False))
    return _inferred(override_of(model), found)


def _inferred(override: int, found: Vocabulary) -> Size:
    if override or not found.tokens:
        return Size(found.rows, is_padded=not override)
    return Size(min(max(found.tokens, found.least), found.rows))


def choose_rows(model: NemoModel, size: Size, layout: Layout) -> tuple[int, Config, tuple[str, ...]]:
    """The rows to write, the config that makes NeMo expect them, and warnings."""
    found, override, divisor = model.vocabulary, override_of(model), layout.vocab_multiple
    is_inherited = divisor == model.layout.vocab_multiple
    warnings: tuple[str, ...] = ()
    rows = None if override or (is_inherited and divisor > LARGEST_USUAL_DIVISOR) else _natural_rows(found, layout)
    if not rows or rows < size.rows:
        least = Layout(layout.tp, vocab_multiple=1) if is_inherited else layout
        if model.kind == "gpt":
            rows = override = padded_vocab(max(size.rows, found.tokens or 0), least)
        else:  # any count up to this many is rounded up to it
            rows = padded_vocab(max(size.rows, found.tokens or found.rows), least)
            divisor = rows // layout.tp
        if not override_of(model):
            cause = f"has only {found.tokens} tokens" if found.tokens else "cannot be counted"
            field = f"{OVERRIDE} is set to {rows}" if override else f"{DIVISOR} is set to {divisor}"
            warnings = (f"The tokenizer {cause}, so all {size.rows} rows of the vocabulary are kept, and {field}.",)

    fields = {name: value for name, value in model.fields.items() if name != NOTE}
    fields |= {DIVISOR: divisor} if divisor != model.layout.vocab_multiple else {}
    fields |= {OVERRIDE: override} if override else {}
    if size != _inferred(override, Vocabulary(found.tokens, rows, least=found.least)):
        note = {"version": NOTE_VERSION, "size": size.rows, "is_padded": size.is_padded}
        fields[NOTE] = note | {"tokens": found.tokens, "rows": rows}
    return rows, fields, warnings


def _natural_rows(found: Vocabulary, layout: Layout) -> int | None:
    """What NeMo arrives at by itself. Rounding twice is rounding once, if the second multiple contains the first."""
    if found.tokens:
        return padded_vocab(found.tokens, layout)
    if found.multiple and layout.vocab_multiple * layout.tp % found.multiple == 0:
        return padded_vocab(found.rows, layout)
    return None
