"""Describes a checkpoint from its headers alone."""

from collections import Counter

from pydantic import BaseModel

from ..models.layer_config import stated_layer_count
from .source import Source


class TensorSummary(BaseModel):
    dtype: str
    shape: list[int]


class Inspection(BaseModel):
    """`dtypes` counts parameters. `files` are those that hold weights. `obstacle` is why `convert` would refuse."""

    source: str
    revision: str | None
    format: str
    family: str | None
    layers: int | None
    parameters: int
    bytes: int
    dtypes: dict[str, int]
    tp: int
    pp: int
    tensor_count: int
    files: dict[str, int]
    side_files: list[str]
    obstacle: str | None
    tensors: dict[str, TensorSummary] | None


def inspect(source: Source, *, list_tensors: bool) -> Inspection:
    checkpoint, tensors = source.checkpoint, source.checkpoint.tensors
    dtypes: Counter[str] = Counter()
    for tensor in tensors.values():
        dtypes[str(tensor.dtype)] += tensor.count
    files = sorted({item.file for tensor in tensors.values() for item in tensor.ranges()})
    listed = {name: TensorSummary(dtype=str(tensor.dtype), shape=[*tensor.shape]) for name, tensor in tensors.items()}
    family = checkpoint.config.get("model_type")
    return Inspection(
        source=source.folder.location,
        revision=source.folder.revision,
        format=source.format.name,
        family=str(family) if family else None,
        layers=stated_layer_count(checkpoint.config),
        parameters=dtypes.total(),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes=dict(dtypes.most_common()),
        tp=checkpoint.layout.tp,
        pp=checkpoint.layout.pp,
        tensor_count=len(tensors),
        files={file.location.removeprefix(f"{source.folder}/"): file.size for file in files},
        side_files=sorted(checkpoint.side_files),
        obstacle=checkpoint.obstacle,
        tensors=listed if list_tensors else None,
    )
