"""A model's settings as one flat mapping, in which it is compared with what a config or a framework states."""

from collections.abc import Collection, Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from . import blocks
from .blocks.base import KINDS, NEUTRAL

for module in iter_modules(blocks.__path__):  # each declares its facts
    import_module(f"{blocks.__name__}.{module.name}")

WRAPPER = "wrapper_config"  # what a framework's settings say of the config around `text_config`; it is only handed on
SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "rms_norm_eps"),
)


class Facts(dict[str, Any]):
    """The fields of a model's blocks, and the layers that each kind is in. They are named as in a Hugging Face config,
    so that a message can use the name that users know. One that is absent has the value of a plain Llama.
    """

    def __missing__(self, name: str) -> Any:
        return NEUTRAL[name]

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> "Facts":
        """Without those that have no effect, so that models that compute the same compare equal."""
        whole = cls(stated)
        idle = {name for kind in KINDS for name in kind.idle(whole)}
        return cls({name: value for name, value in stated.items() if name not in idle})

    def but(self, **changes: Any) -> "Facts":
        return Facts.of({**self, **changes})

    def quote(self, name: str) -> str:
        return f"{name} = {self.get(name, NEUTRAL.get(name))!s:.120}"

    def differences(self, other: "Facts", among: Collection[str] | None = None) -> dict[str, tuple[Any, Any]]:
        moot = {WRAPPER, *(name for kind in KINDS for name in kind.moot(self))}
        names = [name for name in {**self, **other} if name not in moot and (among is None or name in among)]
        pairs = {name: (self.get(name, NEUTRAL.get(name)), other.get(name, NEUTRAL.get(name))) for name in names}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
