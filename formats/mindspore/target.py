"""Plans a `.ckpt`, and the YAML config beside it."""

from ...containers import protobuf_ckpt, yaml_text
from ...model import Architecture, Checkpoint
from ...model.families import portable_architecture
from ...transforms.precision import main_dtype
from .. import plain_llama
from ..base import Files, Output, TargetOptions
from ..files import side_files
from ..load_line import for_python
from . import model_yaml
from .names import COMPANIONS, EMBEDDING, FINAL_NORM, HAS_CRC, HEAD, LAYER_RULES, TITLE, YAML, Tensors

FILE = "model.ckpt"


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    architecture = portable_architecture(checkpoint.config)
    biases = ("qkv_bias", "attention_bias")
    plain_llama.writable(checkpoint, TITLE, biases, scaling_fits=model_yaml.can_scale(architecture))
    settings = model_yaml.write(architecture, checkpoint.config, main_dtype(checkpoint.tensors.values()))
    tensors = _in_usual_order(checkpoint.tensors, architecture)
    groups: list[Files] = [
        {FILE: protobuf_ckpt.layout(tensors, with_crc=HAS_CRC in checkpoint.settings)},
        {YAML.format(FILE): [yaml_text.render(settings)]},
        *side_files.plan(checkpoint, COMPANIONS.format(FILE) + "/"),
    ]
    weights, config = for_python(f"/{FILE}"), for_python(f"/{YAML.format(FILE)}")
    return Output(groups, f"MindFormers with load_checkpoint={weights} and the model section of {config}")


def _in_usual_order(tensors: Tensors, architecture: Architecture) -> Tensors:
    """That of MindFormers' own converter, so that the two files can be compared byte by byte."""
    names = [
        rule.name.format(layer=layer, parameter=parameter)
        for layer in range(architecture.num_hidden_layers)
        for rule in LAYER_RULES
        for parameter in ("weight", "bias")
    ]
    return {name: tensors[name] for name in (EMBEDDING, *names, FINAL_NORM, HEAD) if name in tensors}
