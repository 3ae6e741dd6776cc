"""The `bridge` format: a Megatron-Bridge directory, whose iterations describe their model in run_config.yaml."""

import re
from dataclasses import replace

from ...containers import json_text, limits, yaml_text
from ...containers.torch import torch_layout
from ...containers.torch.pickle_reader import fields_of
from ...model import Checkpoint
from ...model.architecture import TANH_GELU
from ...storage import Folder
from ...tensors import DType, Zeros
from ..base import Files, Output, SourceOptions, TargetOptions
from ..files import side_files
from ..files.carried import CARRIED
from ..load_line import for_python
from ..settings import typed
from ..tokenizers import hf_tokenizer
from . import core, torch_dist
from .core import Fields
from .directory import FIRST, LATEST_STATE, TRACKER, TRAIN_STATE, iteration_folder
from .settings import args, providers
from .settings.providers import TARGET, Symbol
from .settings.stated_settings import StatedSettings
from .target import Target

RUN_CONFIG = "run_config.yaml"
PACKAGE = "megatron.bridge"
PROVIDERS = {
    "gemma": "gemma.gemma_provider.GemmaModelProvider",
    "gemma2": "gemma.gemma2_provider.Gemma2ModelProvider",
    "gemma3_text": "gemma.gemma3_provider.Gemma3ModelProvider",
    "deepseek_v3": "mla_provider.MLAModelProvider",
}
PLAIN_PROVIDER = "gpt_provider.GPTModelProvider"
# How the name of a class starts, and the family that it is for. None leaves that to the settings.
CLASSES = {
    r"(Code)?Gemma(?=Model)": "gemma",
    r"Gemma2(?=Model)": "gemma2",
    r"Gemma3(?=Model)": "gemma3_text",
    r"Mistral": "mistral",
    r"(Bridge)?GPT(Model|Provider)|MLAModel|(Code)?Llama(2|3\d?)?Model|Qwen(25?|3|3MoE)Model|Nemotron[34]?Model": None,
    r"DeepSeek|Moonlight|KimiK2": None,
}
ACTIVATIONS = {TANH_GELU: "megatron.core.activations.fast_gelu", "relu2": "megatron.core.activations.squared_relu"}
RELEASES = {
    "gemma2": "Bridge 0.6: earlier releases slide Gemma 2's window in the other layers, and later ones lack the family",
    "gemma3_text": "Bridge 0.4 or later: earlier releases take Gemma 3's window for one token more",
}
COUNTERS = ("step", "consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


def detect(folder: Folder) -> bool:
    """Recent versions of Megatron-LM write a file of the same name, for classes of their own."""
    iteration = iteration_folder(folder)
    if not (file := iteration.find(RUN_CONFIG)) or not torch_dist.is_present(iteration):
        return False
    text = json_text.decode(limits.YAML.read(folder.storage, file.whole))
    return PACKAGE in text or "megatron.training." not in text


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    iteration = iteration_folder(folder)
    weights = torch_dist.DistWeights(iteration)
    saved = fields_of(weights.common.get("args"))
    return weights.described(folder, lambda: args.read(saved) if saved else _statement(iteration), options)


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    target = Target(checkpoint, options.layout)
    train_state = {name: Zeros(DType.I64, ()) for name in COUNTERS}
    train_state["floating_point_operations_so_far"] = Zeros(DType.F64, ())
    train_state |= {f"do_{phase}": Zeros(DType.BOOL, ()) for phase in ("train", "valid", "test")}

    iteration = torch_dist.plan(target, {"checkpoint_version": 3.0, "iteration": 0})
    iteration += hf_tokenizer.copy(options.storage, checkpoint.side_files, "tokenizer/")
    iteration += [
        {RUN_CONFIG: [providers.render_yaml(_run_config(target))]},
        {TRAIN_STATE: torch_layout.layout(train_state)},
    ]
    groups: list[Files] = [{f"{FIRST}/{name}": segments for name, segments in group.items()} for group in iteration]
    groups += side_files.plan(checkpoint, f"{CARRIED}/")
    groups += [{LATEST_STATE: torch_layout.layout(train_state)}, {TRACKER: [b"0"]}]
    how_to_load = f"Megatron-Bridge with checkpoint.pretrained_checkpoint={for_python()}"
    warnings = providers.warnings(target)
    if target.architecture.sliding_window and (releases := RELEASES.get(target.architecture.model_type)):
        warnings += (f"Load this in {releases}.",)
    return Output(groups, how_to_load, warnings)


def _statement(iteration: Folder) -> StatedSettings:
    file = iteration.require(RUN_CONFIG, "it describes the model")
    content = yaml_text.read(iteration.storage, file)
    fields = providers.section(content, "model", file)
    if isinstance(content["model"].get("transformer"), dict):
        fields = providers.section(content["model"], "transformer", file) | fields
    name = str(fields.get(TARGET))
    is_own = name.startswith(("megatron.bridge.", "megatron.training."))
    found = [family for start, family in CLASSES.items() if is_own and re.match(start, name.rpartition(".")[2])]
    if not (builder := str(fields.get("_builder_", ".GPTModelBuilder"))).endswith(".GPTModelBuilder"):
        name, found = builder, []
    doubt = None if found else f"{RUN_CONFIG} names the class {name}"
    statement = providers.read(RUN_CONFIG, fields, found[0] if found else None, doubt)
    return _with_gemma3_window(statement) if statement.family == "gemma3_text" else statement


def _with_gemma3_window(statement: StatedSettings) -> StatedSettings:
    """Up to 0.3.1 Bridge saw one token more. No version is recorded, so a config may say that."""
    if not (stored := typed(statement.fields, "window_size", int)):
        return statement
    facts = statement.facts | {"sliding_window": stored}
    return replace(statement, facts=facts, alternatives={"sliding_window": stored + 1}, guesses=())


def _run_config(target: Target) -> Fields:
    architecture = target.architecture
    model = providers.write(target, ACTIVATIONS) | {"vocab_size": architecture.vocab_size, "should_pad_vocab": True}
    model[TARGET] = f"{PACKAGE}.models.{PROVIDERS.get(architecture.model_type, PLAIN_PROVIDER)}"
    if architecture.model_type == "gemma3_text":  # its embedding is built from vocab_size as it stands
        rows = architecture.vocab_size + -architecture.vocab_size % target.layout.tp
        model |= {"vocab_size": rows, "should_pad_vocab": False, "window_size": model["window_size"] + 1}
    if architecture.model_type == "gemma2":
        providers.window_period(architecture, [2])
    if core.has_mixed_layers(architecture):
        model["transformer_layer_spec"] = Symbol(providers.MIXED_LAYERS, {"use_transformer_engine": True})
    # Bridge takes an empty path for the iteration's own tokenizer folder.
    own_files = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": {TARGET: "pathlib.Path"}}
    has_tokenizer = side_files.has_hugging_face_tokenizer(target.checkpoint.side_files)
    words = own_files if has_tokenizer else {"tokenizer_type": "NullTokenizer", "vocab_size": architecture.vocab_size}
    saving = {"ckpt_format": "torch_dist", "save_optim": False, "save_rng": False, "fully_parallel_save": True}
    return {
        TARGET: f"{PACKAGE}.training.config.ConfigContainer",
        "model": model,
        "tokenizer": {TARGET: f"{PACKAGE}.training.tokenizers.config.TokenizerConfig", **words},
        "checkpoint": {TARGET: f"{PACKAGE}.training.config.CheckpointConfig", **saving},
    }
