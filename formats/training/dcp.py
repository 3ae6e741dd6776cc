"""torch's distributed checkpoint as FSDP, accelerate and torchtitan save it. The training script chooses its keys."""

import math
import re
from collections import defaultdict
from contextlib import suppress

from ...containers.dcp.dcp_reader import INDEX, DcpFolder, TensorEntry
from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped
from ...storage import File, Folder
from ...tensors import Stored
from ..base import SourceOptions
from ..files.side_files import Reason
from ..megatron.torch_dist import BACKENDS, COMMON
from . import live, ranks, runs

SAMPLE = 1 << 16  # of the index, which starts with keys
MEGATRONS_KEYS = re.compile(rb"self_attention\.linear_|/shard_\d|[^.]embedding\.word_embeddings\.weight")
TORCHTITANS_KEYS = re.compile(rb"tok_embeddings\.weight|layers\.\d+\.(attention\.(wq\.|qkv_linear)|feed_forward\.w13)")
OWN_INDEX = re.compile(r"__\d+\.metadata")
STATE = re.compile(
    r"(\w+_)?(optim\w*|opt|sched\w*|train_state|data_?loader|rng\w*|scaler|callbacks|loops)(_\w+)?|param_groups", re.I
)
MOMENT = re.compile(r"(.*\.)?(exp_avg(_sq)?|max_exp_avg_sq|momentum_buffer)")
COUNTER = re.compile(r"(.*\.)?state\..*\.step")
PROGRESS = re.compile(r"(\w+_)?((step|epoch|iter|iteration|sample|token)s?|loss|lr|seed|acc|accuracy)(_seen)?", re.I)
SURE_COUNTERS = 4  # fewer can agree by chance
AVERAGE = re.compile(r"(\w+_)?ema(_\w+)?")
MODEL = re.compile(r"|model|module|model_state(_dict)?|state_dict|weights")


def keys_sample(folder: Folder) -> bytes | None:
    """None unless the folder is a distributed checkpoint, whole or not, that Megatron did not save."""
    files = folder.listing.files
    if BACKENDS in files or COMMON in files or not (INDEX in files or any(name.endswith(".distcp") for name in files)):
        return None
    sample = folder.storage.read(index, 0, min(index.size, SAMPLE)) if (index := files.get(INDEX)) else b""
    return None if MEGATRONS_KEYS.search(sample) else sample


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    _require_index(folder)
    index = DcpFolder(folder)
    parts = _parts(index)
    chosen = _choose(folder, parts, options.own.get("checkpoint_name"))
    stored = index.read_tensors(parts[chosen].values())
    _require_one_step(folder, index)
    others = [name for name in parts if name != chosen]
    kept = {key for part in parts.values() for key in part.values()}
    state = {".".join(_path(index, key)[:2]) for key in (*index.tensors, *index.objects) if key not in kept}
    dropped = [Dropped(name, Reason.TRAINING) for name in sorted({_state_name(name) for name in state})]
    dropped += [Dropped(f"{name}.*", "other weights that the run saved") for name in others]
    checkpoint = live.exported(folder, options, {name: stored[key] for name, key in parts[chosen].items()}, dropped)
    lost = [name for name in others if not AVERAGE.fullmatch(name.rpartition(".")[2])]
    if lost and options.own.get("checkpoint_name") != chosen:
        cause = f"The checkpoint also has weights under {some(lost)}, which the output would lack."
        return checkpoint.risk("lost-weights", f"{cause} To read one part alone, name it with --checkpoint-name.")
    return checkpoint


def _require_index(folder: Folder) -> None:
    if INDEX in (*folder.listing.files, *folder.listing.unreadable):
        return
    if any(map(OWN_INDEX.fullmatch, folder.listing.files)):
        raise BadInputError(
            f"{folder} has an index for each rank, as use_collectives=False leaves it, and ckptflow does not read "
            "that layout. Load it in torch, and save it again without that option."
        )
    raise BadInputError(
        f"{folder}/{INDEX} is missing, which torch writes last. If the run is still saving, wait for it. "
        "If this is a copy, copy that hidden file too."
    )


def _require_one_step(folder: Folder, index: DcpFolder) -> None:
    """torch deals the optimizer's step counters out among the ranks. On a server, each would cost requests.

    Parameters can have had different numbers of steps, but not file by file.
    """
    keys = [key for key, entry in index.tensors.items() if COUNTER.fullmatch(key) and not entry.shape]
    steps: dict[File, list[int | None]] = defaultdict(list)
    with suppress(BadInputError):  # the weights do not need them
        for counter in index.read_tensors(keys if folder.is_local else ()).values():
            if isinstance(counter, Stored):
                steps[counter.file].append(ranks.counted(folder, counter))
    if all(len(set(own)) == 1 for own in steps.values()):
        ranks.require_one_step((file, own[0]) for file, own in steps.items() if len(own) >= SURE_COUNTERS)


def _path(index: DcpFolder, key: str) -> tuple[str, ...]:
    return index.paths.get(key, (key,))


def _state_name(path: str) -> str:
    first = path.partition(".")[0]
    return first if STATE.fullmatch(first) else path


def _parts(index: DcpFolder) -> dict[str, dict[str, str]]:
    """The dictionaries of weights by their paths. Each gives the key for a parameter's name."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in index.tensors:
        *holders, name = _path(index, key)
        if not (any(map(STATE.fullmatch, [*holders, name.partition(".")[0]])) or MOMENT.fullmatch(name)):
            parts[".".join(holders)][name] = key
    # Beside the weights, a script may save a step or a loss as a tensor. CLIP's logit_scale has no dot either.
    return {
        path: {name: key for name, key in own.items() if path or not _is_progress(name, index.tensors[key])}
        for path, own in parts.items()
        if any("." in name or name == "weight" for name in own)
    }


def _is_progress(name: str, entry: TensorEntry) -> bool:
    is_count = "." not in name and not (entry.dtype and entry.dtype.is_plain_float)
    return math.prod(entry.shape) == 1 and (is_count or bool(PROGRESS.fullmatch(name)))


def _choose(folder: Folder, parts: dict[str, dict[str, str]], name: str | None) -> str:
    if name in parts:
        return str(name)
    if not parts:
        raise BadInputError(
            f"{folder} holds training state, and no weights of a model. Give the folder of the step that it is part of."
        )
    if name and not runs.is_named(folder, name):
        raise BadInputError(f"--checkpoint-name is {name}, but {folder} is one step, with weights under {some(parts)}.")
    live_ones = [path for path in parts if not any(map(AVERAGE.fullmatch, path.split(".")))]
    for found in (list(parts), live_ones, [path for path in live_ones if MODEL.fullmatch(path.rpartition(".")[2])]):
        if len(found) == 1:
            return found[0]
    raise BadInputError(f"{folder} holds several models: {some(parts)}. Choose one with --checkpoint-name.")
