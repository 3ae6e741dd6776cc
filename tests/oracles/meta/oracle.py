"""Load consolidated.NN.pth in Meta's reference Llama, one process per file, strictly; save its logits."""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from fairscale.nn.model_parallel.initialize import initialize_model_parallel
from fairscale.nn.model_parallel.layers import ParallelEmbedding
from llama_models.checkpoint import maybe_reshard_state_dict
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.model import Transformer
from safetensors.torch import save_file


def load(files: list[Path], length: int) -> Transformer:
    """Build this rank's part of the model in float32 and fill it from this rank's file."""
    params = json.loads((files[0].parent / "params.json").read_text())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weights = maybe_reshard_state_dict(files, n_kv_heads=params.get("n_kv_heads") or params["n_heads"])
    torch.set_default_dtype(torch.float32)  # the loader switches it to bfloat16

    # Llama 2 is the same network, apart from the four things done under this flag.
    llama2 = params.get("vocab_size", -1) == -1 or weights["tok_embeddings.weight"].shape[1] != params["dim"]
    if llama2:
        params["vocab_size"] = len(weights["output.weight"]) * len(files)
        params.setdefault("rope_theta", 10000.0)
        weights.pop("rope.freqs", None)
    model = Transformer(ModelArgs(**{**params, "max_batch_size": 1, "max_seq_len": length}))
    if llama2:
        model.tok_embeddings = ParallelEmbedding(params["vocab_size"], params["dim"])
    model.load_state_dict(weights, strict=True)
    return model.eval()


def run_rank(rank: int, files: list[Path], ids: list[int], out: str, rendezvous: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=len(files))
    initialize_model_parallel(len(files))
    logits = load(files, len(ids))(torch.tensor([ids]), 0)[0]
    if rank == 0:
        save_file({"logits": logits.contiguous()}, out)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with params.json and consolidated.NN.pth")
    parser.add_argument("--logits", required=True, help="gets one float32 tensor, logits[position, token]")
    parser.add_argument("--ids", default="5,9,17,4,33,21,8,12")
    args = parser.parse_args(argv)

    files = sorted(args.checkpoint.glob("*.pth"))
    if not files:
        sys.exit(f"no .pth file in {args.checkpoint}")
    ids = [int(token) for token in args.ids.split(",")]
    with tempfile.TemporaryDirectory() as scratch:
        work = (files, ids, args.logits, Path(scratch, "rendezvous").as_uri())
        torch.multiprocessing.start_processes(run_rank, work, nprocs=len(files), start_method="fork")


if __name__ == "__main__":
    for line in json.loads(Path(sys.argv[2]).read_text()) if sys.argv[1:2] == ["--batch"] else [sys.argv[1:]]:
        main(line)
