"""Write tensors over 2 GB into files over 4 GB, as meta and as mindspore, and read them with torch and MindSpore.

It needs 14 GB of disk and, for MindSpore's loader, 14 GB of memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import convert, measure

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 4000,  # so that MindSpore's slices end within rows
    "intermediate_size": 1000,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "torch_dtype": "float16",
}
VOCABULARIES = (28_000, 280_000)
COMPARE = """
import sys
from safetensors import safe_open
{load}
with safe_open(sys.argv[2], "np") as source:
    assert len(loaded) == len(source.keys())
    for name, own in zip(("model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"), {names}):
        assert (as_numpy(loaded[own]).view("u2") == source.get_tensor(name).view("u2")).all(), name
"""
IN_TORCH = COMPARE.format(
    load="import torch\nloaded, as_numpy = torch.load(sys.argv[1], weights_only=True), torch.Tensor.numpy",
    names=("tok_embeddings.weight", "output.weight", "norm.weight"),
)
IN_MINDSPORE = COMPARE.format(
    load="from mindspore import Tensor, load_checkpoint\n"
    "loaded, as_numpy = load_checkpoint(sys.argv[1], crc_check=True), Tensor.asnumpy",
    names=("model.tok_embeddings.embedding_weight", "lm_head.weight", "model.norm_out.weight"),
)


def check(folder: Path, vocab_size: int, mindspore_python: str) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": vocab_size}))
    measure(convert(folder, source := folder.with_name("hf"), "--fill random --validate none"))
    for to, file, python, script, options in [
        ("meta", "consolidated.00.pth", sys.executable, IN_TORCH, ""),
        ("mindspore", "model.ckpt", mindspore_python, IN_MINDSPORE, "--crc"),
    ]:
        peak = measure(convert(source, output := folder.with_name(to), f"--to {to} {options}")).peak_mb
        subprocess.run([python, "-c", script, output / file, source / "model.safetensors"], check=True)
        size = (output / file).stat().st_size
        print(f"{to}: a file of {size / 1e9:.2f} GB in {peak:.0f} MB of memory, and it loads", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindspore-python", default=".venv/oracles/mindspore/bin/python")
    parser.add_argument("--folder", help="a folder on the disk to use")
    args = parser.parse_args()
    for vocab_size in VOCABULARIES:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            (folder := Path(scratch, "config")).mkdir()
            check(folder, vocab_size, args.mindspore_python)


if __name__ == "__main__":
    main()
