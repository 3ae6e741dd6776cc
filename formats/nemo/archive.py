"""Reading a `.nemo` archive in place, or the folder that one was unpacked into."""

from collections.abc import Collection

from ...containers import limits, tar, torch_save, yaml_text
from ...errors import BadInputError, human_size, some
from ...models import Checkpoint, Dropped
from ...storage import Folder, Range
from .. import hf, side_files
from ..base import SourceOptions
from . import distributed, hyperparameters, merging
from .found import Found
from .merging import RANK_FOLDER, Rank
from .model import CONFIG, WEIGHTS
from .source import complete

SUFFIX = ".nemo"
DISTRIBUTED = "model_weights/"


def archives(folder: Folder) -> list[str]:
    return sorted(name for name in folder.listing.files if name.endswith(SUFFIX) and not name.startswith("."))


def detect(folder: Folder) -> bool:
    return (bool(archives(folder)) or is_unpacked(folder)) and not is_hugging_face(folder)


def is_hugging_face(folder: Folder) -> bool:
    """Repositories often offer an archive or a training checkpoint beside their own weights."""
    return any(known.detect(folder) for known in hf.FORMATS)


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
    storage = folder.storage
    if archives(folder) and not (is_unpacked(folder) and options.checkpoint_name is None):
        file = folder.listing.files[choose(archives(folder), options.checkpoint_name, SUFFIX, folder)]
        members, where = tar.members(storage, file), file.location
    elif options.checkpoint_name:
        raise BadInputError(f"--checkpoint-name does not apply to {folder}, which is one unpacked archive.")
    else:
        listed = {path: file for path, file in folder.walk().items() if not path.endswith(SUFFIX)}
        members = {path: file.whole for path, file in listed.items() if not path.startswith(".")}
        where = folder.location
    # macOS packs a file's attributes beside it.
    members = {path: place for path, place in members.items() if not path.rpartition("/")[2].startswith("._")}

    if not (config := members.pop(CONFIG, None)):
        raise BadInputError(f"{where} has no {CONFIG}, so it is no NeMo 1 archive. It holds {some(members)}.")
    stated = f"{CONFIG} in {where}"
    fields = hyperparameters.from_yaml(yaml_text.parse_mapping(limits.YAML.read(storage, config, stated), stated))
    found = Found(storage, where, hyperparameters.overridden(fields, options.hparams))
    weights = {path: members.pop(path) for path in [*members] if _holds_weights(path)}
    _read_weights(found, weights, folder)
    limits.HELD.require(sum(place.size for place in members.values() if place.size <= side_files.LARGEST), where)
    for path, place in members.items():
        if place.size > side_files.LARGEST:
            found.dropped.append(Dropped(path, f"side file above {human_size(side_files.LARGEST)}"))
            found.warnings.append(f"{path} in {where} has {human_size(place.size)}, and is left out.")
        elif path != side_files.RECORD:
            found.members[path] = storage.hold(f"{where}/{path}", storage.read(place.file, place.start, place.size))
    return complete(found, options)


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
