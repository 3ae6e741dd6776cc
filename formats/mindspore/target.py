"""Plans a `.ckpt`, and the YAML config beside it."""

from ...containers import protobuf_ckpt, yaml_text
from ...families.common.hugging_face import by_name
from ...model import Checkpoint, Facts, Role
from ...transforms.precision import main_dtype
from .. import plain_llama
from ..base import Files, Output, TargetOptions
from ..files import side_files
from ..load_line import for_python
from . import model_yaml
from .names import COMPANIONS, EMBEDDING, FINAL_NORM, HAS_CRC, HEAD, LAYER_RULES, NAMING, TITLE, YAML, Tensors

FILE = "model.ckpt"


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    facts = checkpoint.known_model.facts
    biases = ("qkv_bias", "attention_bias")
    plain_llama.writable(checkpoint, TITLE, biases, scaling_fits=model_yaml.can_scale(facts))
    settings = model_yaml.write(facts, checkpoint.config, main_dtype(checkpoint.tensors.values()))
    tensors = _in_usual_order(by_name(checkpoint, NAMING).tensors, facts)
    groups: list[Files] = [
        {FILE: protobuf_ckpt.layout(tensors, with_crc=HAS_CRC in checkpoint.settings or bool(options.own.get("crc")))},
        {YAML.format(FILE): [yaml_text.render(settings)]},
        *side_files.plan(checkpoint, COMPANIONS.format(FILE) + "/"),
    ]
    weights, config = for_python(f"/{FILE}"), for_python(f"/{YAML.format(FILE)}")
    return Output(groups, f"MindFormers with load_checkpoint={weights} and the model section of {config}")


def _in_usual_order(tensors: Tensors, facts: Facts) -> Tensors:
    """That of MindFormers' own converter, so that the two files can be compared byte by byte."""
    names = [
        rule.name.format(layer=layer, parameter=parameter)
        for layer in range(facts.num_hidden_layers)
        for rule in LAYER_RULES
        for parameter in ("weight", "bias")
    ]
    return {name: tensors[name] for name in (EMBEDDING, *names, FINAL_NORM, HEAD) if name in tensors}
