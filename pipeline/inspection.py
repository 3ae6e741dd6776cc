"""Describes a checkpoint from its headers alone."""

from pydantic import BaseModel

from ..models.layer_config import stated_layer_count
from ..models.precision import parameters_by_dtype
from ..tensors import Tensor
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
    dtypes = parameters_by_dtype(tensors.values())
    family = checkpoint.config.get("model_type")
    return Inspection(
        source=source.folder.location,
        revision=source.folder.revision,
        format=source.format.name,
        family=str(family) if family else None,
        layers=stated_layer_count(checkpoint.config),
        parameters=dtypes.total(),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes={str(dtype): count for dtype, count in dtypes.most_common()},
        tp=checkpoint.layout.tp,
        pp=checkpoint.layout.pp,
        tensor_count=len(tensors),
        files={source.folder.path_of(file): file.size for file in sorted(checkpoint.weight_files())},
        side_files=sorted(checkpoint.side_files),
        obstacle=checkpoint.obstacle,
        tensors=_summaries(tensors) if list_tensors else None,
    )


def _summaries(tensors: dict[str, Tensor]) -> dict[str, TensorSummary]:
    return {name: TensorSummary(dtype=str(tensor.dtype), shape=[*tensor.shape]) for name, tensor in tensors.items()}
