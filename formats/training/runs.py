"""From a run's folder, or a step's, to the folder that holds the weights of one finished step."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ...containers import json_text, limits
from ...containers.dcp.dcp_reader import INDEX
from ...errors import BadInputError, some
from ...storage import Folder
from ...storage.files import is_inside
from .. import hf, peft
from ..base import Reader, SourceOptions
from ..megatron.directory import TRACKER
from ..megatron.torch_dist import BACKENDS
from . import zero

# The formats that claim a folder as it is.
Claims = Callable[[Folder], list[Reader]]

STEP = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch)[-_=]?(?P<number>[0-9]{1,18})")
LATEST = "latest"  # DeepSpeed's tracker
TRAINER_STATE = "trainer_state.json"
TRAINER_RNG = re.compile(r"rng_state(_\d+)?\.pth")
# Where a step keeps its weights: verl and accelerate. verl's huggingface/ has them only on request.
PARTS = ("actor", "pytorch_model_fsdp_0", "model", "dist_ckpt", "huggingface", "adapter")
# Where a run keeps its steps: torchtitan, accelerate, and the Trainer on the Hub.
HOLDERS = ("checkpoint", "checkpoints", "last-checkpoint")
DEEPEST = 6


class Located(NamedTuple):
    folder: Folder
    warnings: tuple[str, ...] = ()


def locate(folder: Folder, options: SourceOptions, claims: Claims) -> Located:
    """The folder itself, unless it leads to a checkpoint that it is not."""
    if folder.directory is not folder or folder.chosen:
        return Located(folder)
    name = options.own.get("checkpoint_name")
    if name and (not is_named(folder, name) or _offers_choice(folder, name)):
        folder = _named(folder, name, claims)
    return _descend(folder, options, claims, DEEPEST) or Located(folder)


def is_named(folder: Folder, name: str) -> bool:
    """Whether the folder is, or lies in, the step that --checkpoint-name gives."""
    parts = folder.location.split("/")
    steps = [step["number"] for step in map(STEP.fullmatch, parts) if step]
    return f"/{name.strip('/')}/" in "/".join([*parts, ""]) or name.lstrip("0") in (own.lstrip("0") for own in steps)


def steps_of(run: Folder) -> list[str]:
    """From the earliest on."""
    return sorted(filter(STEP.fullmatch, run.listing.folders), key=lambda name: (_number(name), name))


def is_verl_run(folder: Folder) -> bool:
    """It has Megatron's tracker, for steps of its own."""
    return TRACKER in folder.listing.files and any(name.startswith("global_step_") for name in folder.listing.folders)


def has_parts(step: Folder, claims: Claims) -> bool:
    """Whether this is a step's folder that keeps its weights further down."""
    if not STEP.fullmatch(posixpath.basename(step.location)):
        return False
    parts = (name for name in PARTS if name in step.listing.folders and _may_hold_model(step / name))
    return any(is_part(step, name) for name in step.listing.folders) or any(
        _descend(step / name, SourceOptions(), claims, DEEPEST) for name in parts
    )


def is_part(step: Folder, name: str) -> bool:
    """In the Trainer's checkpoint-5, DeepSpeed's global_step5 is no step of its own."""
    return posixpath.basename(step.location).startswith("checkpoint-") and name.startswith("global_step")


def unfinished(run: Folder, name: str) -> str | None:
    """What shows that the trainer is still saving this step of the run."""
    step = run / name
    if not STEP.fullmatch(name):
        return None
    if tracked := _tracked(run):
        is_later = STEP.fullmatch(tracked.step) and _number(name) > _number(tracked.step)
        return f"{tracked.by} does not name it yet." if is_later else None
    if name.startswith("checkpoint-") and TRAINER_STATE not in step.listing.files:
        is_trainers = any(map(TRAINER_RNG.fullmatch, step.listing.files))
        if is_trainers or any(TRAINER_STATE in (run / other).listing.files for other in steps_of(run)):
            return f"It has no {TRAINER_STATE} yet, which the Trainer writes last."
    if INDEX not in step.listing.files and any(file.endswith(".distcp") for file in step.listing.files):
        return f"It has no {INDEX} yet, which torch writes last."
    return None


def above(folder: Folder) -> Folder | None:
    """The step that this is a part of, or the run that it is a step of. None for any other folder around it."""
    location, name = posixpath.split(folder.location)
    if not (is_inside(name) and location.rpartition("://")[2].strip("/")) or (folder.revision and "@" not in location):
        return None
    parent = Folder(folder.storage, location, folder.revision)
    with suppress(BadInputError):  # the right to list may end here
        if parent.listing and (_is_nested(name, location) or (zero.is_present(folder) and parent.find(LATEST))):
            return parent
    return None


