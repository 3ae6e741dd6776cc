"""The `bridge` format: a Megatron-Bridge directory, whose iterations describe their model in run_config.yaml."""

import re
from dataclasses import replace
from typing import Any

from ...containers import json_text, limits, yaml_text
from ...containers.torch import torch_layout
from ...containers.torch.pickle_reader import fields_of
from ...families.common.frameworks import TARGET, BridgeClasses, Fields
from ...families.common.registry import all_families
from ...model import Checkpoint, Role
from ...model.blocks.mlp import TANH_GELU
from ...storage import Folder, Storage
from ...tensors import DType, Zeros
from ..base import Files, Output, SourceOptions, Sureness, TargetOptions
from ..files import side_files
from ..files.carried import CARRIED
from ..load_line import for_python
from ..tokenizers import hf_tokenizer
from . import torch_dist
from .blocks.experts import has_mixed_layers
from .directory import FIRST, LATEST_STATE, TRACKER, TRAIN_STATE, iteration_folder
from .settings import args, providers
from .settings.saved import RUN_CONFIG
from .settings.stated_settings import SPEC_FIELDS, StatedSettings
from .target import Target

PACKAGE = "megatron.bridge"
PLAIN_CLASSES = r"(Bridge)?GPT(Model|Provider)"
PLAIN_BUILDER = ".GPTModelBuilder"
# What a model config keeps beside its `transformer`.
OUTER = (
    *("make_vocab_size_divisible_by", "position_embedding_type", "rope_scaling", "rope_scaling_factor", "rotary_base"),
    *("rotary_percent", "scatter_embedding_sequence_parallel", "seq_len_interpolation_factor", "seq_length"),
    *("share_embeddings_and_output_weights", "should_pad_vocab", "vocab_size", "hybrid_layer_pattern"),
    *SPEC_FIELDS,
)
ACTIVATIONS = {
    name: f"megatron.core.activations.{own}"
    for name, own in {TANH_GELU: "fast_gelu", "relu2": "squared_relu", "quick_gelu": "quick_gelu"}.items()
}
COUNTERS = ("step", "consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


def detect(folder: Folder) -> Sureness:
    """Recent versions of Megatron-LM write a file of the same name, for classes of their own."""
    iteration = iteration_folder(folder)
    if not (file := iteration.find(RUN_CONFIG)) or not torch_dist.is_present(iteration):
        return Sureness.NONE
    text = json_text.decode(limits.YAML.read(folder.storage, file.whole))
    return Sureness.of(PACKAGE in text or "megatron.training." not in text)


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    iteration = iteration_folder(folder)
    weights = torch_dist.DistWeights(iteration)
    saved = fields_of(weights.common.get("args"))
    return weights.described(folder, lambda: args.read(saved) if saved else _statement(iteration), options)


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    target = Target(checkpoint, options.layout)
    weights = torch_dist.plan(target, {"checkpoint_version": 3.0, "iteration": 0})
    warnings = providers.warnings(target)
    if releases := target.family.megatron.release:
        warnings += (f"Load this in {releases}.",)
    return replace(output(checkpoint, weights, run_config(target), options.storage), warnings=warnings)


def output(checkpoint: Checkpoint[Any], weights: list[Files], config: Fields, storage: Storage | None) -> Output:
    train_state = {name: Zeros(DType.I64, ()) for name in COUNTERS}
    train_state["floating_point_operations_so_far"] = Zeros(DType.F64, ())
    train_state |= {f"do_{phase}": Zeros(DType.BOOL, ()) for phase in ("train", "valid", "test")}

    iteration = weights + hf_tokenizer.copy(storage, checkpoint.side_files, "tokenizer/")
    iteration += [
        {RUN_CONFIG: [providers.render_yaml(config)]},
        {TRAIN_STATE: torch_layout.layout(train_state)},
    ]
    groups: list[Files] = [{f"{FIRST}/{name}": segments for name, segments in group.items()} for group in iteration]
    groups += side_files.plan(checkpoint, f"{CARRIED}/", with_config=bool(checkpoint.config))
    groups += [{LATEST_STATE: torch_layout.layout(train_state)}, {TRACKER: [b"0"]}]
    return Output(groups, f"Megatron-Bridge with checkpoint.pretrained_checkpoint={for_python()}")


def _statement(iteration: Folder) -> StatedSettings:
    file = iteration.require(RUN_CONFIG, "it describes the model")
    content = yaml_text.read(iteration.storage, file)
    fields = providers.section(content, "model", file)
    if isinstance(content["model"].get("transformer"), dict):
        fields = providers.section(content["model"], "transformer", file) | fields
    name, builder = str(fields.get(TARGET)), str(fields.get("_builder_", PLAIN_BUILDER))
    owners = _owners(name)
    if not builder.endswith(PLAIN_BUILDER) and not (owners and owners[0] and owners == _owners(builder)):
        name, owners = builder, []
    doubt = None if owners else f"{RUN_CONFIG} names the class {name}"
    return providers.read(RUN_CONFIG, fields, owners[0] if owners else None, doubt, "bridge")


def _owners(path: str) -> list[str | None]:
    """The family that a class of Bridge's is for. None leaves that to the settings."""
    if not path.startswith((f"{PACKAGE}.", "megatron.training.")):
        return []
    if re.match(PLAIN_CLASSES, name := path.rpartition(".")[2]):
        return [None]
    owners = [(each.megatron.own_classes, each.model_type) for each in all_families()]
    plain = [(each.megatron.plain_classes, None) for each in all_families()]
    return [owner for start, owner in (*owners, *plain) if start and re.match(start, name)]


def _model(target: Target) -> Fields:
    facts, classes = target.facts, target.family.megatron.bridge
    classes = classes if isinstance(classes, BridgeClasses) else classes(facts)
    fields = {"vocab_size": facts.vocab_size, "should_pad_vocab": True} | providers.write(target, ACTIVATIONS, "bridge")
    if has_mixed_layers(facts) and not classes.builder:  # a builder chooses that spec by itself
        fields.setdefault("transformer_layer_spec", providers.MIXED_LAYERS)
    if classes.builder:
        outer = {name: fields.pop(name) for name in (*OUTER, *classes.outer) if name in fields}
        fields["activation_func"] = fields["activation_func"].path.rpartition(".")[2]
        inner = fields | {TARGET: f"{PACKAGE}.models.{classes.transformer}"}
        fields = outer | {"transformer": inner, "_builder_": f"{PACKAGE}.models.{classes.builder}"}
    return fields | {TARGET: f"{PACKAGE}.models.{classes.model}"}


def run_config(target: Target) -> Fields:
    # Bridge takes an empty path for the iteration's own tokenizer folder.
    own_files = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": {TARGET: "pathlib.Path"}}
    has_tokenizer = side_files.has_hugging_face_tokenizer(target.checkpoint.side_files)
    words = own_files if has_tokenizer else {"tokenizer_type": "NullTokenizer", "vocab_size": target.facts.vocab_size}
    saving = {"ckpt_format": "torch_dist", "save_optim": False, "save_rng": False, "fully_parallel_save": True}
    return {
        TARGET: f"{PACKAGE}.training.config.ConfigContainer",
        "model": _model(target),
        "tokenizer": {TARGET: f"{PACKAGE}.training.tokenizers.config.TokenizerConfig", **words},
        "checkpoint": {TARGET: f"{PACKAGE}.training.config.CheckpointConfig", **saving},
    }
