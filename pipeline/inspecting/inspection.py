"""Describes a checkpoint from its headers alone, and checks its files against its `ckptflow.json`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import BaseModel

from ...checks import Level
from ...errors import BadInputError
from ...families.common.hugging_face import by_name
from ...families.common.registry import known_model
from ...formats.files.side_files import RECORD
from ...formats.parallel_sizes import allowed_sizes
from ...model import Checkpoint
from ...storage import Folder
from ...storage.threads import map_in_threads
from ...tensors import Tensor
from ...transforms.precision import parameters_by_dtype
from ...transforms.select.layers import stated_layer_count
from ..job import PARALLEL_UNITS, Progress
from ..plan.arithmetic import as_trained
from ..plan.source import Source
from ..record import Record, RecordedSource, is_intact


class TensorSummary(BaseModel):
    dtype: str
    shape: list[int]


class Provenance(BaseModel):
    """What `ckptflow.json` says. Only a verification shows that the files are still those."""

    ckptflow_version: str
    source: RecordedSource
    recipe: dict[str, Any]
    level: Level
    warnings: list[str]


class Verification(BaseModel):
    """`unlisted` files lie beside the recorded ones, and nothing vouches for them."""

    intact: list[str]
    changed: list[str]
    missing: list[str]
    unlisted: list[str]

    def passed(self) -> bool:
        return not (self.changed or self.missing)


class Resumption(BaseModel):
    """A run of Megatron-LM's. It resumes as it is at `layouts`, and `obstacle` is why --optimizer would refuse it."""

    form: str
    layouts: str | None
    iteration: int | None
    consumed_samples: int | None
    obstacle: str | None


class Inspection(BaseModel):
    """`dtypes` counts parameters. `files` are those that hold weights. `obstacle` is why `convert` would refuse."""

    source: str
    revision: str | None
    adapter: str | None
    format: str
    family: str | None
    layers: int | None
    parameters: int
    bytes: int
    dtypes: dict[str, int]
    tp: int
    pp: int
    ep: int
    etp: int | None
    allowed: dict[str, list[int]] | None
    tensor_count: int
    files: dict[str, int]
    side_files: list[str]
    obstacle: str | None
    resume: Resumption | None
    provenance: Provenance | None
    verification: Verification | None
    tensors: dict[str, TensorSummary] | None


def inspect(source: Source, *, list_tensors: bool, verification: Verification | None = None) -> Inspection:
    checkpoint, reader = as_trained(source), source.format
    tensors = by_name(checkpoint, reader.naming).tensors if checkpoint.model else checkpoint.tensors
    dtypes = parameters_by_dtype(tensors.values())
    family, model = checkpoint.config.get("model_type"), known_model(checkpoint.config)
    by_family = allowed_sizes(model) if model else None
    return Inspection(
        source=source.folder.location,
        revision=source.folder.revision,
        adapter=source.adapter.location if source.adapter else None,
        format=source.format.name,
        family=str(family) if family else None,
        layers=stated_layer_count(checkpoint.config),
        parameters=dtypes.total(),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes={str(dtype): count for dtype, count in dtypes.most_common()},
        tp=checkpoint.layout.tp,
        pp=checkpoint.layout.pp,
        ep=checkpoint.layout.ep,
        etp=checkpoint.layout.etp,
        allowed=reader.allowed_sizes(checkpoint) if reader.allowed_sizes else by_family,
        tensor_count=len(tensors),
        files={source.folder.path_of(file): file.size for file in sorted(checkpoint.weight_files())},
        side_files=sorted(checkpoint.side_files),
        obstacle=checkpoint.obstacle,
        resume=_resumption(checkpoint),
        provenance=_provenance(source.folder),
        verification=verification,
        tensors=_summaries(tensors) if list_tensors else None,
    )


def verify(folder: Folder, progress: Progress) -> Verification:
    if not (record := Record.read(folder)):
        raise BadInputError(
            f"The {RECORD} of {folder} is missing, damaged or from a newer release, "
            "so there are no hashes to verify the files against."
        )
    present = {name: file for name in record.files if (file := folder.directory.find(name))}
    progress.begin("checksum", sum(file.size for file in present.values()))

    def matches(name: str) -> bool:
        return is_intact(folder, name, record.files[name], partial(progress.advance, "checksum"))

    verdicts = dict(zip(present, map_in_threads(matches, [*present], PARALLEL_UNITS, folder.storage.stop), strict=True))
    return Verification(
        intact=[name for name, is_same in verdicts.items() if is_same],
        changed=[name for name, is_same in verdicts.items() if not is_same],
        missing=[name for name in record.files if name not in present],
        unlisted=[name for name in _names(folder, set(record.files)) if name not in (*record.files, RECORD)],
    )


def _names(folder: Folder, recorded: set[str], prefix: str = "") -> Iterator[str]:
    """A folder that holds no recorded file counts as one name."""
    yield from (prefix + name for name in sorted(folder.listing.files) if not name.startswith("."))
    for name in sorted(name for name in folder.listing.folders if not name.startswith(".")):
        path = f"{prefix}{name}/"
        yield from _names(folder / name, recorded, path) if any(file.startswith(path) for file in recorded) else [path]


def _resumption(checkpoint: Checkpoint[Any]) -> Resumption | None:
    if not (saved := checkpoint.saved_run):
        return None
    run, obstacle = None, checkpoint.obstacle
    try:
        run = None if obstacle else saved.read(checkpoint).run
    except BadInputError as error:
        obstacle = str(error)
    return Resumption(
        form=saved.form,
        layouts=saved.layouts,
        iteration=run.progress["iteration"] if run else None,
        consumed_samples=run.progress["consumed_train_samples"] if run else None,
        obstacle=obstacle,
    )


def _provenance(folder: Folder) -> Provenance | None:
    if not (record := Record.read(folder)):
        return None
    return Provenance(
        ckptflow_version=record.ckptflow_version,
        source=record.source,
        recipe=record.recipe,
        level=record.report.level,
        warnings=record.report.warnings,
    )


def _summaries(tensors: dict[str, Tensor]) -> dict[str, TensorSummary]:
    return {name: TensorSummary(dtype=str(tensor.dtype), shape=[*tensor.shape]) for name, tensor in tensors.items()}
