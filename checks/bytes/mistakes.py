"""Recognises the classic mistakes of converters.

Each guess is an expression over the first checkpoint. A few values rule most guesses out, and one is reported only
after it has matched the whole tensor, apart from a cast.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import some
from ...model import Config
from ...tensors import DType, Tensor, Zeros, concatenate
from ...tensors.expressions import Shape
from .comparison import Comparer, Difference, Pair

CAST = "only a dtype cast"
PADDING = "only vocabulary padding"
FURTHER_ROWS = "further vocabulary rows that hold values"
KEYS_AND_VALUES = "K and V swapped"
GATE_AND_UP = "gate and up swapped"
ROTARY = "a missing rotary permutation"
GROUPING = "Q, K and V grouped in another order"
TRANSPOSED = "a transposed matrix"
NORM = "a norm off by one"
SHIFTED = "shifted layers"
MISPLACED = "another tensor's values"
ZEROED = "zeroed values"

SWAPS = {
    KEYS_AND_VALUES: [{"k_proj", "v_proj"}, {"k", "v"}, {"key", "value"}, {"wk", "wv"}, {"k_lin", "v_lin"}],
    GATE_AND_UP: [{"gate_proj", "up_proj"}, {"w1", "w3"}, {"wi_0", "wi_1"}],
}
PROJECTION = re.compile(r"(.*\.)([qkv])_proj(\.\w+)")
ROTATED = re.compile(r"\.(?:w?([qk])(?:_proj)?|(q)uery|(k)ey)\.\w+$")
FUSED_QKV = re.compile(r"qkv|query_key_value|W_pack|c_attn", re.IGNORECASE)
FUSED_GATE = re.compile(r"gate_up|linear_fc1|dense_h_to_4h|input_linear")
VOCABULARY = re.compile(r"embed_(tokens|in|out)|word_embeddings|tok_embeddings|wte|lm_head|output_layer|^shared\.")
NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
SAMPLE_WIDTH = 32
LONGEST_NORM = 1 << 20


class Mistake(NamedTuple):
    kind: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} ({self.detail})" if self.detail else self.kind


Guess = tuple[Mistake, Tensor]


class Diagnosis:
    """Explains tensors that differ from `expected`, the tensors of a model with this `config`."""

    def __init__(self, expected: Mapping[str, Tensor], config: Config, comparer: Comparer, atol: float = 0.0) -> None:
        self._expected, self._comparer, self._atol = expected, comparer, atol
        text = config.get("text_config")
        self._config = config | (text if isinstance(text, dict) else {})
        self._heads = self._count("num_attention_heads", "n_head", "num_heads", "n_heads") or 1
        self._groups = self._count("num_key_value_heads", "multi_query_group_num", "num_kv_heads") or self._heads
        self._by_sample: dict[tuple[Shape, DType], dict[bytes, list[str]]] = {}

    def explain(self, name: str, actual: Tensor, difference: Difference | None) -> Mistake | None:
        """`difference` is None where the shapes differ, or only the dtypes."""
        expected = self._expected[name]
        dtypes = "" if expected.dtype == actual.dtype else f"{expected.dtype} to {actual.dtype}"
        if expected.shape == actual.shape:
            if not difference or difference.is_cast:
                return Mistake(CAST, dtypes)
            if offset := self._offset(expected, actual):
                return Mistake(NORM, f"1 is {'added' if offset > 0 else 'subtracted'}")
            if difference.is_zeroed:
                return Mistake(ZEROED)
        elif self._only_rows_differ(name, expected, actual):
            sizes = f"{expected.shape[0]} and {actual.shape[0]} rows"
            kind = PADDING if self._is_padding(expected, actual) else FURTHER_ROWS
            return Mistake(kind, f"{sizes}, and a cast from {dtypes}" if dtypes else sizes)
        if not actual.count or not actual.shape:
            return None
        for mistake, guess in self._guesses(name, expected, actual):
            if guess.shape == actual.shape and self._matches(_sample(guess), _sample(actual)):  # noqa: SIM102
                if self._matches(guess, actual):
                    return mistake
        return None

    def _count(self, *names: str) -> int | None:
        return next((value for name in names if type(value := self._config.get(name)) is int and value > 0), None)

    def _matches(self, guess: Tensor, actual: Tensor) -> bool:
        return all(found.is_cast for found in self._comparer.differences([Pair("", guess, actual)], self._atol))

    def _only_rows_differ(self, name: str, expected: Tensor, actual: Tensor) -> bool:
        if not (expected.shape and actual.shape and expected.shape[1:] == actual.shape[1:]):
            return False
        if not VOCABULARY.search(name) and (expected.shape[0] != self._count("vocab_size") or NUMBER.search(name)):
            return False
        rows = min(expected.shape[0], actual.shape[0])
        return self._matches(expected.slice(0, 0, rows), actual.slice(0, 0, rows))

    def _is_padding(self, *tables: Tensor) -> bool:
        """Converters pad with zeros, or with copies of the last row."""
        short, long = sorted(tables, key=lambda table: table.shape[0])
        further = long.slice(0, rows := short.shape[0], long.shape[0])
        if is_blank(further, self._comparer):
            return True
        return bool(rows) and self._matches(long.take(0, [rows - 1] * further.shape[0]), further)

    def _offset(self, expected: Tensor, actual: Tensor) -> int:
        both = (expected, actual)
        if len(expected.shape) != 1 or expected.count > LONGEST_NORM or not all(t.dtype.is_plain_float for t in both):
            return 0
        first, second = (self._comparer.values(tensor).astype(np.float64) for tensor in both)
        step = max(2.0**-7 if tensor.dtype.itemsize == 2 else 2.0**-22 for tensor in both)
        close = (np.allclose(second, first + offset, step, step + self._atol, equal_nan=True) for offset in (1, -1))
        return next((offset for offset, is_close in zip((1, -1), close, strict=True) if is_close), 0)

    def _guesses(self, name: str, expected: Tensor, actual: Tensor) -> Iterator[Guess]:
        if len(expected.shape) == 2:
            yield Mistake(TRANSPOSED), expected.transpose()
        if match := ROTATED.search(name):
            heads = self._heads if "q" in match.groups() else self._groups
            for order in self._rotary_orders(expected.shape[0] if expected.shape else 0, heads):
                yield Mistake(ROTARY), expected.take(0, order)
        for axis, length in enumerate(expected.shape):
            if FUSED_GATE.search(name) and length % 2 == 0:
                yield Mistake(GATE_AND_UP), concatenate(expected.split(axis, 2)[::-1], axis)
            if FUSED_QKV.search(name):
                yield from ((Mistake(kind), expected.take(axis, order)) for kind, order in self._qkv_orders(length))
        yield from self._other_tensors(name, actual)
        yield from self._regrouped(name)

    def _rotary_orders(self, rows: int, heads: int) -> Iterator[list[int]]:
        """Between pairs that are neighbours and pairs that lie half a head apart, in both directions."""
        size, rope = rows // heads, self._config.get("rope_parameters")
        share = (self._config | (rope if isinstance(rope, dict) else {})).get("partial_rotary_factor")
        for rotated in {size, int(size * share) if isinstance(share, float) and 0 < share < 1 else size}:
            if rotated and rows % heads == 0 and rotated % 2 == 0:
                for shape in ((2, -1), (-1, 2)):
                    order = np.arange(rows).reshape(heads, size)
                    order[:, :rotated] = order[:, :rotated].reshape(heads, *shape).swapaxes(1, 2).reshape(heads, -1)
                    yield order.ravel().tolist()

    def _qkv_orders(self, rows: int) -> Iterator[tuple[str, list[int]]]:
        """For a fused matrix that is three blocks, and for one that is three blocks per key/value head."""
        size, rest = divmod(rows, self._heads + 2 * self._groups)
        if rest or not size or self._heads % self._groups:
            return
        for blocks in {1, self._groups}:
            bounds = np.cumsum([self._heads, self._groups]) * size // blocks
            query, key, value = np.split(np.arange(rows).reshape(blocks, -1), bounds, axis=1)
            yield KEYS_AND_VALUES, np.hstack([query, value, key]).ravel().tolist()
            rotations = (self._rotary_orders(part.shape[1], part.shape[1] // size) for part in (query, key))
            for of_query, of_key in zip(*rotations, strict=True):
                yield ROTARY, np.hstack([query[:, of_query], key[:, of_key], value]).ravel().tolist()
            if blocks > 1:
                apart = np.concatenate([query.ravel(), key.ravel(), value.ravel()])
                yield from ((GROUPING, order.tolist()) for order in (apart, apart.argsort()))

    def _regrouped(self, name: str) -> Iterator[Guess]:
        """Q, K and V that were fused in one order, and separated in the other."""
        if not (match := PROJECTION.fullmatch(name)):
            return
        parts = [part for letter in "qkv" if (part := self._expected.get(f"{match[1]}{letter}_proj{match[3]}"))]
        if len(parts) == 3 and len({(part.dtype, part.shape[1:]) for part in parts}) == 1 and parts[0].shape:
            fused, own = concatenate(parts), "qkv".index(match[2])
            start = sum(part.shape[0] for part in parts[:own])
            for kind, order in self._qkv_orders(fused.shape[0]):
                if kind == GROUPING:
                    yield Mistake(kind), fused.take(0, order[start : start + parts[own].shape[0]])

    def _other_tensors(self, name: str, actual: Tensor) -> Iterator[Guess]:
        dtype = min(actual.dtype, self._expected[name].dtype, key=lambda dtype: dtype.itemsize)
        if (actual.shape, dtype) not in self._by_sample:
            index = self._by_sample[actual.shape, dtype] = {}
            for other, tensor in self._expected.items():
                if tensor.shape == actual.shape:
                    index.setdefault(self._key(tensor, dtype), []).append(other)
        others = self._by_sample[actual.shape, dtype].get(self._key(actual, dtype), [])
        mistakes = [(_relation(name, other), other) for other in others if other != name]
        for mistake, other in sorted(mistakes, key=lambda pair: pair[0].kind == MISPLACED)[:4]:
            yield mistake, self._expected[other]

    def _key(self, tensor: Tensor, dtype: DType) -> bytes:
        values = self._comparer.values(_sample(tensor))
        with np.errstate(all="ignore"):
            is_cast = dtype.is_plain_float and tensor.dtype.is_plain_float
            return (values.astype(np.float64).astype(dtype.numpy) if is_cast else values).tobytes()


def is_blank(rows: Tensor, comparer: Comparer) -> bool:
    return not comparer.differences([Pair("", Zeros(rows.dtype, rows.shape), rows)], 0.0)


def summarise(mistakes: Mapping[str, Mistake | None]) -> list[str]:
    """A sentence for each kind of mistake, with the tensors that show it."""
    grouped: dict[Mistake, list[str]] = {}
    for name, mistake in mistakes.items():
        if mistake:
            grouped.setdefault(Mistake(MISPLACED) if mistake.kind == MISPLACED else mistake, []).append(name)
    return [f"{mistake} in {some(names, limit=2)}" for mistake, names in grouped.items()]


def _relation(name: str, holds: str) -> Mistake:
    ours, theirs = name.split("."), holds.split(".")
    changed: Sequence[tuple[str, str]] = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if len(ours) == len(theirs) and len(changed) == 1:
        for kind, pairs in SWAPS.items():
            if set(changed[0]) in pairs:
                return Mistake(kind)
        layer, other = NUMBER.search(name), NUMBER.search(holds)
        if layer and other and layer[0] != other[0]:
            return Mistake(SHIFTED, f"layer N holds layer N{int(other[0]) - int(layer[0]):+d}")
    return Mistake(MISPLACED, holds)


def _sample(tensor: Tensor) -> Tensor:
    """The start of a few rows."""
    for axis, length in list(enumerate(tensor.shape))[1:]:
        tensor = tensor.slice(axis, 0, min(length, SAMPLE_WIDTH if axis == len(tensor.shape) - 1 else 2))
    rows = tensor.shape[0]
    if len(tensor.shape) == 1:
        return tensor.slice(0, 0, min(rows, SAMPLE_WIDTH))
    return tensor.take(0, sorted({min(1, rows - 1), rows // 2, max(0, rows - 2)}))
