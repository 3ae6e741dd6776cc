"""Loads a checkpoint in Megatron-Core and runs it. See runner.py for what it is asked and what it answers.

It may run in another environment, so it imports nothing from ckptflow. Core's own modules cut, fuse and route.
Plain torch stands in for Transformer Engine's norm and attention kernels, and for what Gemma adds to Core's layer.
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import contextlib
import json
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Core would compile its small fused functions

import numpy as np
import torch
from megatron.core import __version__, dist_checkpointing, parallel_state
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import (
    multi_latent_attention,
    transformer_block,
    transformer_config,
    transformer_layer,
    utils,
)
from megatron.core.transformer.moe import moe_utils
from torch.nn import functional

Settings = dict[str, Any]

# The fields of Core's config that change what a model computes, or where its weights lie.
CONFIG_FIELDS = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization
    layernorm_epsilon layernorm_zero_centered_gamma gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm
    rotary_interleaved softmax_scale window_size window_attn_skip_freq apply_residual_connection_post_layernorm
    tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size expert_tensor_parallel_size
    attention_output_gate softmax_type no_rope_freq activation_func_clamp_value glu_linear_offset
    num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
""".split()  # noqa: SIM905
EXPERT_FIELDS = """
    num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk
    moe_router_pre_softmax moe_router_score_function moe_router_enable_expert_bias moe_router_num_groups
    moe_router_group_topk moe_router_topk_scaling_factor moe_shared_expert_gate moe_latent_size
""".split()  # noqa: SIM905
LATENT_FIELDS = """
    kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type rotary_base rotary_scaling_factor
    original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
""".split()  # noqa: SIM905
MODEL_FIELDS = """
    share_embeddings_and_output_weights position_embedding_type rotary_percent rotary_base rope_scaling
    rope_scaling_factor seq_len_interpolation_factor
""".split()  # noqa: SIM905
ARGS_SPELLING = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "padded_vocab_size": "vocab_size",
    "max_position_embeddings": "seq_length",
}
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "quick_gelu": quick_gelu,
    "tanh_gelu": partial(functional.gelu, approximate="tanh"),
    "squared_relu": lambda values: functional.relu(values) ** 2,
}
NOT_WEIGHTS = re.compile(r"^(optimizer|chained_\d+|rng_state|rerun_state|common_state)|_extra_state")
GROUPED_EXPERT = re.compile(r"experts\.(linear_fc[12])\.(weight|bias)(\d+)$")
LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
SIZES = [f"{name}_parallel_size" for name in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")]
PREDICTION = re.compile(r"(^|\.)mtp\.layers\.")  # they change no logit, and are not built


class Norm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = torch.nn.Parameter(torch.empty(hidden_size)) if config.normalization == "LayerNorm" else None

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return functional.rms_norm(values, self.weight.shape, self.weight + self.offset, self.eps)
        return functional.layer_norm(values, self.weight.shape, self.weight + self.offset, self.bias, self.eps)


class PlainAttention(torch.nn.Module):
    """Causal attention on [position, sequence, head, channel]."""

    def __init__(self, config: Any, layer_number: int, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale, self.cap, self.reach = softmax_scale, None, None
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        self.softmax_offset = torch.nn.Parameter(torch.empty(heads)) if config.softmax_type == "learnable" else None
        skipped = getattr(config, "window_attn_skip_freq", None)
        if config.window_size and (
            not skipped or utils.is_layer_window_attention(config.window_size, skipped, layer_number)
        ):
            self.reach = config.window_size[0]

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        key, value = (part.repeat_interleave(query.shape[2] // part.shape[2], 2) for part in (key, value))
        scores = torch.einsum("qbhc,kbhc->bhqk", query, key) * (self.scale or query.shape[-1] ** -0.5)
        positions = torch.arange(len(query), device=query.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance > (len(query) if self.reach is None else self.reach))
        scores = soft_cap(scores, self.cap).masked_fill(hidden, -torch.inf)
        if self.softmax_offset is not None:
            scores = torch.cat([scores, self.softmax_offset[:, None, None].expand(*scores.shape[:3], 1)], -1)
        return torch.einsum("bhqk,kbhc->qbhc", scores.softmax(-1)[..., : len(key)], value).flatten(2)


class LatentAttention(multi_latent_attention.MLASelfAttention):  # type: ignore[misc]
    def _resolve_qk_norm_config(self, modules: Any) -> dict[str, Any]:
        """Core 0.21 would ask Transformer Engine, and put a norm before queries that have no latent state."""
        return dict(vars(modules))


def soft_cap(values: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * torch.tanh(values / cap) if cap else values


def locate(path: Path) -> tuple[Path, str]:
    """The folder with the weights, and the prefix that its owner puts before every key."""
    if (path / "weights").is_dir():
        return path / "weights", "module."
    if (tracker := path / "latest_checkpointed_iteration.txt").is_file():
        step = tracker.read_text().strip()
        return path / (step if step == "release" else f"iter_{int(step):07d}"), ""
    return path, ""


def own_settings(root: Path, folder: Path, request: dict[str, Any]) -> Settings:
    """What the checkpoint says of itself. The request fills in only what its owner takes from a model class."""
    import yaml

    if (root / "context").is_dir():
        stated = yaml.safe_load((root / "context" / "model.yaml").read_text())["config"]
        return {**request["settings"], **from_config_class(stated), **request["traits"]}
    if (folder / "run_config.yaml").is_file():
        stated = yaml.safe_load((folder / "run_config.yaml").read_text())["model"]
        return {**from_config_class({**stated, **stated.get("transformer", {})}), **request["traits"]}
    file = min(folder.glob("mp_rank_*/model_optim_rng.pt"), default=folder / "common.pt")
    return {**from_args(vars(torch.load(file, "cpu", weights_only=False, mmap=True)["args"])), **request["traits"]}


def from_args(args: Settings) -> Settings:
    settings = {**args, **{ours: args[name] for name, ours in ARGS_SPELLING.items() if args.get(name)}}
    flags = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu"}
    flags["bias_gelu_fusion"] = "tanh_gelu"  # the kernel uses tanh
    settings["activation_func"] = next((name for flag, name in flags.items() if args.get(flag)), "gelu")
    settings["gated_linear_unit"] = bool(args.get("swiglu") or args.get("quick_geglu"))
    settings["num_query_groups"] = args["num_query_groups"] if args.get("group_query_attention") else None
    settings["share_embeddings_and_output_weights"] = not args.get("untie_embeddings_and_output_weights")
    return settings


def from_config_class(stated: Settings) -> Settings:
    settings = dict(stated)
    if activation := settings.pop("activation_func", None):
        name = (activation["_target_"] if isinstance(activation, dict) else activation).rpartition(".")[2]
        settings["activation_func"] = "tanh_gelu" if re.search("openai|fast|tanh", name) else name
    if "scale_factor" in stated:
        settings.update(rope_scaling=True, rope_scaling_factor=stated["scale_factor"])
    return settings


def core_config(settings: Settings) -> Any:
    is_latent = settings.get("multi_latent_attention")
    names = CONFIG_FIELDS + EXPERT_FIELDS * bool(settings.get("num_moe_experts")) + LATENT_FIELDS * bool(is_latent)
    fields = {name: settings[name] for name in names if settings.get(name) is not None}
    fields.update({"q_lora_rank": settings.get("q_lora_rank")} if is_latent else {})
    kind = transformer_config.MLATransformerConfig if is_latent else transformer_config.TransformerConfig
    config = kind(
        **fields,
        activation_func=ACTIVATIONS[settings.get("activation_func", "gelu")],
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="allgather",  # the others need a GPU's streams
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    vars(config).update({name: value for name, value in settings.items() if name.startswith("yarn_")})
    return config


def layer_spec(config: Any, layer: int) -> Any:
    """With the keys that Transformer Engine's modules have, where a norm is part of the linear layer after it."""
    pattern = config.moe_layer_freq
    has_experts = config.num_moe_experts and (pattern[layer] if isinstance(pattern, list) else layer % pattern == 0)
    spec = get_gpt_layer_local_spec(
        config.num_moe_experts if has_experts else None, multi_latent_attention=config.multi_latent_attention
    )
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    attention.core_attention = PlainAttention
    fused = {} if has_experts else {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    if config.multi_latent_attention:
        parts.self_attention.module = LatentAttention
        fused.update(
            {f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")}
        )
    else:
        fused["input_layernorm."] = "self_attention.linear_qkv.layer_norm_"
    if config.qk_layernorm:
        attention.q_layernorm = Norm
        setattr(attention, "kv_layernorm" if config.multi_latent_attention else "k_layernorm", Norm)
    parts.sharded_state_dict_keys_map = fused
    return spec


def build(settings: Settings) -> Any:
    config = core_config(settings)
    first, count = (
        transformer_layer.get_transformer_layer_offset(config),
        transformer_block.get_num_layers_to_build(config),
    )
    layers = [layer_spec(config, layer) for layer in range(first, first + count)]
    model = GPTModel(
        config,
        transformer_block.TransformerBlockSubmodules(layers, layer_norm=Norm),
        vocab_size=settings["vocab_size"],
        max_sequence_length=settings["seq_length"],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        **{name: settings[name] for name in MODEL_FIELDS if settings.get(name) is not None},
    )
    if settings.get("scaled_embedding") and model.pre_process:
        model.embedding.register_forward_hook(lambda _module, _inputs, output: output * config.hidden_size**0.5)
    for layer in model.decoder.layers:
        add_gemma_parts(layer, settings)
    return model.eval()


def add_gemma_parts(layer: Any, settings: Settings) -> None:
    config, attention = layer.config, layer.self_attention
    attention.core_attention.cap = settings.get("attn_logit_softcapping")
    for linear in (attention.linear_proj, layer.mlp.linear_fc2) if settings.get("post_norms") else ():
        linear.post_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        linear.register_forward_hook(
            lambda module, _, out: (module.post_layernorm(out[0] if out[1] is None else out[0] + out[1]), None)
        )
    if settings.get("local_rotary_base") and attention.core_attention.reach is not None:
        rope = RotaryEmbedding(config.kv_channels, 1.0, rotary_base=settings["local_rotary_base"])
        attention.register_forward_pre_hook(
            lambda _, args, options: (args, {**options, "rotary_pos_emb": rope(len(args[0]))}), with_kwargs=True
        )


def load_torch_dist(model: Any, folder: Path, prefix: str, is_ours: bool) -> tuple[list[str], list[str]]:
    metadata = dist_checkpointing.load_common_state_dict(str(folder)).get("content_metadata") or {}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    wanted = model.sharded_state_dict(prefix, metadata=metadata)
    wanted = {key: entry for key, entry in wanted.items() if is_ours or "_extra_state" not in key}
    state, *faults = dist_checkpointing.load({"model": wanted}, str(folder), strict="return_all")
    spare, missing = ([key for key in keys if is_ours or not NOT_WEIGHTS.search(key)] for keys in faults)
    if not missing:
        loaded = {key.removeprefix(prefix): value for key, value in state["model"].items()}
        model.load_state_dict(loaded, strict=is_ours)
    is_plain = not any(PREDICTION.search(key) for key in wanted)
    return missing, [key for key in spare if not (NOT_WEIGHTS.search(key) or (is_plain and PREDICTION.search(key)))]


def load_rank_file(model: Any, folder: Path) -> tuple[list[str], list[str]]:
    """As Megatron-LM does, whose training package is no part of Core."""
    config, rank = model.config, parallel_state.get_tensor_model_parallel_rank()
    name = f"mp_rank_{rank:02d}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" * (config.pipeline_model_parallel_size > 1)
    name += f"_{parallel_state.get_expert_model_parallel_rank():03d}" * (config.expert_model_parallel_size > 1)
    state = {}
    for key, value in torch.load(folder / name / "model_optim_rng.pt", "cpu", weights_only=False)["model"].items():
        if (match := LAYER.match(key)) and int(match[1]) < len(model.decoder.layers):
            for local, fused in model.decoder.layers[
                int(match[1])
            ].submodules_config.sharded_state_dict_keys_map.items():
                key = key.replace(fused, local)
        if key.endswith(("q_down_proj.weight", "kv_down_proj.weight")):  # Transformer Engine does not cut these
            value = value.chunk(config.tensor_model_parallel_size)[rank]
        state[GROUPED_EXPERT.sub(r"experts.local_experts.\3.\1.\2", key)] = value
    found = model.load_state_dict({key: value for key, value in state.items() if "_extra_state" not in key}, False)
    has_predictor = any(map(PREDICTION.search, state))  # with a copy of the embedding
    spare = [key for key in found.unexpected_keys if not (has_predictor and key.startswith(("mtp.", "embedding.")))]
    return [key for key in found.missing_keys if "_extra_state" not in key], spare


def forward(model: Any, settings: Settings, request: dict[str, Any]) -> None:
    ids = torch.tensor(request["tokens"], device=request["device"])
    is_writer = not parallel_state.get_tensor_model_parallel_rank() + parallel_state.get_data_parallel_rank()
    kept = request.get("kept") or range(model.config.num_layers)
    for layer in model.decoder.layers:
        if layer.layer_number - 1 not in kept:
            layer.forward = lambda hidden_states, **_: (hidden_states, None)
        elif is_writer:
            file = f"{kept.index(layer.layer_number - 1)}.npy"
            layer.register_forward_hook(
                lambda _m, _i, out, file=file: np.save(file, out[0].transpose(0, 1).cpu().numpy())
            )
    if not model.pre_process:
        hidden = torch.empty(*ids.T.shape, model.config.hidden_size, device=ids.device)
        torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output = model(ids, torch.arange(ids.shape[1], device=ids.device).expand_as(ids), None)
    if not model.post_process:
        torch.distributed.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    elif is_writer:
        logits = soft_cap(output[..., : request["vocab_size"]], settings.get("final_logit_softcapping"))
        np.save("logits.npy", logits.cpu().numpy())


class OnCpu(torch.overrides.TorchFunctionMode):
    """Core names a GPU wherever it makes a tensor."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(device: Any) -> Any:
            is_gpu = type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))
            return "cpu" if is_gpu else device

        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device and args and moved(args[0]) == "cpu":
            args = ("cpu",)
        elif function is torch.Tensor.to and len(args) > 1:
            args = (args[0], moved(args[1]), *args[2:])
        return function(
            *args, **{name: moved(own) if name == "device" else own for name, own in (kwargs or {}).items()}
        )


def stand_in_for_cuda() -> None:
    cuda: Any = torch.cuda
    cuda.current_device = lambda: 0
    cuda.synchronize = cuda.Stream = lambda *_, **__: None
    cuda.is_current_stream_capturing = lambda: False
    OnCpu().__enter__()  # type: ignore[no-untyped-call]


def run_rank(rank: int, ranks: int, settings: Settings, request: dict[str, Any]) -> None:
    tp, pp, ep, etp = (settings[name] for name in SIZES)
    if request["device"] == "cuda":
        torch.cuda.set_device(rank)
    else:
        stand_in_for_cuda()
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    moe_utils.te_general_gemm = None  # Core would reach for Transformer Engine even where it is absent
    vars(multi_latent_attention).update(HAVE_TE=False, QuantizedTensor=())
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "gloo" if request["device"] == "cpu" else "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, f"file://{Path.cwd()}/store", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
    with torch.no_grad():
        model, (folder, prefix) = build(settings).to(request["device"]), locate(Path(request["checkpoint"]))
        for weight in model.parameters():
            weight.zero_()  # Core does not notice a hole among the chunks, but the logits do
        if (folder / "metadata.json").exists():
            missing, spare = load_torch_dist(model, folder, prefix, request["is_ours"])
        else:
            missing, spare = load_rank_file(model, folder)
        if missing or spare:
            raise ValueError(f"missing: {sorted(missing)[:4]}; spare: {sorted(spare)[:4]}")
        for weight in model.parameters():
            weight.nan_to_num_(0.0, 0.0, 0.0)
        forward(model, settings, request)
    torch.distributed.barrier()


def run(request: dict[str, Any]) -> None:
    root = Path(request["checkpoint"])
    folder, _ = locate(root)
    settings = (
        own_settings(root, folder, request) if request["is_ours"] else {**request["settings"], **request["traits"]}
    )
    if (folder / "metadata.json").exists():  # torch_dist loads at any layout, and one process is the cheapest
        settings = {
            name: value for name, value in settings.items() if name not in SIZES and "_pipeline_stage" not in name
        }
    settings[SIZES[3]] = settings.get(SIZES[3]) or settings.get(SIZES[0])
    settings.update({name: settings.get(name) or 1 for name in SIZES})
    settings["vocab_size"] = settings.get("vocab_size") or request["vocab_size"]
    tp, pp, ep, etp = (settings[name] for name in SIZES)
    ranks = pp * math.lcm(tp, ep * etp)
    method = "fork" if request["device"] == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, (ranks, settings, request), ranks, start_method=method)  # type: ignore[no-untyped-call]


def free_on_gpus() -> list[int]:
    """None counts if this torch cannot compute on them, as with an old driver."""
    try:
        ones = [torch.ones(2, 2, device=f"cuda:{number}") for number in range(torch.cuda.device_count())]
        return [torch.cuda.mem_get_info(one.device)[0] for one in ones if (one @ one).all()]
    except (RuntimeError, AssertionError):
        return []


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    answer: dict[str, Any] = {"framework": f"Megatron-Core {__version__}"}
    if "checkpoint" not in request:
        core_config({**request["settings"], **request["traits"]})  # an older Core lacks some fields
        answer["gpus"] = free_on_gpus()
    else:
        try:
            run(request)
        except torch.multiprocessing.ProcessRaisedException as error:
            if re.search("MemoryError|can't allocate memory", str(error)):
                raise
            answer["fault"] = re.sub(r"(?m)^(-- Process|Traceback| ).*\n", "", str(error))  # without its stack
        except (OSError, KeyError, ValueError) as error:
            answer["fault"] = f"Its settings cannot be read: {error!r}"
    Path("answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
