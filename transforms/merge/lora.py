"""Merging a LoRA adapter into an unquantised checkpoint under Hugging Face's names."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...errors import BadInputError, some
from ...families.common.hugging_face import AS_LOADED, HUGGING_FACE, respelled
from ...families.common.registry import family_of, follows_family, model_of
from ...hazards import Hazard
from ...model.checkpoint import Checkpoint, Copy
from ...tensors import DType, Tensor, cast, concatenate
from ...tensors.computed import Compute
from ...tensors.operations.low_rank import Merged, Rescaled, RowLengths, Shifted
from ...tensors.operations.stacked import stack
from ..encodings import DTypeOf
from .adapter import FLOATS, Adapter, Saved, TrainedRows, Update
from .adapter_config import matches
from .lora_coverage import missing_parts
from .lora_effect import Change, Examiner, Replacement
from .lora_places import STACKS, Delta, Places
from .lora_vocabulary import find_vocabulary, follow, resizable

OWN_CODE = re.compile(r"\.(attention|shared_mlp)\.|word_embeddings")  # modules as a release's own code names them
FUSED_PARTS = tuple(f"{part}_proj.{parameter}" for part in "qkv" for parameter in ("weight", "bias"))


@dataclass(frozen=True)
class Arithmetic:
    """`dtype_of` gives what a changed tensor is rounded to. `remember` keeps a small tensor's values.

    Without an `examiner`, no value is read.
    """

    dtype_of: DTypeOf
    compute: Compute
    remember: Callable[[Tensor, str], Tensor]
    examiner: Examiner | None


def merge(checkpoint: Checkpoint, adapter: Adapter, arithmetic: Arithmetic) -> Checkpoint:
    """An adapter has the names of the modules in memory, which may be parts of a stored tensor."""
    stored, config = checkpoint.tensors, checkpoint.config
    is_renamed = follows_family(config) and family_of(config).loads_as_llama
    if not is_renamed or any(OWN_CODE.search(update.module) for update in adapter.updates):
        return _merge(checkpoint, adapter, arithmetic)
    loaded = respelled(stored, HUGGING_FACE, model_of(config), AS_LOADED)
    merged = _merge(replace(checkpoint, tensors=loaded), adapter, arithmetic)
    parts = {name: own for name, own in merged.tensors.items() if name.endswith(FUSED_PARTS) and name not in stored}
    parts = {name: cast(own, arithmetic.dtype_of(name, own), name) for name, own in parts.items()}  # to be joined
    return replace(merged, tensors=respelled(merged.tensors | parts, AS_LOADED, model_of(merged.config)))


def _merge(checkpoint: Checkpoint, adapter: Adapter, arithmetic: Arithmetic) -> Checkpoint:
    """Whole tensors are replaced first, as peft loads them before it merges."""
    checkpoint = _with_experts_apart(checkpoint, adapter)
    merger = _Merger(checkpoint, adapter, arithmetic)
    for saved in sorted(adapter.saved, key=lambda item: item.is_own):
        merger.replace(saved)
    for trained in adapter.trained_rows:
        merger.replace_rows(trained)
    for update in adapter.updates:
        merger.add(update)
    merged = replace(checkpoint, tensors=merger.tensors, copies=(*checkpoint.copies, *merger.copies))
    merged = follow(checkpoint, merged, merger.vocabulary, adapter) if merger.vocabulary else merged
    hazards = merger.missing_parts()
    if arithmetic.examiner:
        hazards += arithmetic.examiner.hazards(adapter, merger.changes, merger.replacements)
    return replace(merged, hazards=(*merged.hazards, *hazards)).warn(*_idle_patterns(adapter))


class _Merger:
    def __init__(self, checkpoint: Checkpoint, adapter: Adapter, arithmetic: Arithmetic) -> None:
        self.vocabulary = vocabulary = find_vocabulary(checkpoint, adapter)
        self._tied = (
            [vocabulary.embedding, vocabulary.head] if vocabulary and vocabulary.tied and vocabulary.head else []
        )
        self._base = dict(checkpoint.tensors)
        if self._tied:
            self._base[self._tied[1]] = self._base[self._tied[0]]
        self.tensors = dict(self._base)
        self.copies: list[Copy] = []
        self.changes: list[Change] = []
        self.replacements: list[Replacement] = []
        self._checkpoint, self._adapter = replace(checkpoint, tensors=self._base), adapter
        self._places = Places(self.tensors, checkpoint.config, adapter)
        self._arithmetic = arithmetic
        self._replaced: dict[tuple[str, bool], Saved] = {}
        self._updated: dict[str, str] = {}

    def missing_parts(self) -> list[Hazard]:
        replaced = {name for first, is_own in self._replaced for name in ([first] if is_own else self._sharing(first))}
        updated = dict(self._updated)
        if self._adapter.config.ensure_weight_tying:  # then one of the two may stand for both
            replaced |= {other for name in replaced for other in self._sharing(name)}
            updated = {other: key for name, key in updated.items() for other in self._sharing(name)}
        return missing_parts(self._checkpoint, self._adapter, updated, replaced)

    def replace(self, saved: Saved) -> None:
        name, tensor = self._places.require(saved.name), saved.tensor
        base, fixed = self._base[name], int(name in resizable(self.vocabulary))
        is_float = base.dtype.is_plain_float and tensor.dtype.is_plain_float
        is_alike = len(tensor.shape) == len(base.shape) and tensor.shape[fixed:] == base.shape[fixed:]
        if not (is_alike and (is_float or tensor.dtype == base.dtype) and bool(tensor.count) == bool(base.count)):
            raise BadInputError(
                f"The adapter's {saved.name} is {tensor.dtype} of shape {list(tensor.shape)}, but the source's is "
                f"{base.dtype} of shape {list(base.shape)}. Check that the adapter was trained on this model."
            )
        names = [name] if saved.is_own else self._sharing(name)
        if (first := self._replaced.setdefault((names[0], saved.is_own), saved)) is not saved:
            self.copies.append(Copy(name, f"its second copy in the adapter, {saved.name}", first.tensor, tensor))
            return
        self.replacements.append(Replacement(base, tensor))
        self.tensors |= dict.fromkeys(names, cast(tensor, self._arithmetic.dtype_of(name, base), name))

    def replace_rows(self, trained: TrainedRows) -> None:
        name = self._places.require(f"{trained.module}.weight")
        base, indices = self._changeable(name), trained.indices
        is_within = len(set(indices)) == len(indices) and max(indices, default=0) < base.shape[0]
        if trained.rows.shape != (len(indices), *base.shape[1:]) or not is_within:
            raise BadInputError(
                f"The adapter's trained tokens, of shape {list(trained.rows.shape)} at the trainable_token_indices "
                f"{some(indices)}, do not fit {name}, of shape {list(base.shape)}."
            )
        dtype = self._arithmetic.dtype_of(name, base)
        base, rows, parts, done = cast(base, dtype, name), cast(trained.rows, dtype, name), [], 0
        for index, position in sorted((index, position) for position, index in enumerate(indices)):
            parts += [base.slice(0, done, index), rows.slice(0, position, position + 1)]
            done = index + 1
        self.replacements.append(Replacement(base.take(0, indices), rows))
        self.tensors |= dict.fromkeys(self._sharing(name), concatenate([*parts, base.slice(0, done, base.shape[0])]))

    def add(self, update: Update) -> None:
        by_name: dict[str, list[Delta]] = defaultdict(list)
        for delta in self._places.deltas(update):
            by_name[delta.name].append(delta)
        for name, deltas in by_name.items():
            if name in self._updated:
                raise BadInputError(f"The adapter changes {name} twice: as {self._updated[name]} and {update.module}.")
            self._updated[name] = deltas[0].key
            matrices = [self._merged(delta, update.magnitudes) for delta in deltas]
            self.tensors[name] = matrices[0] if deltas[0].expert is None else stack(matrices)
            if update.bias:
                self._shift(update, update.bias, deltas[0].scale)

    def _merged(self, delta: Delta, magnitudes: Tensor | None) -> Tensor:
        name, compute = delta.name, self._arithmetic.compute
        base = self._changeable(name)
        dtype = self._arithmetic.dtype_of(name, base)
        base = base if delta.expert is None else base.index(delta.expert)
        left, right = (
            (delta.right.transpose(), delta.left.transpose()) if delta.is_turned else (delta.left, delta.right)
        )
        merged = compute(Merged(base, left, right, delta.scale, name), DType.F32 if magnitudes else dtype, base.shape)
        if not magnitudes:
            self.changes.append(Change(base, left, right, delta.scale, None, dtype))
            return merged
        rows = merged.transpose() if delta.is_turned else merged
        _require_vector(f"lora_magnitude_vector for {name}", magnitudes, rows.shape[0])
        upright = base.transpose() if delta.is_turned else base
        self.changes.append(Change(upright, delta.left, delta.right, delta.scale, magnitudes, dtype))
        lengths = self._arithmetic.remember(compute(RowLengths(rows), DType.F32, rows.shape[:1]), name)
        rescaled = compute(Rescaled(rows, magnitudes, lengths, name), dtype, rows.shape)
        return rescaled.transpose() if delta.is_turned else rescaled

    def _shift(self, update: Update, shift: Tensor, scale: float) -> None:
        if not (name := self._places.find(f"{update.module}.bias")):
            raise BadInputError(f"The adapter has a lora_bias for {update.module}, which has no bias in the source.")
        base = self._changeable(name)
        _require_vector(f"lora_B.bias for {name}", shift, base.count)
        dtype = self._arithmetic.dtype_of(name, base)
        self.tensors[name] = self._arithmetic.compute(Shifted(base, shift, scale, name), dtype, base.shape)

    def _changeable(self, name: str) -> Tensor:
        if (tensor := self.tensors[name]).dtype not in FLOATS:
            raise BadInputError(f"{name} is {tensor.dtype}, and --lora merges only into {some(FLOATS)}.")
        return tensor

    def _sharing(self, name: str) -> list[str]:
        return self._tied if name in self._tied else [name]


def _require_vector(what: str, tensor: Tensor, length: int) -> None:
    if tensor.shape != (length,):
        raise BadInputError(f"The adapter's {what} has the shape {list(tensor.shape)}, and not [{length}].")


def _with_experts_apart(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """transformers 4 had a module for each expert, and so have the adapters of its time."""
    is_apart = any(".experts.0." in update.module for update in adapter.updates)
    if not (is_apart and follows_family(checkpoint.config)):
        return checkpoint
    tensors = respelled(checkpoint.tensors, HUGGING_FACE, model_of(checkpoint.config))
    return replace(checkpoint, tensors=tensors)


def _idle_patterns(adapter: Adapter) -> list[str]:
    """A wrong rank shows in the shapes, but nothing else would show a wrong alpha."""
    endings = ["", *(f".{name}" for name in ("weight", *STACKS) if adapter.config.target_parameters)]
    names = [update.module + ending for update in adapter.updates for ending in endings]
    idle = [pattern for pattern in adapter.config.alpha_pattern if not any(matches(pattern, name) for name in names)]
    return [f"These keys of the adapter's alpha_pattern match none of its modules: {some(idle)}."] if idle else []
