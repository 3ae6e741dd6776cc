"""The config and the side files of a step. Trainers leave them beside the shards, further up, or nowhere."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

from ...containers import json_text
from ...errors import BadInputError
from ...families.common.hugging_face import HUGGING_FACE
from ...model import Checkpoint, Config, Dropped
from ...storage import File, Folder
from ...storage.opening import open_location
from .. import hf
from ..base import SourceOptions
from ..files import belonging, side_files
from ..files.side_files import CONFIG, Left, Reason
from ..tokenizers import tokenizer_swap
from . import runs

VERL_FOLDERS = ("huggingface", "hf_config_and_tokenizer")
TRAINERS_OWN = re.compile(
    r"\.metadata|.*\.distcp|(pytorch_model_fsdp|optimizer)(_\w+)?(\.bin)?|zero_to_\w+\.py|data\.pt|common\.pt"
    r"|(fsdp_config|lora_train_meta|transformer_config|ckpt_contents|metadata)\.json|latest_.*\.txt"
    r"|(lora_)?adapter(_config\.json|_model\.\w+)?|dist_ckpt|" + "|".join(VERL_FOLDERS)
)
FARTHEST = 4


def places(shards: Folder) -> Iterator[Folder]:
    """From the nearest on."""
    folder: Folder | None = shards
    for _ in range(FARTHEST):
        if folder:
            yield from (folder / name for name in VERL_FOLDERS if name in folder.listing.folders)
            yield folder
            folder = runs.above(folder)


def described(shards: Folder, options: SourceOptions, base: str | None) -> Checkpoint:
    """Without tensors, and with an empty config if there is none. What the run lacks is taken from its `base`."""
    found = [*places(shards), *([_opened(shards, base)] if base else [])]
    config, files, left = options.config, dict[str, File](), list[Dropped]()
    for place in found:
        config = config or _config_in(place)
        own, others = _collect(place, is_of_step=_is_of_step(place, shards), config=config or {})
        if side_files.has_tokenizer(files):  # the files of two tokenizers do not mix
            own = {name: file for name, file in own.items() if not tokenizer_swap.belongs(name)}
        files, left = own | files, left + others
    config = hf.checked_config(config, options) if config else {}
    return Checkpoint(HUGGING_FACE, {}, config, files, dropped=tuple(item for item in left if item.name not in files))


def _opened(shards: Folder, base: str) -> Folder:
    try:
        return open_location(shards.storage, base).directory
    except BadInputError as error:
        raise BadInputError(f"--base cannot be opened. {error}") from None


def _config_in(place: Folder) -> Config | None:
    """A training script may keep its own settings under this name."""
    file = place.find(CONFIG)
    config = json_text.read_config(place.storage, file) if file else {}
    return config if "model_type" in config else None


def _is_of_step(place: Folder, shards: Folder) -> bool:
    name = posixpath.basename(place.location)
    if name in VERL_FOLDERS or place is shards:
        return True
    return place.location == posixpath.dirname(shards.location) and runs.TRAINER_STATE in place.listing.files


def _collect(place: Folder, *, is_of_step: bool, config: Config) -> tuple[dict[str, File], list[Dropped]]:
    """A folder that is more than this step's gives only what a loader reads."""
    listing = place.listing
    if is_of_step:
        own = [name for name in (*listing.files, *listing.folders) if TRAINERS_OWN.fullmatch(name)]
        files, left = side_files.collect(place, own)
        return files, [replace(item, rule=Reason.COPY) if hf.OWN_FILES.fullmatch(item.name) else item for item in left]
    skipped = [name for name in listing.folders if not belonging.PART_FOLDER.fullmatch(name)]
    files, left = side_files.collect(place, [*skipped, *filter(TRAINERS_OWN.fullmatch, listing.files)])
    foreign = (item for item in left if item.rule == Reason.FOREIGN and isinstance(item, Left))
    others = files | {item.name: item.file for item in foreign if item.file}
    needed = {name: file for name, file in files.items() if belonging.by_name(name) and not _is_card(name)}
    needed |= {name: others[name] for name in belonging.named(place.storage, config, needed, others)}
    unusable = (Reason.LINK, Reason.UNREADABLE, Reason.UNFINISHED)
    return needed, [item for item in left if item.rule in unusable and belonging.is_needed(item.name)]


def _is_card(name: str) -> bool:
    return name.lower().startswith(("readme", "model")) and belonging.is_document(name)
