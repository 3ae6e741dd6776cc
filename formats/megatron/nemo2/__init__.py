"""The `nemo2` format: `weights/`, a torch_dist checkpoint, and `context/`, from which NeMo builds the model."""

import re
from dataclasses import replace

from ....containers import json_text, yaml_text
from ....errors import BadInputError, some
from ....hazards import Hazard
from ....model import Architecture, Checkpoint
from ....model.architecture import TANH_GELU
from ....model.families import FAMILIES
from ....storage import Folder
from ....tensors import whole_file
from ...base import Files, Output, SourceOptions, TargetOptions
from ...files import side_files
from ...files.carried import CARRIED
from ...load_line import for_python
from ...parallel_sizes import allowed_sizes
from ...tokenizers import hf_tokenizer
from .. import core, torch_dist
from ..core import Fields
from ..settings import providers
from ..settings.providers import TARGET, Symbol
from ..settings.stated_settings import StatedSettings
from ..target import Target
from . import class_defaults, fiddle
from .fiddle import ConfigCall

CONTEXT, WEIGHTS = "context", "weights"
GRAPH, LISTING = "io.json", "model.yaml"
TOKENIZER, ARTIFACTS = "nemo_tokenizer", "artifacts"
MODELS = "nemo.collections.llm.gpt.model."
# Each family's module, model class and config class. A size in a class's name only sets defaults.
CLASSES = {
    "llama": ("llama", "LlamaModel", "LlamaConfig"),
    "mistral": ("mistral", "MistralModel", "MistralConfig7B"),
    "qwen2": ("qwen2", "Qwen2Model", "Qwen2Config"),
    "qwen3": ("qwen3", "Qwen3Model", "Qwen3Config"),
    "phi3": ("phi3mini", "Phi3Model", "Phi3ConfigMini"),
    "nemotron": ("nemotron", "NemotronModel", "Nemotron3Config4B"),
    "gpt2": ("base", "GPTModel", "GPTConfig"),
    "gemma": ("gemma", "GemmaModel", "GemmaConfig2B"),
    "gemma2": ("gemma2", "Gemma2Model", "Gemma2Config"),
    "gemma3_text": ("gemma3", "Gemma3Model", "Gemma3Config1B"),
    "mixtral": ("mixtral", "MixtralModel", "MixtralConfig8x7B"),
    "qwen3_moe": ("qwen3", "Qwen3Model", "Qwen3MoEConfig"),
    "deepseek_v3": ("deepseek", "DeepSeekModel", "DeepSeekV3Config"),
    "chatglm": ("chatglm", "ChatGLMModel", "ChatGLM2Config6B"),
    "baichuan": ("baichuan", "Baichuan2Model", "Baichuan2Config7B"),
}
ACTIVATIONS = {
    TANH_GELU: "nemo.collections.llm.fn.activation.openai_gelu",
    "relu2": "nemo.collections.llm.fn.activation.squared_relu",
}
AUTO_TOKENIZER = "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer"
STEP = re.compile(r"step=(\d+)")


def detect(folder: Folder) -> bool:
    folders = _latest(folder).listing.folders
    return CONTEXT in folders and (WEIGHTS in folders or bool(_latest(folder).find(f"{CONTEXT}/{GRAPH}")))


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    folder = _latest(folder)
    weights = torch_dist.DistWeights(folder / WEIGHTS)
    is_converted = CARRIED in folder.listing.folders  # NeMo does not hand that folder on
    if not is_converted:
        used = [GRAPH, LISTING, *(f"{name}/{side_files.CONFIG}" for name in (TOKENIZER, ARTIFACTS))]
        found, left = side_files.collect(folder / CONTEXT, used=used)
        files = {re.sub(f"^({TOKENIZER}|{ARTIFACTS})/", "", name): file for name, file in found.items()}
        weights.checkpoint = replace(weights.checkpoint, side_files=files, dropped=weights.checkpoint.dropped + left)
    return weights.described(folder, lambda: _statement(folder / CONTEXT), options, trained=not is_converted)


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    target, files = Target(checkpoint, options.layout), checkpoint.side_files
    _check_tp(kind := target.architecture, options.layout.tp)
    if kind.model_type == "gemma2" and kind.sliding_layers != _odd_layers(kind.num_hidden_layers):
        providers.window_period(kind, [2])
    module, model_class, _ = CLASSES[target.architecture.model_type]
    model = ConfigCall(f"{MODELS}{module}.{model_class}", {"config": _config(target)})
    warnings = providers.warnings(target)

    context = hf_tokenizer.copy(options.storage, files, f"{TOKENIZER}/")
    if not context:
        warnings += ("The source has no Hugging Face tokenizer files, so the context names no tokenizer.",)
    elif "auto_map" in hf_tokenizer.read_settings(options.storage, files):
        warnings += (
            f"The tokenizer has code of its own, so the context does not name it. It is in {CONTEXT}/{TOKENIZER}: "
            "to run that code, load it with trust_remote_code=True.",
        )
    else:
        model.arguments["tokenizer"] = ConfigCall(AUTO_TOKENIZER, {"pretrained_model_name": TOKENIZER})
        if not FAMILIES[target.architecture.model_type].needs_code:  # for a tokenizer that does not name its class
            hint = json_text.render({"model_type": target.architecture.model_type})
            context.append({f"{TOKENIZER}/{side_files.CONFIG}": [hint]})
    if hf_tokenizer.GENERATION in files:
        context.append({f"{ARTIFACTS}/{hf_tokenizer.GENERATION}": [whole_file(files[hf_tokenizer.GENERATION])]})
    listed = {name: {TARGET: call.target, **call.arguments} for name, call in model.arguments.items()}
    context.append({LISTING: [providers.render_yaml({TARGET: model.target, **listed})]})
    root = ConfigCall("nemo.lightning.io.pl.TrainerContext", {"model": model, "trainer": None})
    context.append({GRAPH: [json_text.render(fiddle.write_graph(root))]})

    groups = _under(WEIGHTS, torch_dist.plan(target, {}, torch_dist.NEMO_PREFIX))
    groups += side_files.plan(checkpoint, f"{CARRIED}/") + _under(CONTEXT, context)
    return Output(
        groups,
        f"NeMo 2 as llm.{model_class}, with RestoreConfig(path={for_python()})",
        warnings,
        _hazards(target.architecture),
    )


