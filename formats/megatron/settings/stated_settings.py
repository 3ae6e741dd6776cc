"""What a checkpoint's own files say about its model, whichever framework wrote them."""

from dataclasses import dataclass, field
from typing import Any

from ....errors import some
from ....families.common.family import Family
from ....families.common.frameworks import Dialect, Fields, OwnSettings
from ....families.common.registry import all_families, family
from ....model import Layout
from ....model.blocks.base import NEUTRAL
from .. import core

# Arithmetic that lies in a model's code. No setting of Core shows it.
CODED = ("scaled_embedding", "pre_norms", "post_norms", "qk_norm_span")
SPEC_FIELDS = ("transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec")


@dataclass(frozen=True)
class StatedSettings:
    """A config must agree with `facts`. `assumed` counts only where no config says otherwise.

    `title` names the file, and `fields` are its settings as they stand there. `family` is the one that its classes
    are for, and `doubt` says why the settings may not be all that the model computes.
    Where the settings have two readings, a config may state those in `alternatives`. Without one, `guesses` warn.
    """

    title: str = ""
    fields: Fields = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    family: str | None = None
    doubt: str | None = None
    settings: Fields = field(default_factory=dict)
    alternatives: dict[str, Any] = field(default_factory=dict)
    guesses: tuple[str, ...] = ()

    @classmethod
    def of(cls, title: str, stored: Fields, fields: Fields, named: str | None, dialect: Dialect) -> "StatedSettings":
        """`fields` are the stored ones under Core's names. The family that is `named` reads those of its own."""
        own = family(named).megatron.read(fields, dialect) if named else OwnSettings()
        facts = core.read_facts(fields | own.fields) | dict(own.facts)
        layout = core.read_layout(fields)
        return cls(title, stored, facts, {}, layout, named, alternatives=dict(own.alternatives), guesses=own.guesses)

    def quote(self, fact: str) -> str:
        """The settings from which a fact comes, for a message."""
        names = [name for name in core.spellings(fact) if name in self.fields and name != fact]
        return f" ({some(f'{name} = {self.fields[name]!r:.40}' for name in names)})" if names else ""


def coded_facts(named: str | None) -> dict[str, Any]:
    """Those of the family's classes, or else of a plain model."""
    settings = (family(named).text or family(named)).settings if named else None
    return {name: getattr(settings, name, NEUTRAL[name]) for name in CODED}


def spec_owners(fields: Fields) -> list[Family]:
    """The families whose layers the function in these settings builds."""
    specs = [spec for name in SPEC_FIELDS if isinstance(spec := fields.get(name), str)]
    return [each for each in all_families() if any(spec.endswith(each.megatron.specs) for spec in specs)]
