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


def gguf(source: str, output: str, kind: str) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  # it teaches NumPy bfloat16
    from safetensors import safe_open

    Path(output).mkdir()
    writer, wanted = gguf.GGUFWriter(Path(output, "model.gguf"), "llama"), gguf.GGMLQuantizationType[kind]
    with safe_open(Path(source, WEIGHTS), "numpy") as weights:
        for name in weights.offset_keys():
            values = weights.get_tensor(name).astype("float32")
            own = wanted if values.ndim > 1 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def torch(source: str, output: str, scheme: str) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(Path(source, WEIGHTS))
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        height, width = (128, 128) if scheme == "fp8" else (1, columns)
        blocks = tensors[name].float().view(rows // height, height, columns // width, width)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = blocks.div_(scale).clamp_(-448, 448).to(torch.float8_e4m3fn).view(rows, columns)
        tensors[f"{name}_scale"] = scale[:, 0, :, 0].contiguous()
    Path(output).mkdir()
    save_file(tensors, Path(output, WEIGHTS))


def zero_to_fp32(source: str, output: str) -> None:
    """In bfloat16, so that it writes as many bytes."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    from safetensors.torch import save_file

    lazy = get_fp32_state_dict_from_zero_checkpoint(source, lazy_mode=True)
    Path(output).mkdir()
    save_file({name: tensor.contiguous().bfloat16() for name, tensor in lazy.items()}, Path(output, WEIGHTS))


def dcp_to_torch_save(source: str, output: str) -> None:
    from torch.distributed.checkpoint import format_utils

    Path(output).mkdir()
    format_utils.dcp_to_torch_save(source, Path(output, "model.pt"))


def s3fs(source: str, output: str, scratch: str) -> None:
    from s3fs import S3FileSystem

    bucket = S3FileSystem()
    bucket.get(source, scratch, recursive=True)
    bucket.put(scratch, output, recursive=True)
    for path in Path(scratch).iterdir():  # so that the final sync has none of it to write
        path.unlink()


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (transformers, safetensors, distributed_checkpoint, gguf, torch, s3fs)}
    peers |= {peer.__name__: peer for peer in (zero_to_fp32, dcp_to_torch_save)}
    peers[sys.argv[1]](*sys.argv[2:])
