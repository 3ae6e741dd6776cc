"""Keeping the first experts of each mixture-of-experts layer: their weights, router rows and config."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from ...errors import BadInputError, some
from ...model import Config
from ...model.checkpoint import Checkpoint, Dropped
from ...model.config_parts import Path, language_parts, part_at, type_at, with_part
from ...model.tensor_names import TOWER
from ...storage import Storage
from ...tensors import Operation, Region, Tensor, computed, concatenate, within
from ..encodings.module_lists import Renumbering, renumber_modules
from .implied import with_implied

COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_routed_experts", "n_experts")
CHOSEN = re.compile(
    r"(num_)?experts_per_tok(en)?|moe_(top_?k|k)|top_k_experts|num_selected_experts|(moe_)?router_top_?k"
    r"|n_activated_experts|num_experts_per_tok_.*"
)
GROUPS = ("n_group", "num_expert_group", "n_expert_groups")
CHOSEN_GROUPS = ("topk_group", "n_limited_groups")
SETTINGS_GROUPS = ("ffn_config", "moe_config")
GROUPED_BY_DEFAULT = ("axk1", "bailing_hybrid", "beam", "deepseek_v3", "deepseek_v32")
NEED_TWO = ("jamba", "nllb-moe", "phimoe")

ONE_EXPERT = re.compile(r"\.(?:local_|routed_)?experts\.(?:expert_)?(\d+)\.")
STACKED = re.compile(
    r"\.(experts\.(?!router|e_score|post_expert_norm|bias$)|switch_mlp\.|expert_output_norm\.|moe\.(input|output)_linear\."
    r"|(\w+_moe|mlp)\.(input|output)_linear\.|moe\.(gate|up|down)_proj\.)"
)
NOT_STACKED = re.compile(r"conv|mamba|mixer|ssm")
FLATTENED = re.compile(r"\.experts\.mlp\.(w1|v1|w2)$")  # DBRX's experts lie end to end
ROUTER = re.compile(
    r"\.(gate|router)(\.(gate|layer|wg|classifier|proj|linear|router_mlp\.out_proj))?\.(?P<parameter>[a-z_0-9]+)$"
)
ROUTER_BIAS = re.compile(r"\.(e_score_correction_bias|(expert|router|gate)_bias|balancing_biases|per_expert_scale)$")
ATTENTION = re.compile(r"attn|attention|shared_")
LAYER = re.compile(r".*?\.\d+\.|")
NOT_PER_EXPERT = ("scale", "global_scale", "router_states_scale", "input_scale", "activation_scale")
TOKEN_TABLE = "tid2eid"


def keep_experts(checkpoint: Checkpoint, kept: int, storage: Storage | None = None) -> Checkpoint:
    """Returns the same checkpoint if every expert is kept."""
    count = stated_count(checkpoint.config)
    if kept > count:
        raise BadInputError(f"--experts {kept} asks for more than the model has: it has {count} experts per layer.")
    if kept == count:
        return checkpoint
    config = checkpoint.config
    for path in _routing_parts(config):
        config = with_part(config, path, _follow(config, path, count, kept))
    parts = [part_at(config, path) for path in _routing_parts(config)]
    if not any(CHOSEN.fullmatch(name) or name == "expert_capacity" for part in parts for name in part):
        checkpoint = checkpoint.risk(
            "guessed-setting",
            f"No known field of the config says how many experts a token is sent to. Check that it is at most {kept}.",
        )
    checkpoint = _cut_tensors(replace(checkpoint, config=config), count, kept)
    numbers = {expert: expert for expert in range(kept)}
    renumbering = Renumbering("experts", count, numbers, lambda before: not TOWER.search(before))
    return renumber_modules(checkpoint, renumbering, storage)


def _routing_parts(config: Config) -> Iterator[Path]:
    for part in language_parts(config):
        inner = [(*part.path, name) for name in SETTINGS_GROUPS if isinstance(part.fields.get(name), dict)]
        yield from (path for path in (part.path, *inner) if any(map(part_at(config, path).get, COUNTS)))


def stated_count(config: Config) -> int:
    parts = [part_at(config, path) for path in _routing_parts(config)]
    stated = [(name, part[name]) for part in parts for name in COUNTS if part.get(name)]
    if not stated:
        raise BadInputError(f"--experts cannot cut this model: its config has none of {', '.join(COUNTS[:4])}.")
    counts = [count for _, value in stated for count in (value if isinstance(value, list) else [value])]
    if not all(type(count) is int and count == counts[0] for count in counts):
        found = some(f"{name} = {value!r:.40}" for name, value in stated)
        raise BadInputError(f"--experts cannot cut this model: its config has no one count of experts, but {found}.")
    return int(counts[0])


def _follow(config: Config, path: Path, count: int, kept: int) -> Config:
    part, model_type = part_at(config, path), type_at(config, path)
    implied = (
        [*GROUPS[:2], CHOSEN_GROUPS[0]] if model_type in GROUPED_BY_DEFAULT and not any(map(part.get, GROUPS)) else []
    )
    if not any(map(CHOSEN.fullmatch, part)) and "expert_capacity" not in part and "auto_map" not in config:
        implied += ["num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"]
    part = dict(with_implied(config, path, implied))
    groups = next(filter(None, map(part.get, GROUPS)), None)
    if kept == 1 and (groups or model_type in NEED_TWO):
        raise BadInputError(f"The router of a {model_type} model compares two experts at least. Give --experts 2.")
    for name, value in part.items():
        if value and (name in COUNTS or CHOSEN.fullmatch(name)):
            part[name] = _at_most(name, value, kept)
    return part | _regroup(part, groups, count, kept) if groups else part


def _at_most(name: str, value: Any, limit: int) -> Any:
    if isinstance(value, list):
        return [_at_most(name, item, limit) for item in value]
    if type(value) is not int:
        raise BadInputError(f"The config's {name} must be a whole number, not {value!r}.")
    return min(value, limit)


def _regroup(part: Config, groups: Any, count: int, kept: int) -> Config:
    """Whole groups stay groups. Otherwise the experts that are left form one."""
    size = count // _at_most(GROUPS[0], groups, count)
    left = 1 if kept % size else kept // size
    changes = {name: left for name in GROUPS if part.get(name)}
    chosen = {name: _at_most(name, part[name], left) for name in CHOSEN_GROUPS if part.get(name)}
    return changes | (chosen or {CHOSEN_GROUPS[0]: 1} if left == 1 else chosen)


def _cut_tensors(checkpoint: Checkpoint, count: int, kept: int) -> Checkpoint:
    layers: dict[str, list[str]] = defaultdict(list)
    for name in checkpoint.tensors:
        if not TOWER.search(name):
            layers[next(LAYER.finditer(name))[0]].append(name)
    sparse = {
        layer: names
        for layer, names in layers.items()
        if any(ONE_EXPERT.search(name) or STACKED.search(name) for name in names)
    }
    if not sparse:
        raise BadInputError("--experts cannot cut this model: its tensor names show no experts.")
    cutter = _Cutter(checkpoint.config, count, kept)
    changes: dict[str, Tensor | None] = {}
    for layer, names in sparse.items():
        changes |= cutter.cut_layer(layer, {name: checkpoint.tensors[name] for name in names})
    tensors = {name: tensor for name, tensor in (checkpoint.tensors | changes).items() if tensor is not None}
    dropped = (Dropped(name, "expert that --experts leaves out") for name, tensor in changes.items() if tensor is None)
    if any(name.endswith(TOKEN_TABLE) for name in changes):
        checkpoint = checkpoint.warn(f"Layers that route by token now send the tokens of expert e to e mod {kept}.")
    return replace(checkpoint, tensors=tensors, dropped=(*checkpoint.dropped, *dropped))


class _Cutter:
    def __init__(self, config: Config, count: int, kept: int) -> None:
        self._count, self._kept = count, kept
        parts = [part.fields for part in language_parts(config)]
        self._chosen = next((value for part in parts for name, value in part.items() if CHOSEN.fullmatch(name)), kept)
        # After the experts' rows, a router may have some for shared experts, or for doing nothing.
        self._extra_rows = {0, *(part.get("zero_expert_num") or 0 for part in parts)}
        self._extra_rows |= {part.get("n_shared_experts") or 0 for part in parts if part.get("shared_expert_sink")}
        self._extra_rows |= {1 for part in parts if part.get("model_type") == "zaya"}
        quantisation = config.get("quantization_config")
        block = quantisation.get("weight_block_size") if isinstance(quantisation, dict) else None
        self._block_rows = block[0] if isinstance(block, list) and block else None

    def cut_layer(self, layer: str, tensors: dict[str, Tensor]) -> dict[str, Tensor | None]:
        """The tensors that change. None drops one."""
        changes: dict[str, Tensor | None] = {}
        numbers, has_router = set(), False
        for name, tensor in tensors.items():
            router = ROUTER.search(name)
            if expert := ONE_EXPERT.search(name):
                numbers.add(int(expert[1]))
                changes[name] = tensor if int(expert[1]) < self._kept else None
            elif STACKED.search(name):
                changes[name] = self._stacked(name, tensor)
            elif ATTENTION.search(name.removeprefix(layer)) and ".experts." not in name:
                continue
            elif len(tensor.shape) > 2 and tensor.shape[0] == self._count and not NOT_STACKED.search(name):
                changes[name] = self._stacked(name, tensor)
            elif name.endswith(".gate_kernel"):  # as in JAX, with a column for each expert
                changes[name], has_router = self._rows(name, tensor.transpose()).transpose(), True
            elif ROUTER_BIAS.search(name):
                changes[name] = self._rows(name, tensor)
            elif router:
                changes[name] = self._of_router(name, router["parameter"], tensor)
                has_router = True
        if numbers and numbers != set(range(self._count)):
            raise BadInputError(
                f"The config counts {self._count} experts, but {layer} has {len(numbers)}, numbered up to "
                f"{max(numbers)}. Check that the config belongs to these weights."
            )
        if not has_router:
            raise BadInputError(f"--experts cannot cut this model: no tensor of {layer} is named as a router is.")
        return changes

    def _stacked(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.count == 1:  # one scale for all
            return tensor
        if FLATTENED.search(name) and tensor.shape[0] % self._count == 0:
            return tensor.slice(0, 0, tensor.shape[0] // self._count * self._kept)
        if tensor.shape[0] != self._count:
            raise self._unexpected(name, tensor)
        return tensor.slice(0, 0, self._kept)

    def _of_router(self, name: str, parameter: str, tensor: Tensor) -> Tensor:
        if parameter == TOKEN_TABLE:
            table = tensor.slice(1, 0, min(tensor.shape[1], self._chosen))
            return computed(_Remainder(table, self._kept), table.dtype, table.shape)
        if parameter in NOT_PER_EXPERT or (tensor.count == 1 and "scale" in parameter):
            return tensor
        if parameter == "weight_scale_inv" and self._block_rows and self._extra_rows == {0}:
            return tensor.slice(0, 0, -(-self._kept // self._block_rows))
        if parameter not in ("weight", "bias", "weight_scale") or tensor.count == 1:
            raise BadInputError(f"--experts cannot cut {name}: the router is quantised, or of an unknown kind.")
        return self._rows(name, tensor)

    def _rows(self, name: str, tensor: Tensor) -> Tensor:
        for axis, length in enumerate(tensor.shape):
            if length - self._count in self._extra_rows:
                return concatenate([tensor.slice(axis, 0, self._kept), tensor.slice(axis, self._count, length)], axis)
        raise self._unexpected(name, tensor)

    def _unexpected(self, name: str, tensor: Tensor) -> BadInputError:
        return BadInputError(
            f"--experts cannot cut {name}: its shape {[*tensor.shape]} does not have a row for each of "
            f"{self._count} experts."
        )


@dataclass(frozen=True)
class _Remainder(Operation):
    source: Tensor
    divisor: int

    scratch = 8

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.source, region)]

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        remainders: NDArray[Any] = inputs[0] % self.divisor
        return remainders

    def describe(self) -> list[Any]:
        return ["remainder", self.divisor, self.source.describe()]
