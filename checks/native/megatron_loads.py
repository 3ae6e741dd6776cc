"""Which of Megatron's frameworks can build a model, and what its script is told of it."""

import math
from dataclasses import astuple, replace
from typing import Any

from ...errors import some
from ...families.common.registry import family
from ...formats import Reader
from ...formats.megatron import bridge, core
from ...formats.megatron.names import IN_MEMORY
from ...formats.megatron.settings.crossing import with_differences
from ...formats.megatron.settings.providers import render_yaml
from ...formats.megatron.target import Target
from ...formats.parallel_sizes import padded_vocab
from ...model import Checkpoint, Facts, Layout, Model, Role
from ...model.blocks.attention import Attention
from ...model.blocks.ends import Embedding, Head, Predictor
from ...model.blocks.experts import Experts
from ...model.blocks.latent_attention import LatentAttention
from ...model.blocks.mlp import MLP
from ...model.structure import PREDICTOR, TEXT
from ..logits.forward import RunError
from .check import Load
from .runner import BRIDGE, MEGATRON_CORE

ACTIVATIONS = {"gelu_pytorch_tanh": "tanh_gelu", "relu2": "squared_relu"}
ACTIVATIONS |= {name: name for name in ("silu", "gelu", "quick_gelu")}
IN_PLAIN_TORCH = (Embedding, Head, Predictor, Attention, LatentAttention, MLP, Experts)  # the others need GPU kernels


def megatron_load(checkpoint: Checkpoint[Role], layout: Layout, kind: Reader, *, is_ours: bool) -> Load:
    """Our output is built from its own args or config file. A source, which may have none, is built from `settings`."""
    model, facts = checkpoint.known_model, checkpoint.known_model.facts
    found = with_differences(replace(checkpoint, hazards=(), warnings=()), facts)
    if known := [*(hazard.cause for hazard in found.hazards), *found.warnings]:
        raise RunError(f"Its logits are known to differ: {known[0]}")
    has_rank_files = kind.naming is IN_MEMORY
    if not _is_plain(model):
        if has_rank_files or not is_ours:
            title = family(model.family).title
            raise RunError(f"Only Megatron-Bridge builds {title}, and it is run only on a torch_dist output.")
        return _bridge_load(checkpoint, layout, kind)
    _require_same_arithmetic(facts)
    layout = layout if has_rank_files else Layout()
    padding = max((item.rows.shape[0] for item in checkpoint.padding), default=0)
    settings = core.write_fields(model) | core.write_layout(layout, 1)
    settings |= {"activation_func": ACTIVATIONS[facts.hidden_act], "seq_length": facts.max_position_embeddings}
    settings["vocab_size"] = padded_vocab(facts.vocab_size, layout) if is_ours else facts.vocab_size + padding
    request = {"settings": settings, "traits": _traits(facts, settings), "vocab_size": facts.vocab_size}
    ranks = math.lcm(layout.tp, layout.ep * (layout.etp or layout.tp))
    copies = {True: ranks // layout.tp, False: ranks // layout.ep // (layout.etp or layout.tp)}
    parameters = sum(tensor.count * copies[role.expert is None] for role, tensor in checkpoint.tensors.items())
    limits = [
        "Megatron-Core ran its plain torch modules. Transformer Engine, Megatron-LM's training loop, "
        "and the config classes of Megatron-Bridge and NeMo were not run."
    ]
    if traits := sorted(name for name, value in request["traits"].items() if value):
        limits.append(f"These came from the source's config, and not the output: {some(traits, 20)}.")
    limits += ["Megatron-Core did not load the prediction layers."] * (PREDICTOR in model.components)
    return Load(MEGATRON_CORE, request | {"is_ours": is_ours}, parameters, ranks * layout.pp, tuple(limits))


def _is_plain(model: Model) -> bool:
    """Whether Core's own modules are all of it. The script adds what the families of NeMo's have beyond those."""
    megatron = family(model.family).megatron
    is_own = megatron.is_hybrid or megatron.rules(model) or (megatron.beyond_flags and not megatron.nemo2)
    has_plain_blocks = all(type(block) in IN_PLAIN_TORCH for block in model.blocks())
    return has_plain_blocks and not is_own and model.components.keys() <= {TEXT, PREDICTOR}


def _bridge_load(checkpoint: Checkpoint[Role], layout: Layout, kind: Reader) -> Load:
    run_config = render_yaml(bridge.run_config(Target(checkpoint, layout))).decode()
    request = {"run_config": run_config, "vocab_size": checkpoint.known_model.facts.vocab_size}
    limits = ["Megatron-Bridge loaded every tensor, but ran only the language model, and gave only its logits."]
    limits += ["It built the model from a run_config.yaml, and not from the output's args."] * (kind.name != "bridge")
    return Load(BRIDGE, request, sum(tensor.count for tensor in checkpoint.tensors.values()), limits=tuple(limits))


def _require_same_arithmetic(model: Facts) -> None:
    if model.hidden_act not in ACTIVATIONS:
        raise RunError(f"Megatron-Core is not run with the activation {model.hidden_act}.")
    scaling = model.rope_scaling
    if scaling and scaling.kind == "llama3" and astuple(scaling)[2:5] != (1, 4, 8192):
        raise RunError(f"Its rope_scaling, {scaling}, needs NeMo's own class. Megatron-Core has Llama 3.1's constants.")


def _traits(model: Facts, settings: dict[str, Any]) -> dict[str, Any]:
    """What Gemma's classes in NeMo and Megatron-Bridge add to Core, and no field of Core's can state."""
    if not model.scaled_embedding:
        return {}
    traits: dict[str, Any] = {
        "scaled_embedding": True,
        "gated_linear_unit": True,
        "activation_func": ACTIVATIONS[model.hidden_act],
    }
    if not model.post_norms:
        return traits
    traits |= {
        name: getattr(model, name) for name in ("post_norms", "attn_logit_softcapping", "final_logit_softcapping")
    }
    if "local_rope_theta" in model:
        rope = ("rotary_base", "rope_scaling", "seq_len_interpolation_factor")
        traits |= {"local_rotary_base": model.local_rope_theta} | {name: settings[name] for name in rope}
    return traits | {name: settings.get(name) for name in ("softmax_scale", "window_size", "window_attn_skip_freq")}
