"""What may make an output wrong. A job refuses each hazard, unless its recipe allows it by name."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from .errors import BadInputError

HazardName = Literal[
    "non-finite",
    "config-mismatch",
    "guessed-setting",
    "different-arithmetic",
    "tokenizer-mismatch",
    "no-tokenizer",
    "idle-adapter",
    "partial-adapter",
    "unmerged-adapter",
    "lost-weights",
]
MOST_SHOWN = 3


class Hazard(NamedTuple):
    """`cause` is whole sentences: what is wrong, and what settles it."""

    name: HazardName
    cause: str


class HazardError(BadInputError):
    """Staging is kept, so that the same job with --allow goes on from it."""


def require_allowed(hazards: Iterable[Hazard], allowed: Collection[str]) -> None:
    if refused := list(dict.fromkeys(hazard for hazard in hazards if hazard.name not in allowed)):
        causes = " ".join(hazard.cause for hazard in refused[:MOST_SHOWN])
        more = f" There are {len(refused) - MOST_SHOWN} more such causes." if refused[MOST_SHOWN:] else ""
        flags = " ".join(f"--allow {name}" for name in dict.fromkeys(hazard.name for hazard in refused))
        raise HazardError(f"{causes}{more} To go ahead anyway, pass {flags}.")
