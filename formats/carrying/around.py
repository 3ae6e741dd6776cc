"""Most readers take their side files from one subfolder. Heads and adapters are also saved beside that."""

import re
from dataclasses import replace

from ...model import Checkpoint, Dropped
from ...storage import Folder
from .. import nemo1
from ..base import TRANSFORMERS, Reader
from ..files import side_files
from ..files.carried import CARRIED
from ..files.side_files import Left, Reason
from ..load_line import FLAGS_FILE

# What the formats other than Hugging Face's keep at their top level, and read themselves.
OWN_ENTRIES = re.compile(
    rf"iter_\d+|release|weights|context|tokenizer|(.*\.)?{CARRIED}|(mp|tp)_rank_.*|latest_.*|\.metadata|checklist\.chk"
    r"|.*\.(distcp|nemo|ckpt|ckpt\.yaml|ckptflow\.json)|consolidated\..*|(common|train_state)\.pt"
    rf"|(metadata|params)\.json|(run_config|hparams)\.yaml|{re.escape(FLAGS_FILE)}"
)


def with_files_around(checkpoint: Checkpoint, found: Reader, folder: Folder) -> Checkpoint:
    """All of them as left behind, for `selection` to look at."""
    if found.framework == TRANSFORMERS or nemo1.archive.is_unpacked(folder) or folder.directory is not folder:
        return checkpoint
    seen = [name.removeprefix(f"{CARRIED}/") for name in checkpoint.side_files]
    seen += [item.name for item in checkpoint.dropped] + [folder.path_of(file) for file in checkpoint.weight_files()]
    entries = (*folder.listing.files, *folder.listing.folders, *folder.listing.unreadable)
    used = {side_files.CONFIG, *filter(OWN_ENTRIES.fullmatch, entries), *(path.partition("/")[0] for path in seen)}
    files, left = side_files.collect(folder, used)
    if found.name == nemo1.LIGHTNING.name:  # it has taken its tokenizer under other names
        files = {name: file for name, file in files.items() if not side_files.is_needed(name)}
    unasked = (Left(name, Reason.AROUND, file) for name, file in files.items())
    return replace(checkpoint, dropped=(*checkpoint.dropped, *unasked, *map(_no_loss, left)))


def _no_loss(item: Dropped) -> Dropped:
    """A tokenizer or a config would not travel from here, so one that cannot be read is only listed."""
    is_unusable = item.rule in (Reason.LINK, Reason.UNREADABLE, Reason.UNFINISHED)
    may_travel = item.name.endswith("/") or side_files.holds_weights(item.name)
    return Dropped(item.name, item.rule) if is_unusable and not may_travel else item
