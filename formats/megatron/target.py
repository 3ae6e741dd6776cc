"""What writing has in common for both forms: checking the layout, placing tensors on stages, the load directory."""

from dataclasses import dataclass
from typing import Any

from ...containers.pickle_writer import Instance
from ...errors import BadInputError
from ...models import Architecture, Checkpoint, Layout
from ...models.families import portable_architecture
from ...models.precision import main_dtype
from ...tensors import Tensor, concatenate
from .. import side_files
from ..base import Files, Output
from ..partition import padded_vocab, stage_layers
from .args import Args, flag_warnings, load_flags, write_args
from .directory import CARRIED, RELEASE, TRACKER
from .names import EMBEDDING, HEAD, split_name


@dataclass(frozen=True)
class Stage:
    """The layers of one pipeline stage, and its whole tensors under their global names."""

    layers: range
    tensors: dict[str, Tensor]


class Target:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, ckpt_format: str) -> None:
        self.architecture = portable_architecture(checkpoint.config)
        self._checkpoint = checkpoint
        _check_tp(self.architecture, layout.tp)
        if odd := [name for name, tensor in checkpoint.tensors.items() if not tensor.dtype.is_plain_float]:
            raise BadInputError(f"{odd[0]} is {checkpoint.tensors[odd[0]].dtype}, and Megatron needs plain floats.")
        self.stages = _place(checkpoint, self.architecture, layout)
        self._args: Args = write_args(self.architecture, layout, main_dtype(checkpoint.tensors.values())) | {
            "ckpt_format": ckpt_format,
            "tokenizer_type": "HuggingFaceTokenizer" if side_files.has_tokenizer(checkpoint.side_files) else None,
            **checkpoint.settings,
        }
        if checkpoint.vocab_is_padded:
            self._args["vocab_size"] = None

    def common_state(self) -> dict[str, Any]:
        args = Instance("argparse.Namespace", self._args)
        return {"args": args, "checkpoint_version": 3.0, "iteration": 0, "num_floating_point_operations_so_far": 0}

    def output(self, iteration: list[Files]) -> Output:
        """The load directory around an iteration's files. As `release`, it needs no optimizer or RNG state."""
        groups = [{f"{RELEASE}/{name}": segments for name, segments in group.items()} for group in iteration]
        # A config that is derived from args adds nothing to them, and would hide what they leave open.
        groups += side_files.plan(self._checkpoint, f"{CARRIED}/", with_config=not self._checkpoint.config_is_derived)
        flags = ['--load "{destination}"', "--use-checkpoint-args", "--no-load-optim", "--no-load-rng"]
        flags += load_flags(self._args)
        if side_files.has_tokenizer(self._checkpoint.side_files):
            flags.append(f'--tokenizer-type HuggingFaceTokenizer --tokenizer-model "{{destination}}/{CARRIED}"')
        how_to_load = f"Megatron-LM with {' '.join(flags)}"
        return Output([*groups, {TRACKER: [RELEASE.encode()]}], how_to_load, flag_warnings(self._args))


def tp_obstacle(architecture: Architecture, tp: int) -> str | None:
    """What keeps Megatron from running the model on this many tensor-parallel ranks."""
    heads, groups = architecture.num_attention_heads, architecture.num_key_value_heads
    if heads % tp:
        return f"does not divide the {heads} attention heads"
    if groups % tp and tp % groups:
        return f"neither divides the {groups} key/value heads nor is a multiple of them"
    if (rows := (heads + 2 * groups) * architecture.head_dim) % tp:
        return f"does not divide the {rows} rows of the fused QKV matrix"
    if architecture.intermediate_size % tp:
        return f"does not divide the MLP's intermediate_size, {architecture.intermediate_size}"
    return None


def _check_tp(architecture: Architecture, tp: int) -> None:
    if obstacle := tp_obstacle(architecture, tp):
        allowed = [
            size for size in range(1, architecture.num_attention_heads + 1) if not tp_obstacle(architecture, size)
        ]
        raise BadInputError(f"TP {tp} {obstacle}. This model allows --tp {', '.join(map(str, allowed))}.")


def _place(checkpoint: Checkpoint, architecture: Architecture, layout: Layout) -> list[Stage]:
    stages = [Stage(layers, {}) for layers in stage_layers(architecture.num_hidden_layers, layout)]
    for name, tensor in checkpoint.tensors.items():
        layer, _ = split_name(name)
        if layer is None:
            stage = stages[0 if name == EMBEDDING else -1]
        else:
            stage = next(stage for stage in stages if layer in stage.layers)
        if name in (EMBEDDING, HEAD):
            spare_rows = padded_vocab(architecture.vocab_size, layout) - architecture.vocab_size
            tensor = concatenate([tensor, checkpoint.padding_for(name, tensor, spare_rows)])
        stage.tensors[name] = tensor
    return stages
