"""The `nemo2` format: `weights/`, a torch_dist checkpoint, and `context/`, from which NeMo builds the model."""

import re
from dataclasses import replace
from typing import Any

from ....containers import json_text, yaml_text
from ....errors import BadInputError
from ....families.common.frameworks import TARGET, Fields, Nemo2
from ....families.common.registry import all_families
from ....model import Checkpoint, Role
from ....model.blocks.mlp import TANH_GELU
from ....storage import Folder
from ....tensors import whole_file
from ...base import Files, Output, SourceOptions, Sureness, TargetOptions
from ...files import side_files
from ...files.carried import CARRIED
from ...files.side_files import no_tokenizer_warning
from ...load_line import for_python
from ...parallel_sizes import allowed_sizes
from ...tokenizers import hf_tokenizer
from .. import torch_dist
from ..blocks.experts import has_mixed_layers
from ..blocks.rotary import llama3_constants
from ..settings import providers
from ..settings.stated_settings import StatedSettings, coded_facts
from ..target import Target
from . import class_defaults, fiddle
from .fiddle import ConfigCall

CONTEXT, WEIGHTS = "context", "weights"
GRAPH, LISTING = "io.json", "model.yaml"
TOKENIZER, ARTIFACTS = "nemo_tokenizer", "artifacts"
MODELS = "nemo.collections.llm.gpt.model."
ACTIVATIONS = {
    TANH_GELU: "nemo.collections.llm.fn.activation.openai_gelu",
    "relu2": "nemo.collections.llm.fn.activation.squared_relu",
}
AUTO_TOKENIZER = "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer"
STEP = re.compile(r"step=(\d+)")


def detect(folder: Folder) -> Sureness:
    folders = latest(folder).listing.folders
    return Sureness.of(CONTEXT in folders and (WEIGHTS in folders or latest(folder).find(f"{CONTEXT}/{GRAPH}")))


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    folder = latest(folder)
    weights = torch_dist.DistWeights(folder / WEIGHTS)
    is_converted = CARRIED in folder.listing.folders  # NeMo does not hand that folder on
    if not is_converted:
        used = [GRAPH, LISTING, *(f"{name}/{side_files.CONFIG}" for name in (TOKENIZER, ARTIFACTS))]
        found, left = side_files.collect(folder / CONTEXT, used=used)
        files = {re.sub(f"^({TOKENIZER}|{ARTIFACTS})/", "", name): file for name, file in found.items()}
        weights.checkpoint = replace(weights.checkpoint, side_files=files, dropped=weights.checkpoint.dropped + left)
    return weights.described(folder, lambda: _statement(folder / CONTEXT), options, trained=not is_converted)


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    target, files = Target(checkpoint, options.layout), checkpoint.side_files
    if not (classes := target.family.megatron.nemo2):
        raise BadInputError(f"NeMo 2 has no class for {target.family.title}. Use --to bridge, which replaces it.")
    _check_tp(target, options.layout.tp)
    model = ConfigCall(f"{MODELS}{classes.module}.{classes.model}", {"config": _config(target, classes)})
    warnings = providers.warnings(target)

    context = hf_tokenizer.copy(options.storage, files, f"{TOKENIZER}/")
    if not context:
        lack = "The source has no Hugging Face tokenizer files, so the context names no tokenizer."
        warnings += no_tokenizer_warning(target.checkpoint, lack)
    elif "auto_map" in hf_tokenizer.read_settings(options.storage, files):
        warnings += (
            f"The tokenizer has code of its own, so the context does not name it. It is in {CONTEXT}/{TOKENIZER}: "
            "to run that code, load it with trust_remote_code=True.",
        )
    else:
        model.arguments["tokenizer"] = ConfigCall(AUTO_TOKENIZER, {"pretrained_model_name": TOKENIZER})
        if not target.family.needs_code:  # for a tokenizer that does not name its class
            hint = json_text.render({"model_type": target.family.model_type})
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
        f"NeMo 2 as llm.{classes.model}, with RestoreConfig(path={for_python()})",
        warnings,
        tuple(target.family.megatron.hazards(target.facts, "nemo2")),
    )


def latest(folder: Folder) -> Folder:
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
    known = [(nemo2.module, each) for each in all_families() if (nemo2 := each.megatron.nemo2)]
    owners, builders = ([each for module, each in known if module == own] for own in modules)
    has_arithmetic = any(
        coded_facts(each.model_type) != coded_facts(None) for each in owners + builders
    )  # in its class
    if not (owners and builders) or (owners != builders and has_arithmetic):
        return providers.read(
            GRAPH, fields, None, f"{GRAPH} names the classes {model_class} and {config_class}", "nemo2"
        )
    return providers.read(GRAPH, fields, owners[-1 if fields.get("num_moe_experts") else 0].model_type, None, "nemo2")


def _check_tp(target: Target, tp: int) -> None:
    """NeMo 2 is built on Core 0.15, which cannot give a key/value head to several ranks."""
    if (groups := target.facts.num_key_value_heads) % tp:
        allowed = ", ".join(str(size) for size in allowed_sizes(target.model)["tp"] if groups % size == 0)
        raise BadInputError(
            f"TP {tp} does not divide the {groups} key/value heads, as NeMo 2 needs. This model allows --tp {allowed}."
        )


def _config(target: Target, classes: Nemo2) -> ConfigCall:
    facts, name, scaling = target.facts, classes.config, target.facts.rope_scaling
    is_llama3 = bool(scaling and scaling.kind == "llama3" and classes.scaled_config)
    fields = providers.write(target, ACTIVATIONS, "nemo2", llama3_constants(scaling) if is_llama3 else None)
    if fields.pop("rope_scaling", False) or fields["position_embedding_type"] == "yarn":
        raise BadInputError(f"The config's rope_scaling is {scaling.kind}, which NeMo's {name} does not have.")
    fields["vocab_size"] = target.rows
    if is_llama3 and classes.scaled_config:
        name, fields["scale_factor"] = classes.scaled_config, scaling.factor
    if "seq_len_interpolation_factor" in fields and "rope_scaling_factor" not in classes.defaults:
        del fields["rope_scaling_factor"]
    if "max_position_embeddings" in (class_defaults.of(f"{classes.module}.{name}") or {}):
        fields["max_position_embeddings"] = facts.max_position_embeddings
    # NeMo's usual spec repeats one kind of layer. Its classes for latent attention have a better one already.
    if has_mixed_layers(facts) and not facts.kv_lora_rank:
        fields["transformer_layer_spec"] = providers.MIXED_LAYERS
    if facts.kv_lora_rank and not facts.shared_intermediate_size:
        fields["moe_shared_expert_overlap"] = False
    return ConfigCall(f"{MODELS}{classes.module}.{name}", fields)


def _under(folder: str, groups: list[Files]) -> list[Files]:
    return [{f"{folder}/{name}": segments for name, segments in group.items()} for group in groups]
