"""Renumbering the modules that a quantised checkpoint lists by name, and other side files that name layers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...containers import json_text
from ...errors import BadInputError
from ...model import Config
from ...model.checkpoint import Checkpoint
from ...storage import Storage

LISTING_FIELDS = ("quantization_config", "compression_config", "quantization")
LISTING_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
# A number, or a regular expression for some: up to the next dot that is outside all brackets.
INDEX = r"(?:\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\]|\{[\d,]*\}|\\d|[0-9+*?])+"


@dataclass(frozen=True)
class Renumbering:
    """New numbers for the `count` entries of a list of modules called `word`. `owns` judges what stands before it."""

    word: str
    count: int
    numbers: Mapping[int, int]
    owns: Callable[[str], bool]

    def apply(self, entry: str) -> list[str]:
        """What an entry becomes: nothing, if all that it names is gone."""
        pattern = re.compile(rf"(?<![A-Za-z0-9_]){re.escape(self.word)}(\\\.|\[\.\]|\.)({INDEX})")
        found = [match for match in pattern.finditer(entry) if re.search(r"\d", match[2])]
        found = [match for match in found if self.owns(entry[: match.start()].replace("\\", ""))]
        if not found:
            return [entry]
        match, index = found[0], found[0][2]
        before, after = entry[: match.start(2)], entry[match.end(2) :]
        if len(found) == 1 and index.isdecimal() and "|" not in re.sub(r"\([^()]*\)", "", entry):
            return [f"{before}{self.numbers[int(index)]}{after}"] if int(index) in self.numbers else []
        if len(found) == 1 and re.fullmatch(r"\d+\*", index) and not after:  # a glob: 1* is 1 and 10 to 19
            return [f"{before}{new}{match[1]}*" for old, new in self.numbers.items() if str(old).startswith(index[:-1])]
        if all(old == new for old, new in self.numbers.items()):
            return [entry]
        for match in reversed(found):
            entry = entry[: match.start(2)] + self._alternatives(match[2], entry) + entry[match.end(2) :]
        return [entry]

    def _alternatives(self, index: str, entry: str) -> str:
        try:
            named = [old for old in range(self.count) if re.fullmatch(index, str(old))]
        except re.error:
            raise BadInputError(
                f"The quantisation config's pattern {entry!r} cannot be renumbered. Give --layers a count."
            ) from None
        return f"(?:{'|'.join(str(self.numbers[old]) for old in named if old in self.numbers) or '(?!)'})"


def renumber_modules(checkpoint: Checkpoint, renumbering: Renumbering, storage: Storage | None) -> Checkpoint:
    checkpoint = replace(checkpoint, config=_in_config(checkpoint.config, renumbering))
    for name in LISTING_FILES:
        checkpoint = edit_side_file(checkpoint, name, storage, lambda content: _renumber(content, renumbering))
    return checkpoint


def edit_side_file(
    checkpoint: Checkpoint, name: str, storage: Storage | None, edit: Callable[[Config], Config]
) -> Checkpoint:
    """A file that the edit does not change keeps its bytes."""
    if not (storage and (file := checkpoint.side_files.get(name))):
        return checkpoint
    content = json_text.read(storage, file)
    if (edited := edit(content)) == content:
        return checkpoint
    made = storage.hold(name, json_text.render(edited))
    return replace(checkpoint, side_files=checkpoint.side_files | {name: made})


def _in_config(config: Config, renumbering: Renumbering) -> Config:
    edited = dict(config)
    for name, value in config.items():
        if name in LISTING_FIELDS:
            edited[name] = _renumber(value, renumbering)
        elif isinstance(value, dict) and renumbering.owns(f"{name}."):
            edited[name] = _in_config(value, renumbering)
    return edited


def _renumber(value: Any, renumbering: Renumbering) -> Any:
    """Modules are named in lists, and as the keys of per-module settings."""
    if isinstance(value, dict):
        return {new: _renumber(item, renumbering) for key, item in value.items() for new in renumbering.apply(key)}
    if isinstance(value, list):
        changed = (
            renumbering.apply(item) if isinstance(item, str) else [_renumber(item, renumbering)] for item in value
        )
        return [item for items in changed for item in items]
    return value
