"""Which files of a Hugging Face folder hold its weights. Folders often keep those of an earlier save or download."""

import re
from contextlib import suppress
from typing import NamedTuple

from ...containers import json_text, limits
from ...errors import BadInputError, some
from ...storage import Folder
from ...tensors import Tensor

INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
NUMBERED = re.compile(r"(?P<before>.*-)(?P<number>\d+)(?P<after>-of-(?P<count>\d+)(\.\w+)?\.(safetensors|bin))")
WITHOUT_INDEX = "If the shards are right, remove the index."


class Shards(NamedTuple):
    """`entry` is the index or the first file. Without an index, `weight_map` is empty."""

    entry: str
    names: list[str]
    weight_map: dict[str, str]
    warnings: tuple[str, ...] = ()

    def warn(self, warning: str) -> "Shards":
        return self._replace(warnings=(*self.warnings, warning))


def usual(folder: Folder, stem: str, suffix: str) -> Shards:
    """The files that transformers would open, or else the only ones that can be meant."""
    single, index = stem + suffix, f"{stem}{suffix}.index.json"
    there = {name for name in (*folder.listing.files, *folder.listing.unreadable) if not name.startswith(".")}
    numbered = sorted(name for name in there if NUMBERED.fullmatch(name) and re.match(rf"{stem}\b.*\{suffix}$", name))
    if single in there:
        shards = _single(folder, single, index, there)
    elif index in there:
        shards = at(folder, index)
        if numbered and there.isdisjoint(shards.names):
            raise BadInputError(
                f"{folder}/{index} names {some(shards.names, 2)}, but the folder has {some(numbered, 2)}. "
                f"The index is stale, or a download was interrupted. {WITHOUT_INDEX}"
            )
    else:
        return _unusual(folder, stem, suffix, sorted(name for name in there if suffix in name), numbered)
    if left := [name for name in numbered if name not in shards.names]:
        return shards.warn(f"Only {shards.entry} is followed, as by transformers. Left over and unread: {some(left)}.")
    return shards


def at(folder: Folder, entry: str) -> Shards:
    """An index with the files that it names, or one file."""
    if not entry.endswith(".json"):
        return Shards(entry, [entry], {})
    file = folder.require(entry, "it is the index")
    weight_map = json_text.read(folder.storage, file).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(name, str) for name in weight_map.values())):
        raise BadInputError(f"{file.location} has no weight_map from tensor names to file names.")
    limits.TENSORS.require(len(weight_map), file.location)
    weight_map = {tensor: name.removeprefix("./") for tensor, name in weight_map.items()}
    return Shards(entry, sorted(set(weight_map.values())), weight_map)


def around(folder: Folder, name: str) -> Shards:
    """The files that belong with the one that the user has named."""
    if INDEX.fullmatch(name):
        return at(folder, name)
    for index in sorted(filter(INDEX.fullmatch, folder.listing.files)):
        with suppress(BadInputError):
            if name in (shards := at(folder, index)).names:
                return shards
    return _numbered_like(folder, name) if NUMBERED.fullmatch(name) else at(folder, name)


def join(folder: Folder, shards: Shards, contents: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors of all files. An index that differs from them may mean that they are of different saves."""
    by_file, index = dict(zip(shards.names, contents, strict=True)), f"{folder}/{shards.entry}"
    stale = f"The index is stale, or the shards are of different saves. {WITHOUT_INDEX}"
    for name, file in shards.weight_map.items():
        if name not in by_file[file]:
            raise BadInputError(f"{index} puts {name} in {file}, which does not hold it. {stale}")
    tensors: dict[str, Tensor] = {}
    for file, own in by_file.items():
        if shards.weight_map and (strays := [name for name in own if shards.weight_map.get(name) != file]):
            raise BadInputError(f"{file} holds {some(strays)}, which {index} does not list there. {stale}")
        if repeated := tensors.keys() & own.keys():
            raise BadInputError(
                f"{folder}/{file} holds {some(sorted(repeated))}, and so does an earlier shard. "
                "They are of different saves: download or copy the checkpoint again."
            )
        tensors |= own
    if not tensors:
        raise BadInputError(f"{index} holds no tensors.")
    return tensors


def _single(folder: Folder, single: str, index: str, there: set[str]) -> Shards:
    shards = at(folder, single)
    if index not in there:
        return shards
    listed: list[str] = []
    with suppress(BadInputError):
        listed = at(folder, index).names
    if listed == [single]:
        return shards
    if single in listed:  # with further files, as for a prediction layer
        return at(folder, index)
    if there.isdisjoint(listed):
        return shards.warn(f"{index} is stale: it names no file that is there. {single} is read, as by transformers.")
    raise BadInputError(
        f"{folder} has both {single} and an index of other shards. "
        "Remove the one that is stale, or give the path of the other as the source."
    )


def _unusual(folder: Folder, stem: str, suffix: str, found: list[str], numbered: list[str]) -> Shards:
    single = stem + suffix
    variant = re.compile(rf"{stem}\.\w+\{suffix}|{re.escape(single)}\.index\.\w+\.json")  # as model.fp16.safetensors
    variants = list(filter(variant.fullmatch, found))
    sets = {(match["before"], match["after"]) for match in map(NUMBERED.fullmatch, numbered) if match}
    if len(variants) == 1 and (not sets or INDEX.fullmatch(variants[0])):
        return at(folder, variants[0])
    if len(indexes := list(filter(INDEX.fullmatch, found))) == 1 and not variants:
        shards = at(folder, indexes[0])
        if set(numbered) <= set(shards.names):
            return shards
    if len(sets) == 1 and not variants:
        return _numbered_like(folder, numbered[0])
    raise BadInputError(
        f"{folder} has {some(found)}, but neither {single} nor {single}.index.json. "
        "Give the path of the file that holds the model, or of one of its shards."
    )


def _numbered_like(folder: Folder, name: str) -> Shards:
    """Their names say how many shards there are."""
    match = NUMBERED.fullmatch(name)
    assert match
    alike = (NUMBERED.fullmatch(other) for other in folder.listing.files)
    found = {
        int(m["number"]): m[0] for m in alike if m and m.group("before", "after") == match.group("before", "after")
    }
    # A set that starts at 0 may end at its count, as GPT-OSS's does. Without that file, it may not be whole.
    first, last = 0 if 0 in found else 1, int(match["count"])
    count = last + 1 - first
    if (absent := next((number for number in range(first, first + count) if number not in found), None)) is not None:
        raise BadInputError(
            f"{folder}/{match['before']}{absent:0{len(match['number'])}d}{match['after']} is missing, but {name} is "
            "there. Download or copy the checkpoint again."
        )
    if len(found) != count:
        raise BadInputError(f"{folder} has {some(found.values())}, which are not one whole set, and no index of them.")
    names = [found[number] for number in sorted(found)]
    return Shards(names[0], names, {}).warn(f"No index lists the {count} shards, so they were found by their names.")
