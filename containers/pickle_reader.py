"""Parses pickles without importing or running anything that they name."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..errors import BadInputError

StandIns = Mapping[str, Callable[..., Any]]


class Inert:
    """Stands for an object of any class, or the result of any call. It only records what it was given."""

    origin: ClassVar[str] = ""  # such as "argparse.Namespace"
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_keywords: Any) -> "Inert":
        instance = super().__new__(cls)
        instance.args = args
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<{self.origin}>"

    def _ignore(self, *_items: Any) -> None:
        """Subclasses of dict, list and set are filled through the names below."""

    __setitem__ = append = extend = add = _ignore


class _OrderedDict(dict[Any, Any]):
    def __setstate__(self, _state: Any) -> None:
        """A state dict's `_metadata` attribute is of no use here."""


BASIC_STAND_INS: StandIns = {"collections.OrderedDict": _OrderedDict, "torch.Size": tuple}


def origin_of(value: object) -> str:
    """The dotted name of an inert object's class, or of a bare global such as `torch.float32`; else empty."""
    kind = value if isinstance(value, type) else type(value)
    return kind.origin if issubclass(kind, Inert) else ""


def fields_of(value: object) -> dict[str, Any]:
    """The attributes of an inert object."""
    return value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, stand_ins: StandIns, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BytesIO(content))
        self._stand_ins = {**BASIC_STAND_INS, **stand_ins}
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so it gets only throw-away objects.
        origin = f"{module}.{name}"
        if stand_in := self._stand_ins.get(origin):
            return lambda *args: stand_in(*args)
        return type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, identifier: Any) -> Any:
        return self._persistent(identifier) if self._persistent else super().persistent_load(identifier)


def load(
    content: bytes, where: str, stand_ins: StandIns | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The pickled value, in which every global without a stand-in has become `Inert`."""
    try:
        return _Unpickler(content, stand_ins or {}, persistent).load()
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError, LookupError, MemoryError,
            OverflowError) as error:  # fmt: skip
        raise BadInputError(f"{where} is cut off or damaged: its pickle cannot be parsed ({error}).") from None