def _latest(folder: Folder) -> Folder:
    """In the folder of a training run's checkpoints, the finished one of the highest step."""
    listing = folder.listing
    steps = {name: int(match[1]) for name in listing.folders if (match := STEP.search(name))}
    finished = sorted((step, name) for name, step in steps.items() if f"{name}-unfinished" not in listing.files)
    return folder / finished[-1][1] if finished and CONTEXT not in listing.folders else folder


def _statement(context: Folder) -> StatedSettings:
    """io.json leaves out what has its class's default. model.yaml lists those too, for the NeMo that wrote it."""
    if not (file := context.find(GRAPH)):
        return StatedSettings()
    graph = json_text.read(context.storage, file)
    stated = fiddle.read_call(graph, "<root>.model.config", file.location)
    config_class, model_class = str(stated[TARGET]), str(fiddle.read_call(graph, "<root>.model", file.location)[TARGET])
    defaults = class_defaults.of(config_class.removeprefix(MODELS))
    listed: Fields = {}
    if listing := context.find(LISTING):
        listed = providers.section(yaml_text.read(context.storage, listing), "config", listing)
    fields = (defaults or {}) | listed | stated

    modules = [name.removeprefix(MODELS).rpartition(".")[0] for name in (config_class, model_class)]
    families = [family for family, (module, _, _) in CLASSES.items() if module == modules[0]]
    is_known = families and modules[1] in {module for module, _, _ in CLASSES.values()}
    if not is_known or (modules[0] != modules[1] and "gemma" in "".join(modules)):  # Gemma's model class has arithmetic
        return providers.read(GRAPH, fields, None, f"{GRAPH} names the classes {model_class} and {config_class}")
    statement = providers.read(GRAPH, fields, families[-1 if fields.get("num_moe_experts") else 0], None)
    if statement.family != "gemma2" or not (usual := statement.facts.get("sliding_layers")):
        return statement
    facts = statement.facts | {"sliding_layers": _odd_layers(statement.facts["num_hidden_layers"])}
    return replace(statement, facts=facts, alternatives={"sliding_layers": usual})


def _odd_layers(count: int) -> tuple[int, ...]:
    """Those in which NeMo's Gemma 2 slides its window."""
    return tuple(range(1, count, 2))


def _hazards(model: Architecture) -> tuple[Hazard, ...]:
    meets_window = model.model_type == "gemma2" and (model.sliding_window or 2**63) < model.max_position_embeddings
    if not meets_window or model.sliding_layers == _odd_layers(model.num_hidden_layers):
        return ()
    cause = (
        f"NeMo's Gemma 2 slides its window in the odd layers, and this model in layers {some(model.sliding_layers)}. "
        f"They agree only on inputs of up to {model.sliding_window} tokens. --to bridge is exact."
    )
    return (Hazard("different-arithmetic", cause),)


def _check_tp(architecture: Architecture, tp: int) -> None:
    """NeMo 2 is built on Core 0.15, which cannot give a key/value head to several ranks."""
    if (groups := architecture.num_key_value_heads) % tp:
        allowed = ", ".join(str(size) for size in allowed_sizes(architecture)["tp"] if groups % size == 0)
        raise BadInputError(
            f"TP {tp} does not divide the {groups} key/value heads, as NeMo 2 needs. This model allows --tp {allowed}."
        )


def _config(target: Target) -> ConfigCall:
    architecture = target.architecture
    module, _, name = CLASSES[architecture.model_type]
    fields = providers.write(target, ACTIVATIONS, any_llama3=True) | {"vocab_size": target.rows}
    if fields.pop("rope_scaling", False):
        if architecture.model_type != "llama":
            raise BadInputError(f"The config's rope_scaling is llama3, which NeMo's {name} does not have.")
        name, fields["scale_factor"] = "Llama31Config", fields["rope_scaling_factor"]
    if architecture.model_type != "gemma3_text":
        fields.pop("rope_scaling_factor", None)
    if "max_position_embeddings" in (class_defaults.of(f"{module}.{name}") or {}):
        fields["max_position_embeddings"] = architecture.max_position_embeddings
    if _needs_block_spec(architecture):
        fields["transformer_layer_spec"] = Symbol(providers.MIXED_LAYERS, {"use_transformer_engine": True})
    if architecture.kv_lora_rank and not architecture.shared_intermediate_size:
        fields["moe_shared_expert_overlap"] = False
    return ConfigCall(f"{MODELS}{module}.{name}", fields)


def _needs_block_spec(architecture: Architecture) -> bool:
    """NeMo's usual spec repeats one kind of layer. Its DeepSeek has a better one already."""
    return core.has_mixed_layers(architecture) and architecture.model_type != "deepseek_v3"


def _under(folder: str, groups: list[Files]) -> list[Files]:
    return [{f"{folder}/{name}": segments for name, segments in group.items()} for group in groups]
