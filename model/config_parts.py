"""The configs nested within a Hugging Face config: finding the language model's, reading one and replacing one."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Config = dict[str, Any]
Path = tuple[str, ...]
Side = Literal["encoder", "decoder", ""]

LANGUAGE_CONFIG = re.compile(r"(text|llm|lm|language|language_model|thinker|vlm)_(config|cfg)|generator")
SIDE_CONFIG = re.compile(r"(encoder|decoder)(_config)?")


class SubConfig(NamedTuple):
    path: Path
    fields: Config
    side: Side


def language_parts(config: Config, path: Path = (), side: Side = "") -> Iterator[SubConfig]:
    """The config, and the configs of its language model. Inner ones come first."""
    for name, value in config.items():
        if isinstance(value, dict) and LANGUAGE_CONFIG.fullmatch(name):
            yield from language_parts(value, (*path, name), side)
        elif isinstance(value, dict) and SIDE_CONFIG.fullmatch(name) and _reads_text(value):
            yield from language_parts(value, (*path, name), "encoder" if name.startswith("encoder") else "decoder")
    yield SubConfig(path, config, side)


def part_at(config: Config, path: Path) -> Config:
    return part_at(config[path[0]], path[1:]) if path else config


def with_part(config: Config, path: Path, part: Config) -> Config:
    return config | {path[0]: with_part(config[path[0]], path[1:], part)} if path else part


def type_at(config: Config, path: Path) -> str:
    """A nested config may leave out its type, which is then named after its parent's."""
    stated = part_at(config, path).get("model_type")
    return str(stated) if stated or not path else f"{type_at(config, path[:-1])}_text"


def _reads_text(config: Config) -> bool:
    hears = re.search("wav|hubert|whisper|speech", str(config.get("model_type")))
    return ("vocab_size" in config and not hears) or any(map(LANGUAGE_CONFIG.fullmatch, config))


def model_types(config: Config) -> Iterator[str]:
    yield str(config.get("model_type"))
    for value in config.values():
        if isinstance(value, dict):
            yield from model_types(value)
