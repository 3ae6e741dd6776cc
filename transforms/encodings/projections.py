"""Which of a Hugging Face model's tensors are the projections of attention and of MLPs, in any architecture."""

import re
from dataclasses import replace

from ...families.common.hugging_face import HUGGING_FACE, respelled
from ...families.common.registry import known_model
from ...model import Checkpoint, Config
from ...model.tensor_names import TOWER, natural_order
from ...tensors import Tensor
from ...tensors.operations.stacked import entries

ATTENTION = (
    r"(self_attn|attn|(self_)?attention|linear_attn)\."
    r"((q|k|v|o|out|qkv|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|in_proj_(qkvz?|z)|query_key_value|dense|W_pack)"
)
MLP = r"(mlp|feed_forward|\w*experts?(\.\d+)?|shared_mlp)\.((gate|up|down|gate_up)_proj|w[123]|fc[12]|dense_\w+_to_\w+)"
MIXER = r"mixer\.(q|k|v|o|up|down)_proj"
PROJECTION = re.compile(rf".*\.\d+\.(.*\.)?({ATTENTION}|{MLP}|{MIXER})\.weight")
# transformers splits Sarvam's as it loads it, and loses the scales.
SPLIT = re.compile(r"(model\.layers\.\d+)\.attention\.query_key_value\.weight")
STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj")
TABLE = re.compile(r"(embed_tokens|(?<!patch_)embeddings?|embed_in|wte|wpe)\.weight$")
HEAD = "lm_head"
USUAL_PLACES = (HEAD, "model.layers.", "mtp.")  # where transformers renames no linear module of a known family


def is_projection(name: str, tensor: Tensor) -> bool:
    is_matrix = len(tensor.shape) == 2 and tensor.count > 0 and tensor.dtype.is_plain_float
    return is_matrix and bool(PROJECTION.fullmatch(name)) and not (TOWER.search(name) or SPLIT.fullmatch(name))


def other_modules(checkpoint: Checkpoint) -> list[str]:
    """All that a loader may take for linear. It looks for a tied head too, although that is not stored."""
    matrices = (
        name for name, own in checkpoint.tensors.items() if len(own.shape) == 2 and not is_projection(name, own)
    )
    found = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight") and not TABLE.search(name)}
    layers = (match[1] for match in map(SPLIT.fullmatch, checkpoint.tensors) if match)
    found |= {f"{layer}.self_attn.{part}_proj" for layer in layers for part in "qkv"}
    return sorted({HEAD, *found, *stacked_experts(checkpoint)}, key=natural_order)


def with_loaded_names(modules: list[str], config: Config) -> list[str]:
    """Also as transformers calls them in memory. It would give any that it does not find here a random scale."""
    if modules == [HEAD] or (known_model(config) and all(name.startswith(USUAL_PLACES) for name in modules)):
        return modules
    from ..in_transformers import loaded_names  # it imports torch and transformers

    loaded = loaded_names.load(config)
    renamed = (own for name in modules if loaded and (own := loaded.name_of(f"{name}.weight")))
    return sorted({*modules, *(name.removesuffix(".weight") for name in renamed)}, key=natural_order)


def stacked_experts(checkpoint: Checkpoint) -> list[str]:
    return [*dict.fromkeys(match[1] for match in map(STACKED.fullmatch, checkpoint.tensors) if match)]


def with_experts_apart(checkpoint: Checkpoint) -> Checkpoint:
    """Each as matrices of its own, where transformers loads them so."""
    if stacked_experts(checkpoint) and (model := known_model(checkpoint.config)):
        checkpoint = replace(checkpoint, tensors=respelled(checkpoint.tensors, HUGGING_FACE, model))
    if not (modules := stacked_experts(checkpoint)):
        return checkpoint
    from ..in_transformers import loaded_names  # it imports torch and transformers

    loaded = loaded_names.load(checkpoint.config)
    target = loaded and loaded.name_of(f"{modules[0]}.0.down_proj.weight")
    if not (loaded and target):
        return checkpoint
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if (match := STACKED.fullmatch(name)) and len(tensor.shape) == 3:
            parts = match[2].split("_")
            for number, expert in enumerate(entries(tensor)):
                for part, matrix in zip(parts, expert.split(0, len(parts)), strict=True):
                    tensors[f"{match[1]}.{number}.{part}_proj.weight"] = matrix
        else:
            tensors[name] = tensor
    return replace(checkpoint, tensors=tensors)
