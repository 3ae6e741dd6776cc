"""Reading a `.nemo` archive in place, or the folder that one was unpacked into."""

from collections import Counter
from collections.abc import Collection
from functools import partial

from ...containers import json_text, limits, yaml_text
from ...containers.tar import tar_archive
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped
from ...storage import File, Folder, Range, Storage
from .. import hf
from ..base import SourceOptions, Sureness
from ..files import belonging, side_files
from ..files.side_files import Left, Reason
from . import distributed, hyperparameters, merging
from .found import Found
from .merging import RANK_FOLDER, Rank
from .model import CARRIED, CONFIG, WEIGHTS
from .source import complete
from .tokenizers.artifacts import PACKED
from .tokenizers.tokens import REFERENCE

SUFFIX = ".nemo"
DISTRIBUTED = "model_weights/"
HELD_BYTES = 64_000_000


def archives(folder: Folder) -> list[str]:
    return sorted(name for name in folder.listing.files if name.endswith(SUFFIX) and not name.startswith("."))


def detect(folder: Folder) -> Sureness:
    if not (archives(folder) or is_unpacked(folder)) or is_hugging_face(folder):
        return Sureness.NONE
    return Sureness.CERTAIN if is_unpacked(folder) else Sureness.CLEAR  # its rank folders look like Megatron's


def is_hugging_face(folder: Folder) -> bool:
    """Repositories often offer an archive or a training checkpoint beside their own weights."""
    return any(known.reader.detect(folder) for known in hf.WRITERS)


def is_unpacked(folder: Folder) -> bool:
    files, folders = folder.listing.files, sorted(folder.listing.folders)
    first_rank = next(filter(RANK_FOLDER.fullmatch, folders), "") if CONFIG in files else ""
    has_weights = WEIGHTS in files or DISTRIBUTED.rstrip("/") in folders
    return CONFIG in files and (has_weights or bool(first_rank and folder.find(f"{first_rank}/{WEIGHTS}")))


def choose(names: Collection[str], wanted: str | None, suffix: str, folder: Folder) -> str:
    """The one checkpoint that is there or that --checkpoint-name names, with or without its suffix."""
    matching = [name for name in names if wanted is None or wanted.removesuffix(suffix) == name.removesuffix(suffix)]
    if len(matching) == 1 or wanted in names:
        return wanted if wanted and wanted in names else matching[0]
    cause = f"has no checkpoint {wanted}" if wanted else f"holds {len(names)} checkpoints"
    raise BadInputError(f"{folder} {cause}. Choose one with --checkpoint-name: {some(sorted(names), 50)}.")


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    storage, left = folder.storage, list[Dropped]()
    if archives(folder) and not (is_unpacked(folder) and options.own.get("checkpoint_name") is None):
        file = folder.listing.files[choose(archives(folder), options.own.get("checkpoint_name"), SUFFIX, folder)]
        members, where = tar_archive.members(storage, file), file.location
    elif options.own.get("checkpoint_name"):
        raise BadInputError(f"--checkpoint-name does not apply to {folder}, which is one unpacked archive.")
    else:
        (members, left), where = _unpacked(folder), folder.location
    # macOS packs a file's attributes beside it.
    members = {path: place for path, place in members.items() if not path.rpartition("/")[2].startswith("._")}

    if not (config := members.pop(CONFIG, None)):
        raise BadInputError(f"{where} has no {CONFIG}, so it is no NeMo 1 archive. It holds {some(members)}.")
    stated = f"{CONFIG} in {where}"
    fields = hyperparameters.from_yaml(yaml_text.parse_mapping(limits.YAML.read(storage, config, stated), stated))
    found = Found(storage, where, hyperparameters.overridden(fields, options.own.get("hparams")))
    weights = {path: members.pop(path) for path in [*members] if _holds_weights(path)}
    _read_weights(found, weights, folder)
    members.pop(side_files.RECORD, None)
    found.members = _as_files(storage, members, where)
    found.dropped += left
    return complete(found, options)


def _unpacked(folder: Folder) -> tuple[dict[str, Range], list[Dropped]]:
    """The members, and the other files that have been put in the folder."""
    files = {name: file for name, file in folder.listing.files.items() if _holds_weights(name)}
    for name in sorted(folder.listing.folders):
        if f"{name}/" == DISTRIBUTED:
            files |= {DISTRIBUTED + path: file for path, file in (folder / name).walk().items()}
        elif RANK_FOLDER.fullmatch(name) and (file := folder.find(f"{name}/{WEIGHTS}")):
            files[f"{name}/{WEIGHTS}"] = file
    config = folder.require(CONFIG, "it was listed")
    if not folder.owns(config.location):
        raise BadInputError(side_files.unusable(Left(CONFIG, Reason.LINK), folder))
    text = json_text.decode(limits.YAML.read(folder.storage, config.whole))
    carried, left = side_files.collect(folder, [CONFIG, DISTRIBUTED[:-1], *files, *archives(folder)])

    def is_member(item: Left) -> bool:
        if item.rule not in (Reason.FOREIGN, Reason.WEIGHTS) or item.name.startswith("."):
            return False
        is_portable = item.name.startswith(CARRIED) and belonging.by_name(item.name.removeprefix(CARRIED))
        is_named = REFERENCE + item.name in text or (item.name in text and not belonging.OF_A_RUN.fullmatch(item.name))
        return is_portable or is_named or bool(PACKED.fullmatch(item.name))

    carried |= {item.name: item.file for item in left if isinstance(item, Left) and item.file and is_member(item)}
    members = {path: file.whole for path, file in (files | carried | {CONFIG: config}).items()}
    return members, [item for item in left if item.name not in members]


def _as_files(storage: Storage, members: dict[str, Range], where: str) -> dict[str, File]:
    """The smallest are held in memory, and so known by their content. The others are streamed like weights."""
    uses = Counter(members.values())  # hard links can repeat a member without end
    limits.HELD.require(sum(place.size for place in members.values() if uses[place] > 1), where)
    files, room = {}, HELD_BYTES
    for path, place in sorted(members.items(), key=lambda item: (item[1].size, item[0])):
        if (room := room - place.size) >= 0:
            files[path] = storage.hold(f"{where}/{path}", storage.read(place.file, place.start, place.size))
        else:
            read = partial(_read_within, storage, place)
            files[path] = storage.derive(place.file, f"member-{place.start}-{place.stop}", place.size, read)
    return {path: files[path] for path in members}


def _read_within(storage: Storage, place: Range, offset: int, buffer: memoryview) -> None:
    storage.read_into(place.file, place.start + offset, buffer)


def _holds_weights(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return path.startswith(DISTRIBUTED) or (name == WEIGHTS and (not folder or bool(RANK_FOLDER.fullmatch(folder))))


def _read_weights(found: Found, weights: dict[str, Range], folder: Folder) -> None:
    within = {path.removeprefix(DISTRIBUTED): place for path, place in weights.items() if path.startswith(DISTRIBUTED)}
    if within and len(within) < len(weights):
        raise BadInputError(f"{found.where} has both {DISTRIBUTED} and {WEIGHTS}. Remove the one that is stale.")
    if within:
        found.whole, found.dropped = distributed.read(found.storage, within, f"{found.where}/{DISTRIBUTED}"[:-1])
        return

    def read_rank(path: str) -> Rank:
        where = f"{found.where}/{path}"
        return merging.as_rank(torch_save.read_range(found.storage, weights[path], where), where, found.fields)

    found.layout, paths = merging.rank_paths(weights, WEIGHTS, found.fields, found.where)
    found.ranks = folder.read_headers(read_rank, paths)
