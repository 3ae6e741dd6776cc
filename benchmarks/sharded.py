"""Writes the checkpoints of training runs that the benchmarks export, with torch and none of ckptflow's code.

All ranks are written by one process. Adam's moments, which nobody reads, are left out or are holes in the files.
"""

import io
import json
import math
import pickle
import sys
from pathlib import Path

import torch
from synthetic import WIDE, entries
from torch.distributed.checkpoint import metadata as index
from torch.distributed.checkpoint.filesystem import _StorageInfo

POOL = torch.randn(1 << 24) * 0.02
KINDS = (("", "model"), ("bf16_", "optim"))
MOST_DISTINCT = 8  # beyond so many ranks, files of equal sizes are links to one

Shapes = dict[str, torch.Size]


def values(count: int, dtype: torch.dtype) -> torch.Tensor:
    return POOL[:count].to(dtype).repeat(-(-count // len(POOL)))[:count].clone()


def zero3(folder: Path, shapes: Shapes, ranks: int) -> None:
    (step := folder / "global_step1").mkdir()
    (folder / "latest").write_text(step.name)
    count = sum(-(-shape.numel() // ranks) for shape in shapes.values())
    model = {"module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}, "param_shapes": [shapes]}
    model |= {"buffer_names": [], "shared_params": {}, "dp_world_size": ranks, "global_steps": 1}
    for rank in range(ranks):
        paths = [step / f"{name}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for name, kind in KINDS]
        if rank >= MOST_DISTINCT:
            for path in paths:
                path.hardlink_to(path.with_name(path.name.replace(f"rank_{rank}_", "rank_1_")))
            continue
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [values(count, torch.float32)]}
        state["optimizer_state_dict"] = {"state": {0: {"step": torch.tensor(1.0)}}}
        torch.save(model, paths[0])
        torch.save({"optimizer_state_dict": state}, paths[1])


def fsdp2(folder: Path, shapes: Shapes, ranks: int, *, moments: tuple[str, ...] = ()) -> None:
    paths = {f"model.{name}": ("model", name) for name in shapes}
    paths |= {f"optim.state.{name}.{own}": ("optim", "state", name, own) for name in shapes for own in moments}
    whole = {key: shapes[path[1] if len(path) == 2 else path[2]] for key, path in paths.items()}
    kind = index.TensorProperties(torch.bfloat16)
    listed = {key: index.TensorStorageMetadata(kind, shape, []) for key, shape in whole.items()}
    places, written = {}, dict[tuple[int, ...], tuple[Path, list[int]]]()
    for rank in range(ranks):
        chunks = {key: _chunk(shape, rank, ranks) for key, shape in whole.items()}
        rows, path = tuple(chunk.sizes[0] for chunk in chunks.values()), folder / f"__{rank}_0.distcp"
        if ranks > MOST_DISTINCT and rows in written:
            path.hardlink_to(written[rows][0])
        else:
            written[rows] = path, _write_items(path, chunks)
        offset = 0
        for (key, chunk), size in zip(chunks.items(), written[rows][1], strict=True):
            listed[key].chunks.append(chunk)
            # As after gathering, each rank has strings and shapes of its own.
            name = index.MetadataIndex(key.encode().decode(), torch.Size(list(chunk.offsets)), rank)
            places[name], offset = _StorageInfo(path.name, offset, size), offset + size
    (folder / ".metadata").write_bytes(pickle.dumps(index.Metadata(listed, paths, places)))


def _chunk(shape: torch.Size, rank: int, ranks: int) -> index.ChunkStorageMetadata:
    share = -(-shape[0] // ranks)
    start, stop = (min(shape[0], share * edge) for edge in (rank, rank + 1))
    return index.ChunkStorageMetadata(
        torch.Size([start, *[0] * len(shape[1:])]), torch.Size([stop - start, *shape[1:]])
    )


def _write_items(path: Path, chunks: dict[str, index.ChunkStorageMetadata]) -> list[int]:
    sizes = []
    with path.open("wb") as stream:
        for key, chunk in chunks.items():
            if key.startswith("model."):
                torch.save(values(math.prod(chunk.sizes), torch.bfloat16).view(chunk.sizes), item := io.BytesIO())
                sizes.append(stream.write(item.getbuffer()))
            else:
                sizes.append(2 * math.prod(chunk.sizes) + 1577)
        stream.truncate(sum(sizes))
    return sizes


def main(folder: str, kind: str, layers: str, ranks: str) -> None:
    config = WIDE | {"num_hidden_layers": int(layers)}
    Path(folder).mkdir(parents=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    shapes = {entry.name: torch.Size(entry.shape) for entry in entries(config)}
    if kind == "zero3":
        zero3(Path(folder), shapes, int(ranks))
    else:
        fsdp2(Path(folder), shapes, int(ranks), moments=("exp_avg", "exp_avg_sq") if kind == "fsdp2-adam" else ())


if __name__ == "__main__":
    main(*sys.argv[1:])
