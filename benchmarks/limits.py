"""Measures `inspect` on files past each limit, and on the headers of a trillion-parameter mixture of experts."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import bombs

LAYERS, EXPERTS, SHARDS = 61, 384, 163
READ_INDEX = (
    "import gc, sys; gc.set_threshold(200_000, 20, 100);"  # as the command does
    "from ckptflow.containers.dcp import dcp_reader; from ckptflow.storage import Folder, Storage;"
    "dcp_reader.DcpFolder(Folder(Storage(sys.argv[1]), sys.argv[1]))"
)


def write_bomb(folder: Path, limit: str, name: str) -> None:
    bombs.write(folder, bombs.BOMBS[limit][name]())


def expert_names() -> Iterator[str]:
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            for matrix in ("gate", "up", "down"):
                for part in ("weight", "weight_scale_inv"):
                    yield f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{part}"


def write_headers(folder: Path) -> None:
    names, weight_map, size = list(expert_names()), {}, 2048 * 7168
    for shard in range(SHARDS):
        own, file = names[shard::SHARDS], f"model-{shard + 1:05d}-of-{SHARDS:05d}.safetensors"
        header = {
            name: {"dtype": "U8", "shape": [2048, 7168], "data_offsets": [at * size, (at + 1) * size]}
            for at, name in enumerate(own)
        }
        bombs.write(folder, {file: (bombs.safetensors(header)["model.safetensors"], len(own) * size)})
        weight_map |= dict.fromkeys(own, file)
    bombs.write(
        folder, {"config.json": {"model_type": "any"}, "model.safetensors.index.json": {"weight_map": weight_map}}
    )


def write_index(folder: Path, tp: int) -> None:
    """As Megatron saves experts and three optimizer tensors for each, in torch's own classes."""
    import pickle

    import torch
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries, places, rows = {}, {}, 2048 // tp
    for state in ("", "optimizer.state.param.", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq."):
        for matrix, blocks in (("linear_fc1", 2 * tp), ("linear_fc2", tp)):
            key, chunks = f"{state}decoder.layers.mlp.experts.experts.{matrix}.weight", []
            for number in range(LAYERS * EXPERTS * blocks):
                offsets = torch.Size([*divmod(number // blocks, EXPERTS), number % blocks * rows, 0])
                chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size([1, 1, rows, 7168])))
                places[metadata.MetadataIndex(key, offsets)] = _StorageInfo(f"__{number % 8}_0.distcp", number, 1)
            shape = torch.Size([LAYERS, EXPERTS, blocks * rows, 7168])
            entries[key] = metadata.TensorStorageMetadata(metadata.TensorProperties(torch.bfloat16), shape, chunks)
    bombs.write(folder, {f"__{rank}_0.distcp": (1 << 30,) for rank in range(8)})
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=places)))


def measure(title: str, folder: Path, *arguments: str) -> None:
    """CPU time, which a busy machine changes least."""
    process = subprocess.Popen(
        [sys.executable, *arguments, folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds, code = usage.ru_utime + usage.ru_stime, os.waitstatus_to_exitcode(status)
    print(f"{title:45} {seconds:5.1f} s {usage.ru_maxrss / 1024:6.0f} MiB  exit {code}", flush=True)
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1, help="into how many parts the index cuts each expert")
    parser.add_argument("--only", default="", help="measure only the files with this in their name")
    options, inspect = parser.parse_args(), ("-m", "ckptflow", "inspect")
    # Another process makes the files, since a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as maker:
        folder = Path(scratch, "source")
        for limit, name in [(key, name) for key, named in bombs.BOMBS.items() for name in named]:
            if options.only in name:
                maker.submit(write_bomb, folder, limit, name).result()
                measure(name, folder, *inspect)
        if options.only in "large model":
            maker.submit(write_headers, folder).result()
            measure(f"{SHARDS} headers of {len(list(expert_names()))} tensors", folder, *inspect)
            maker.submit(write_index, folder, options.tp).result()
            size = (folder / ".metadata").stat().st_size
            measure(
                f".metadata of {LAYERS * EXPERTS * 12 * options.tp} chunks, {size / 1e6:.0f} MB",
                folder,
                "-c",
                READ_INDEX,
            )


if __name__ == "__main__":
    main()
