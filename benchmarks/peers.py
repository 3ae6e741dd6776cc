"""What people run in place of ckptflow. Each imports only what it needs, since its start-up is timed too."""

import sys
from pathlib import Path

WEIGHTS = "model.safetensors"


def transformers(source: str, output: str) -> None:
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, dtype="auto").save_pretrained(output)


def safetensors(source: str, output: str, layers: str) -> None:
    from safetensors.torch import load_file, save_file

    def is_kept(name: str) -> bool:
        return ".layers." not in name or int(name.split(".")[2]) < int(layers)

    Path(output).mkdir()
    kept = {name: tensor for name, tensor in load_file(Path(source, WEIGHTS)).items() if is_kept(name)}
    save_file(kept, Path(output, WEIGHTS))


def distributed_checkpoint(source: str, output: str) -> None:
    from safetensors.torch import load_file
    from torch.distributed.checkpoint import save

    save(load_file(Path(source, WEIGHTS)), checkpoint_id=output, no_dist=True)


def s3fs(source: str, output: str, scratch: str) -> None:
    from s3fs import S3FileSystem

    bucket = S3FileSystem()
    bucket.get(source, scratch, recursive=True)
    bucket.put(scratch, output, recursive=True)
    for path in Path(scratch).iterdir():  # so that the final sync has none of it to write
        path.unlink()


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (transformers, safetensors, distributed_checkpoint, s3fs)}
    peers[sys.argv[1]](*sys.argv[2:])
