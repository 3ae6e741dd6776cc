"""Let Megatron-Bridge build a model from the args of a Megatron-LM checkpoint, and save its logits.

The argument is a JSON list of pairs, CHECKPOINT and LOGITS, which is replaced with their failures.
"""

import json
import sys
from functools import partial
from pathlib import Path

import cpu  # first: it prepares torch for Megatron
import oracle
import torch
from megatron.bridge.training.model_load_save import build_and_load_model, load_model_config
from safetensors.torch import save_file

IDS = [5, 9, 17, 4, 33, 21, 8, 12]


@torch.no_grad()
def save_logits(checkpoint: str, out: str) -> None:
    folder = str(oracle.locate(Path(checkpoint)))
    config, args = load_model_config(folder)
    args.tokenizer_type = "NullTokenizer"  # args cannot say where a folder's tokenizer will lie
    for name, value in oracle.PLAIN_KERNELS.items():
        if name != "bias_activation_fusion" or not args.bias_gelu_fusion:  # only that kernel is GELU's tanh form
            setattr(config, name, value)
    (model,) = build_and_load_model(folder, config, "gpt", args, use_cpu_init=True)
    oracle.refuse_holes([model])
    logits = model.eval()(torch.tensor([IDS]), torch.arange(len(IDS))[None], None)
    save_file({"logits": logits[0].contiguous()}, out)


def main(batch: Path) -> None:
    failures = {}
    for at, paths in enumerate(json.loads(batch.read_text())):
        try:
            cpu.run_ranks(partial(save_logits, *paths), 1, 1, 1, 1)
        except torch.multiprocessing.ProcessRaisedException as error:
            failures[at] = str(error)[-3000:]
    batch.write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[-1]))
