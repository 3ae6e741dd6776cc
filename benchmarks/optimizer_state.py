"""Makes a Megatron-LM run at TP 2 and DP 2 of a torch_dist checkpoint, by adding `dp_reshardable` optimizer state.

The arguments are that checkpoint, and the same model as rank files, which give each rank's slices.
"""

import io
import pickle
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as index
from torch.distributed.checkpoint.filesystem import _StorageInfo

RANKS = 2  # of TP, and of DP
LAYER = (
    *("self_attention.linear_proj.weight", "self_attention.linear_qkv.layer_norm_weight"),
    *("self_attention.linear_qkv.weight", "mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc1.weight"),
    "mlp.linear_fc2.weight",
)


def main(checkpoint: Path, rank_files: Path) -> None:
    folder = (checkpoint / "release").rename(checkpoint / "iter_0000001")
    (checkpoint / "latest_checkpointed_iteration.txt").write_text("1")
    listed = pickle.loads((folder / ".metadata").read_bytes())
    common = torch.load(folder / "common.pt", weights_only=False)

    def append(file: str, name: index.MetadataIndex, item: Any) -> None:
        torch.save(item, content := io.BytesIO())
        with (folder / file).open("ab") as stream:
            listed.storage_data[name] = _StorageInfo(file, stream.tell(), stream.write(content.getbuffer()))

    names = [f"decoder.layers.{layer}.{name}" for layer in range(common["args"].num_layers) for name in LAYER]
    names = ["embedding.word_embeddings.weight", *names, "decoder.final_layernorm.weight", "output_layer.weight"]
    for rank in range(RANKS):
        saved = torch.load(rank_files / f"release/mp_rank_{rank:02}/model_optim_rng.pt", weights_only=False, mmap=True)
        weights = [saved["model"][name].flatten() for name in reversed(names)]  # each a multiple of 64, so without gaps
        prefix, total = f"optimizer.distributed.dp_group_idx_{rank}.", sum(map(len, weights))
        listed.state_dict_metadata[key := f"{prefix}optimizer/shard_0_1"] = index.BytesStorageMetadata()
        append(f"__{rank}_4.distcp", index.MetadataIndex(key), [{"param_groups": [{"step": 1}]}])
        for kind, scale in {"param": 1, "exp_avg": 1e-2, "exp_avg_sq": 1e-4}.items():
            key, start = f"{prefix}gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.{kind}", 0
            entry = index.TensorStorageMetadata(index.TensorProperties(torch.float32), torch.Size([total]), [])
            listed.state_dict_metadata[key] = entry
            for weight in weights:
                for first, last in pairwise(sorted({0, min(max(total // RANKS - start, 0), len(weight)), len(weight)})):
                    entry.chunks.append(
                        index.ChunkStorageMetadata(torch.Size([start + first]), torch.Size([last - first]))
                    )
                    file = f"__{rank + RANKS * (start + first >= total // RANKS)}_4.distcp"
                    append(file, index.MetadataIndex(key, [start + first]), weight[first:last].float() * scale)
                start += len(weight)
    vars(common["args"]).update(consumed_train_samples=8, use_distributed_optimizer=True, no_save_optim=False)
    common |= {"iteration": 1, "opt_param_scheduler": {"num_steps": 8}}
    torch.save(common | {"optimizer": {"param_state_sharding_type": "dp_reshardable"}}, folder / "common.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(listed))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
