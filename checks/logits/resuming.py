"""Each finished layer leaves a receipt with its output, which a later attempt hands on in place of running it.

A receipt holds no verdict: every attempt compares the states of all layers anew.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

import torch
import xxhash

from . import devices
from .layer_receipt import Header, LayerReceipt
from .weights import Weights


class Shelf(Protocol):
    """Where receipts wait. `subject` differs whenever any pass could compute something else."""

    subject: str

    def read(self, fingerprint: str) -> bytes | None: ...

    def write(self, fingerprint: str, content: bytes) -> None: ...


@dataclass
class Resumption:
    """Of one pass. Once a receipt is absent, it looks for no more."""

    shelf: Shelf
    title: str
    is_looking: bool = True
    calls: int = field(default=0, init=False)

    def run_layer(self, name: str, run: Callable[[], Any], touched: Any, weights: Weights, device: str) -> Any:
        """`touched` is the layer with its arguments."""
        self.calls += 1
        fingerprint = xxhash.xxh3_128_hexdigest(repr((self.shelf.subject, self.title, name, self.calls)).encode())
        if receipt := self._find(fingerprint):
            if not receipt.header.form:
                return run()
            weights.count(receipt.header.used, receipt.header.bytes_read)
            return receipt.output(device)

        before, used, size = _Snapshot(touched, device), set(weights.used), weights.bytes_read
        output = run()
        header = Header(fingerprint=fingerprint, used=sorted(weights.used - used), bytes_read=weights.bytes_read - size)
        receipt = LayerReceipt.of(header, output) if before.equals(_Snapshot(touched, device)) else LayerReceipt(header)
        self.shelf.write(fingerprint, receipt.dump())
        return output

    def _find(self, fingerprint: str) -> LayerReceipt | None:
        receipt = LayerReceipt.load(self.shelf.read(fingerprint) or b"") if self.is_looking else None
        self.is_looking = bool(receipt and receipt.header.fingerprint == fingerprint)
        return receipt if self.is_looking else None


class _Snapshot:
    """Shows whether a layer left anything for later ones but its output, as one that shares its keys does."""

    def __init__(self, touched: Any, device: str) -> None:
        self._objects = list(_reachable(touched, set()))
        self._versions = [item._version for item in self._objects if isinstance(item, torch.Tensor)]
        self._random = [torch.as_tensor(state).numpy().tobytes() for state in devices.random_state(device)]

    def equals(self, other: "_Snapshot") -> bool:
        return self._marks() == other._marks()

    def _marks(self) -> tuple[Any, ...]:
        return [*map(id, self._objects)], self._versions, self._random


def _reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    yield value
    if id(value) in seen or isinstance(value, torch.Tensor):
        return
    seen.add(id(value))
    children = [*value] if isinstance(value, list | tuple | set | deque | dict) else []
    children += value.values() if isinstance(value, dict) else []
    if hasattr(value, "__dict__") and (isinstance(value, torch.nn.Module) or not callable(value)):
        children += [] if isinstance(value, ModuleType) else [vars(value)]
    for child in children:
        yield from _reachable(child, seen)
