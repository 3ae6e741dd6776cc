"""The values that transformers gives to the fields that a config leaves out."""

from ...errors import BadInputError
from ...model import Config
from ...model.config_parts import Path, part_at


def with_implied(config: Config, path: Path, names: list[str]) -> Config:
    """The part of the config at `path`, with transformers' values for the fields that it leaves out."""
    part = part_at(config, path)
    if not (absent := [name for name in names if part.get(name) is None or (part[name] == [] and "rope" in name)]):
        return part
    from ..in_transformers import empty_model  # it imports torch and transformers

    try:
        complete = part_at(empty_model.spelled_out(config), path)
    except KeyError:
        raise BadInputError(f"The config leaves {absent[0]} to its default, which cannot be told. State it.") from None
    return part | {name: complete[name] for name in absent if complete.get(name) is not None}
