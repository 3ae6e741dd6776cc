"""What a checkpoint's own files say about its model, whichever framework wrote them."""

from dataclasses import dataclass, field

from ....errors import some
from ....model import Layout
from ....model.architecture import Facts
from ....model.families import FAMILIES
from .. import core
from ..core import Fields

# Arithmetic that lies in a model's code. No setting of Core shows it.
CODED_TRAITS = ("scaled_embedding", "post_norms")


@dataclass(frozen=True)
class StatedSettings:
    """A config must agree with `facts`. `assumed` counts only where no config and no named family says otherwise.

    `title` names the file, and `fields` are its settings as they stand there. `family` is the one that its classes
    are for, and `doubt` says why the settings may not be all that the model computes.
    Where the settings have two readings, a config may state those in `alternatives`. Without one, `guesses` warn.
    """

    title: str = ""
    fields: Fields = field(default_factory=dict)
    facts: Facts = field(default_factory=dict)
    assumed: Facts = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    family: str | None = None
    doubt: str | None = None
    settings: Fields = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    alternatives: Facts = field(default_factory=dict)
    guesses: tuple[str, ...] = ()

    def quote(self, fact: str) -> str:
        """The settings from which a fact comes, for a message."""
        names = [name for name in core.spellings(fact) if name in self.fields and name != fact]
        return f" ({some(f'{name} = {self.fields[name]!r:.40}' for name in names)})" if names else ""


def coded_traits(model_type: str) -> Facts:
    return {name: FAMILIES[model_type].traits.get(name, False) for name in CODED_TRAITS}
