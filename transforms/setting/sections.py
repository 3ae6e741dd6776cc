"""A rope that turns with an image's axes gives each a section of a head's pairs, so they must add up."""

from ...errors import BadInputError
from ...families.common.registry import follows_family, model_of
from ...model import Config
from ...model.config_parts import language_parts, part_at, with_part
from ..encodings.quantisation import unquantised
from . import rope

NAME = "mrope_section"


def fitted(config: Config, original: Config) -> Config:
    """States them, since a config may leave them to transformers, whose default is for the released size."""
    path = next(language_parts(config)).path
    try:
        misfit = _misfit(config)
    except BadInputError as error:  # some models use them as they are built
        if NAME not in rope.scaling_of(part_at(config, path)) and (usual := _sections(original)):
            advice = f"The default {NAME}, {usual[0][0]}, may not fit: set {rope.SCALING}.{NAME} too."
            raise BadInputError(f"{advice} {error}") from None
        raise
    if misfit:
        return with_part(config, path, rope.with_rope(part_at(config, path), (rope.SCALING, NAME), scaled(*misfit)))
    return config


def require_fit(config: Config, tolerated: Config | None = None) -> None:
    """Some models run with sections that do not add up, so those of `tolerated` may stay."""
    if (misfit := _misfit(config)) and not (tolerated and misfit == _misfit(tolerated)):
        raise BadInputError(f"{NAME} is {misfit[0]}, and must add up to {misfit[1]}, the pairs that rope turns.")


def scaled(sections: list[int], pairs: int) -> list[int]:
    """Height and width, which may come first or last, stay equal."""
    sizes = [size * pairs // (sum(sections) or 1) for size in sections]
    sizes[min(range(len(sections)), key=lambda at: sections.count(sections[at]))] += pairs - sum(sizes)
    return sizes


def _misfit(config: Config) -> tuple[list[int], int] | None:
    return next((own for own in _sections(config) if sum(own[0]) != own[1]), None)


def _sections(config: Config) -> list[tuple[list[int], int]]:
    if follows_family(config := unquantised(config)) and not model_of(config).facts.get(NAME):
        return []
    from ..in_transformers import empty_model  # it imports torch and transformers

    return empty_model.rope_sections(config)
