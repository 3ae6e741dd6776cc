"""Build MindFormers' model from the YAML beside a .ckpt, load the .ckpt strictly, and save the logits."""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DTYPE_FIELDS = ("compute_dtype", "param_init_type")
ON_CPU = {"fused_rms_norm": False, "use_rope_slice": True}  # the same arithmetic, without Ascend's kernels


def run(checkpoint: Path, ids: list[int]) -> np.ndarray:
    # Imported late: importing MindFormers creates a log folder in the working directory.
    import mindspore as ms
    from mindformers import MindFormerConfig
    from mindformers.models import build_network

    ms.set_context(mode=ms.PYNATIVE_MODE, device_target="CPU")
    stored = ms.load_checkpoint(str(checkpoint), crc_check=True)
    weights = {name: ms.Parameter(value.astype(ms.float32), name=name) for name, value in stored.items()}
    settings = MindFormerConfig(f"{checkpoint}.yaml").model
    settings.model_config.update(ON_CPU | dict.fromkeys(DTYPE_FIELDS, "float32"), seq_length=len(ids))
    model = build_network(settings).set_train(False)
    missing, spare = ms.load_param_into_net(model, weights, strict_load=True)
    if missing or spare:
        sys.exit(f"MindFormers did not load {checkpoint} cleanly: missing {missing[:5]}, spare {spare[:5]}")
    return model(ms.Tensor([ids], ms.int32))[0].asnumpy().reshape(len(ids), -1)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="NAME.ckpt, with NAME.ckpt.yaml beside it")
    parser.add_argument("--logits", required=True, help="gets one float32 tensor, logits[position, token]")
    parser.add_argument("--ids", default="5,9,17,4,33,21,8,12")
    args = parser.parse_args(argv)

    checkpoint = args.checkpoint.absolute()
    with contextlib.chdir(os.environ["LOCAL_DEFAULT_PATH"]), contextlib.redirect_stdout(sys.stderr):
        logits = run(checkpoint, [int(token) for token in args.ids.split(",")])
    save_file({"logits": np.ascontiguousarray(logits, np.float32)}, args.logits)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(GLOG_v="3", LOCAL_DEFAULT_PATH=scratch)
        for line in json.loads(Path(sys.argv[2]).read_text()) if sys.argv[1:2] == ["--batch"] else [sys.argv[1:]]:
            main(line)