def _is_nested(name: str, parent: str) -> bool:
    """Any folder may have a name as plain as `model`, or a subfolder for its checkpoints."""
    if name == "model":
        return _is_nested(posixpath.basename(parent), "")
    return name in (*PARTS, "critic", "last-checkpoint") or bool(STEP.fullmatch(name))


class _Tracked(NamedTuple):
    step: str
    by: str


def _tracked(run: Folder) -> _Tracked | None:
    if not (file := run.find(TRACKER if is_verl_run(run) else LATEST)):
        return None
    text = json_text.decode(limits.YAML.read(run.storage, file.whole)).strip()
    if is_verl_run(run):
        return _Tracked(f"global_step_{text:.100}", TRACKER)
    return _Tracked(text[:255], LATEST) if text else None


def _number(name: str) -> int:
    return int(step["number"]) if (step := STEP.fullmatch(name)) else -1


def _offers_choice(run: Folder, name: str) -> bool:
    """Then a folder further up has that name only by chance, as in `sweep/100/run`."""
    holders = (run, *(run / each for each in HOLDERS if each in run.listing.folders))
    is_step = STEP.fullmatch(posixpath.basename(run.location))  # which may hold DeepSpeed's folder
    return name.strip("/") in run.listing.folders or (not is_step and any(map(steps_of, holders)))


def _named(run: Folder, name: str, claims: Claims) -> Folder:
    """The run itself, where the name is for a format that chooses among its own files."""
    own = claims(run)
    if any("checkpoint_name" in each.takes for each in own):
        return run
    for holder in (run, *(run / each for each in HOLDERS if each in run.listing.folders)):
        first, *rest = name.strip("/").split("/")
        first = next((step for step in steps_of(holder) if first.isdecimal() and _number(step) == int(first)), first)
        if first in holder.listing.folders and is_inside(name.strip("/")) and (not own or STEP.fullmatch(first)):
            step = holder
            for part in (first, *rest):
                step /= part
            return step
        if steps := steps_of(holder):
            raise BadInputError(f"--checkpoint-name is {name}, but the steps in {holder} are {some(steps[::-1], 8)}.")
    return run


def _descend(folder: Folder, options: SourceOptions, claims: Claims, levels: int) -> Located | None:
    def into(name: str) -> Located | None:
        is_there = levels and name in folder.listing.folders
        return _descend(folder / name, options, claims, levels - 1) if is_there else None

    if own := claims(folder):
        return Located(_instead_of_whole(folder, own[0], options) or folder)
    if tracked := _tracked(folder):
        if tracked.step not in folder.listing.folders:
            raise BadInputError(
                f"{folder}/{tracked.step} is missing, but {tracked.by} names it. "
                "Download or copy it again, or choose another step with --checkpoint-name."
            )
        later = [step for step in steps_of(folder) if unfinished(folder, step)]
        return _past(into(tracked.step) or Located(folder / tracked.step), folder, later)
    steps = steps_of(folder)[::-1]
    for at, step in enumerate(steps):
        if not unfinished(folder, step) and (found := into(step)):
            return _past(found, folder, steps[:at])
    parts = [name for name in PARTS if name in folder.listing.folders and _may_hold_model(folder / name)]
    return next(filter(None, map(into, (*parts, *steps, *HOLDERS))), None)


def _past(found: Located, run: Folder, later: list[str]) -> Located:
    if not later:
        return found
    warning = f"The latest finished step is read. {run} also has {some(later)}, whose saving has not ended."
    return found._replace(warnings=(*found.warnings, warning))


def _may_hold_model(part: Folder) -> bool:
    """Any folder may have a subfolder of such a name. verl may keep only its optimizer in dist_ckpt/."""
    name = posixpath.basename(part.location)
    if name == "dist_ckpt" and part.find(BACKENDS) and (index := part.find(INDEX)):
        keys = limits.DCP_INDEX.read(part.storage, index.whole)
        return b"embedding.word_embeddings.weight" in keys and b".adapter." not in keys
    if name == "model":
        return bool({"dist_ckpt", "huggingface"} & part.listing.folders or part.find(INDEX))
    return name != "adapter" or part.location.endswith("/huggingface/adapter")


def _instead_of_whole(folder: Folder, found: Reader, options: SourceOptions) -> Folder | None:
    """The Trainer saves the model or the adapter beside DeepSpeed's files, but not its masters, and perhaps hollow."""
    if LATEST not in folder.listing.files or not (tracked := _tracked(folder)):
        return None
    if tracked.step not in folder.listing.folders or not zero.is_present(shards := folder / tracked.step):
        return None
    if options.wants_masters and zero.has_masters(shards):
        return shards
    for name, container in {hf.SAFETENSORS.single: hf.SAFETENSORS, hf.BIN.single: hf.BIN, **peft.WEIGHTS}.items():
        if file := folder.find(name):
            tensors = container.read(folder.storage, file).values()
            return None if tensors and all(tensor.count for tensor in tensors) else shards
    return shards if found is peft.READER else None
