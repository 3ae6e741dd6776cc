"""`ckptflow inspect`."""

from pathlib import Path

from ..errors import human_size, some
from ..pipeline import inspection
from ..pipeline.job import find_cache_dir
from ..pipeline.source import open_source
from ..storage import Storage
from .terminal import human_count, print_rows


def inspect(
    source: str,
    /,
    *,
    config: str | None = None,
    tensors: bool = False,
    json: bool = False,
    cache_dir: Path | None = None,
) -> None:
    """Describe a checkpoint, reading only its headers.

    Parameters
    ----------
    source
        A local folder, hf://org/name@revision, or org/name on the Hub.
    config
        The model's config.json, for a source that lacks one.
    tensors
        List every tensor.
    json
        Print the description as one JSON object.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    found = inspection.inspect(open_source(Storage(find_cache_dir(cache_dir)), source, config), list_tensors=tensors)
    if json:
        print(found.model_dump_json(indent=2))
        return
    dtypes = ", ".join(f"{name} {human_count(count)}" for name, count in found.dtypes.items())
    rows = [
        ("Format", found.format),
        ("Family", found.family or "not stated"),
        ("Layers", str(found.layers or "not stated")),
        ("Parameters", f"{found.parameters:,} in {found.tensor_count} tensors ({dtypes})"),
        ("Layout", f"TP {found.tp}, PP {found.pp}"),
        ("Weights", f"{human_size(found.bytes)} in {some(found.files)}"),
        ("Side files", some(found.side_files, limit=12) or "none"),
    ]
    rows += [("Obstacle", found.obstacle)] if found.obstacle else []
    rows += [("Tensor", f"{name}  {tensor.dtype} {tensor.shape}") for name, tensor in (found.tensors or {}).items()]
    print_rows(found.source, rows)
