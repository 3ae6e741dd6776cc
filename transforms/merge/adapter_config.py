"""`adapter_config.json`: what a merge needs of it, and the refusal of every setting that it does not know."""

import math
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from ...errors import BadInputError
from ...model import Config

Value = TypeVar("Value")
Rank = Annotated[int, Field(gt=0, strict=True)]
Alpha = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Rows = list[Annotated[int, Field(ge=0, strict=True)]]

# These steer training.
HARMLESS = frozenset(
    """base_model_name_or_path revision inference_mode peft_type lora_dropout megatron_core qalora_group_size
    runtime_config merge_weights init_lora_weights eva_config corda_config astra_config lora_ga_config
    loftq_config""".split()  # noqa: SIM905
)
ALL_LINEAR = "all-linear"
OTHER_ARITHMETIC = {
    "alora_invocation_tokens": "aLoRA acts only after its invocation tokens, so no merged weight equals it",
    "layer_replication": "it was trained on a model with repeated layers",
    "use_qalora": "QA-LoRA pools its inputs",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "arrow_config": "Arrow routes each token among several adapters",
    "kasa_config": "KaSA changes the base weights",
    "megatron_config": "it was trained on Megatron's parallel layers",
}
KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    r: Rank
    lora_alpha: Alpha
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: StrictBool = False
    use_dora: StrictBool = False
    fan_in_fan_out: StrictBool = False
    ensure_weight_tying: StrictBool = False
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    bias: str = "none"
    lora_bias: bool = False
    auto_mapping: dict[str, Any] = {}
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: Rows | dict[str, Rows] = []
    task_type: str = ""
    peft_version: str = ""

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters)

    def adapts(self, key: str, *, is_linear: bool) -> bool:
        """Whether peft gives a module or a parameter factors. `is_linear` settles it under all-linear."""
        if _is_among(self.exclude_modules, key) or self.is_within_saved(key):
            return False
        if key in self.target_modules and isinstance(self.target_modules, list):
            return True
        is_named = is_linear if self.target_modules == ALL_LINEAR else _is_among(self.target_modules, key)
        return (is_named or self.targets(key)) and self._is_in_chosen_layer(key)

    def is_within_saved(self, name: str) -> bool:
        """By whole words. Older releases of peft also saved modules whose names merely end so."""
        return any(f".{saved}." in f".{name}." for saved in self.modules_to_save)

    def _is_in_chosen_layer(self, key: str) -> bool:
        layers, patterns = self.layers_to_transform, self.layers_pattern or "[^.]*"
        if layers == []:
            return True
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if match := re.search(rf"(?:^|\.)(?:{pattern})\.(?P<layer>\d+)\.", key):
                return int(match["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False

    def saves(self, module: str) -> bool:
        """Whether peft trained a copy of the module, which is then tied to no other."""
        return any(module.endswith(ending) for ending in self.modules_to_save)

    def trained_rows(self, module: str) -> list[int]:
        if isinstance(rows := self.trainable_token_indices, list):
            return rows
        return next((indices for ending, indices in rows.items() if module.endswith(ending)), [])


def read_config(fields: Config, where: str) -> AdapterConfig:
    _refuse_other_kinds(fields, where)
    try:
        config = AdapterConfig.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        found = "" if fault["type"] == "missing" else f", not {fault['input']!r:.40}"
        raise BadInputError(f"{where} has no valid {fault['loc'][0]}: {fault['msg'].lower()}{found}.") from None
    layers = [config.layers_pattern] if isinstance(config.layers_pattern, str) else config.layers_pattern
    whole = [choice for choice in (config.target_modules, config.exclude_modules) if isinstance(choice, str)]
    for pattern in (*config.rank_pattern, *config.alpha_pattern, *layers, *whole):
        try:
            re.compile(pattern) if pattern in whole else matches(pattern, "")
        except re.error as error:
            raise BadInputError(f"{where} has the pattern {pattern!r:.80}, which is not valid: {error}.") from None
    return config


def matches(pattern: str, module: str) -> bool:
    return bool(re.match(rf"(.*\.)?({pattern})$", module))


def _is_among(choice: str | list[str], key: str) -> bool:
    """One string is a pattern for the whole name, and a list has endings."""
    return (
        bool(re.fullmatch(choice, key))
        if isinstance(choice, str)
        else any(f".{key}".endswith(f".{end}") for end in choice)
    )


def _for_module(patterns: dict[str, Value], module: str, default: Value) -> Value:
    return next((value for pattern, value in patterns.items() if matches(pattern, module)), default)


def _refuse_other_kinds(fields: dict[str, Any], where: str) -> None:
    if not (kind := fields.get("peft_type")):
        raise BadInputError(f"{where} has no peft_type, so it is not the config of a PEFT adapter.")
    if kind != "LORA":
        raise BadInputError(f"{where} has the peft_type {kind!r:.40}, and --lora merges only 'LORA'.")
    if str(start := fields.get("init_lora_weights") or False).lower() not in KEEP_THE_BASE:
        raise BadInputError(
            f"{where} has init_lora_weights = {start!s:.40}, so the adapter was trained on changed base weights. Save "
            "it as a plain LoRA with peft's path_initial_model_for_weight_conversion or, if the source holds those "
            "changed weights, set the field to true."
        )
    for name, value in fields.items():
        if name not in HARMLESS and name not in AdapterConfig.model_fields and value not in (None, False, "", [], {}):
            why = OTHER_ARITHMETIC.get(name, "ckptflow does not know what that changes")
            raise BadInputError(f"--lora cannot merge this adapter: {where} sets {name}, and {why}.")
