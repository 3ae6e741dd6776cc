"""Where an adapter's modules lie in a checkpoint, whose stored names and layouts may differ from those in memory."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ...errors import BadInputError, some
from ...families.common.registry import family_of, follows_family
from ...model import Config
from ...model.config_parts import model_types
from ...tensors import Tensor
from .adapter import Adapter, Update

WRAPPERS = "model|language_model|transformer|backbone|gpt_neox|bert|roberta"
SPELLINGS = (
    (re.compile(r"^(vision_tower\.)?vision_model\."), r"\1"),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"^embed_out\."), "lm_head."),
)
CONV1D_TYPES = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")
# Each stack of experts in memory, in the order that peft wraps them, and the matrices whose rows make up an expert.
STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
SETTLED_PEFT = (0, 19, 1)  # before this release, which axis of an expert counted as its input changed twice
INPUT_FIRST_TYPES = {"gpt_oss", "aria", "ergo", "openai_privacy_filter"}
TURNED_ON_LOADING = {"qwen3_vl_moe"}


class Delta(NamedTuple):
    """`scale * left @ right` belongs on the matrix `name`, or on one `expert` of that stack.

    It is [out, in] for DoRA's sake, so it belongs on the transpose of a matrix that `is_turned`. `key` is the module
    or the parameter in memory.
    """

    name: str
    expert: int | None
    left: Tensor
    right: Tensor
    scale: float
    is_turned: bool
    key: str


class Places:
    def __init__(self, tensors: Mapping[str, Tensor], config: Config, adapter: Adapter) -> None:
        self._tensors, self._config, self._adapter = tensors, config, adapter
        self._types = set(model_types(config))
        self._prefix = re.compile(rf"^(({WRAPPERS}|{re.escape(str(config.get('model_type')))})\.)+")

    def find(self, name: str) -> str | None:
        """The stored name of a tensor: the same, or else the only one that differs just as transformers renames."""
        if name in self._tensors:
            return name
        found = self._by_essence.get(self._essence(name), [])
        if len(found) > 1:
            raise BadInputError(f"The adapter's {name} could belong to any of {some(found)} in the source.")
        return found[0] if found else None

    def look_up(self, name: str) -> str | None:
        """As `find`, but transformers is asked too, unless the family is known and has no tower."""
        is_known = follows_family(self._config) and not family_of(self._config).text
        return self.find(name) or (None if is_known else self._by_loaded_name.get(name))

    def require(self, name: str) -> str:
        if found := self.look_up(name):
            return found
        raise _no_place(name)

    def deltas(self, update: Update) -> Iterator[Delta]:
        weight, config = f"{update.module}.weight", self._adapter.config
        if self._stacks(update.module):
            yield from self._of_experts(update)
            return
        names = self._halves(update.module) or [self.require(weight)]
        key = weight if config.targets(weight) else update.module
        is_turned = update.is_embedding or self._is_conv1d(update.module)
        rank, (rows, *columns) = config.rank(key), self._tensors[names[0]].shape or (1,)
        shape = (rows * len(names), *columns)
        if (update.up.shape[0], update.down.shape[1]) != (shape[::-1] if is_turned else shape):
            raise _misfit(update, f"{' and '.join(names)}, of shape {list(shape)}")
        _require_rank(update, rank)
        for name, left in zip(names, update.up.split(0, len(names)), strict=True):
            yield Delta(name, None, left, update.down, config.scale(key), is_turned, key)

    def _halves(self, module: str) -> list[str]:
        """The gate and up matrices, where transformers joins them only in memory."""
        stem, _, last = module.rpartition(".")
        if last != "gate_up_proj" or self.find(f"{module}.weight"):
            return []
        halves = [self.find(f"{stem}.{part}.weight") or "" for part in STACKS[last][0]]
        return halves if all(halves) else []

    @cached_property
    def _by_essence(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._tensors:
            names[self._essence(name)].append(name)
        return names

    @cached_property
    def _by_loaded_name(self) -> dict[str, str]:
        from ..in_transformers.loaded_names import load  # it imports torch and transformers

        return loaded.stored_names(self._tensors) if (loaded := load(self._config)) else {}

    def _essence(self, name: str) -> str:
        name = self._prefix.sub("", name)
        for pattern, replacement in SPELLINGS:
            name = pattern.sub(replacement, name)
        return name

    def _is_conv1d(self, module: str) -> bool:
        """peft sets fan_in_fan_out by the last module that it wrapped, so the model's type says more, where known."""
        if self._types & CONV1D_TYPES:
            return bool(CONV1D.fullmatch(module))
        return self._adapter.config.fan_in_fan_out and bool(self._config.get("auto_map")) and "lm_head" not in module

    def _of_experts(self, update: Update) -> Iterator[Delta]:
        """peft puts the factors of all experts in one pair: A has them one after the other, and B in turns."""
        stack, experts = self._stack_of(update)
        config, shape = self._adapter.config, self._shape_of(experts[0])
        rank, count = config.rank(stack), len(experts)
        if sorted((update.up.shape[0], update.down.shape[1])) != sorted(shape) or update.bias or update.magnitudes:
            raise _misfit(update, f"{stack}, whose experts have the shape {list(shape)}")
        _require_rank(update, rank * count)
        is_turned, scale = self._is_turned(update), config.scale(stack)
        for number, names in enumerate(experts):
            left = update.up.slice(1, number, rank * count, count)
            right = update.down.slice(0, number * rank, (number + 1) * rank)
            if is_turned:
                left, right = right.transpose(), left.transpose()
            for name, rows in zip(names, left.split(0, len(names)), strict=True):
                if self._tensors[name].shape[-2:] != (rows.shape[0], right.shape[1]):
                    raise _misfit(update, f"{name}, of shape {list(self._tensors[name].shape)}")
                expert = number if len(self._tensors[name].shape) == 3 else None
                yield Delta(name, expert, rows, right, scale, False, stack)

    def _stack_of(self, update: Update) -> tuple[str, list[list[str]]]:
        """The parameter's name in memory, and the stored tensors of each of its experts."""
        found = self._stacks(update.module)
        if update.nesting >= len(found) or len(found) != len(self._updates_of[update.module]):
            raise _no_place(f"LoRA for {update.module}")
        stack, experts = found[-1 - update.nesting]
        return f"{update.module}.{stack}", experts

    @cached_property
    def _updates_of(self) -> dict[str, list[Update]]:
        updates = defaultdict(list)
        for update in self._adapter.updates:
            updates[update.module].append(update)
        return updates

    def _stacks(self, module: str) -> list[tuple[str, list[list[str]]]]:
        targeted = [stack for stack in STACKS if self._adapter.config.targets(f"{module}.{stack}")]
        return [(stack, experts) for stack in targeted if (experts := self._experts(module, stack))]

    def _experts(self, module: str, stack: str) -> list[list[str]]:
        if (name := self.find(f"{module}.{stack}")) and len(self._tensors[name].shape) == 3:
            return [[name]] * self._tensors[name].shape[0]
        experts: list[list[str]] = []
        for parts in STACKS[stack]:
            while all(names := [self.find(f"{module}.{len(experts)}.{part}.weight") or "" for part in parts]):
                experts.append(names)
        return experts

    def _shape_of(self, names: list[str]) -> tuple[int, ...]:
        rows, columns = (1, 1, *self._tensors[names[0]].shape)[-2:]
        return rows * len(names), columns

    def _is_turned(self, update: Update) -> bool:
        """Whether B @ A is the transpose of a stored expert. Any of the module's stacks that is not square shows it."""
        for sibling in self._updates_of[update.module]:
            rows, columns = self._shape_of(self._stack_of(sibling)[1][0])
            if rows != columns:
                return sibling.up.shape[0] != rows
        version = tuple(map(int, re.findall(r"\d+", self._adapter.config.peft_version)[:3]))
        if version < SETTLED_PEFT or self._types & TURNED_ON_LOADING:
            raise BadInputError(
                f"--lora cannot tell which way round the factors of {update.module} lie: its experts are square, and "
                "releases of peft and transformers differ. Merge it with the releases that trained it."
            )
        return bool(self._types & INPUT_FIRST_TYPES)


def _require_rank(update: Update, rank: int) -> None:
    if (update.down.shape[0], update.up.shape[1]) != (rank, rank):
        raise BadInputError(
            f"The adapter's factors for {update.module} have the shapes {list(update.down.shape)} and "
            f"{list(update.up.shape)}, but its r and rank_pattern call for a rank of {rank}."
        )


def _misfit(update: Update, place: str) -> BadInputError:
    return BadInputError(
        f"The adapter's factors for {update.module}, of shapes {list(update.down.shape)} and {list(update.up.shape)}, "
        f"do not fit the source's {place}. Check that the adapter was trained on this model."
    )


def _no_place(what: str) -> BadInputError:
    return BadInputError(
        f"The adapter's {what} has no place in the source. Check that the adapter was trained on this model, and "
        "with the same head."
    )
