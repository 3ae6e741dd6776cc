"""K-EXAONE: EXAONE 4's attention after the usual norms, DeepSeek-V3's experts, and a dense prediction layer."""

from dataclasses import replace

from ..errors import BadInputError
from ..model import Config, Facts, Model
from ..model.blocks.ends import PREDICTOR_SETTINGS
from ..model.blocks.experts import Experts
from ..model.blocks.mlp import MLP
from ..model.rope import FULL
from ..model.rules import plain
from ..model.typed import CONFIG, SETTINGS, Count, Size, typed
from . import exaone4
from .common.decoder import expert_layers, in_layers, sparse, write_experts
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Dialect, Fields, Megatron, OwnSettings, Writing, with_spec
from .common.predictors import predicting, under_mtp
from .common.settings import BiasedRouting, key

CLASSES = "exaone.exaone_moe.exaone_moe_config.ExaoneMoe"
WITH_SPEC = with_spec("exaone.exaone_moe.exaone_moe_provider.build_exaone_moe_layer_spec")
PREDICTION = {"mtp_layer_types": [FULL], "mtp_sliding_windows": [0]}


class ExaoneMoeConfig(exaone4.ExaoneSettings, BiasedRouting):
    mlp_layer_types: list[str] | None = None
    num_experts: Size = 64
    moe_intermediate_size: Size = 1024
    n_shared_experts: Count = key(1, "num_shared_experts")
    num_nextn_predict_layers: Count = 0


def describe(config: ExaoneMoeConfig) -> Model:
    mixers = exaone4.mixers(config)
    model = sparse(config, mixers, Experts.of(config), expert_layers(config))
    attention = replace(mixers[0], sliding_window=None, is_rotated=False)
    return predicting(model, config.num_nextn_predict_layers, attention, MLP.of(config), most=1)


def _write_rest(facts: Facts) -> Config:
    experts = write_experts(facts, "num_shared_experts", is_listed=True)
    return {**exaone4.write_window(facts), **experts, **facts.get(PREDICTOR_SETTINGS, {})}


def _by_layer(fields: Fields, window: object, holder: str) -> str | None:
    """Bridge heeds these lists, and transformers does not."""
    if any(typed(fields, "swiglu_limits", list[float], (), holder)):
        return "swiglu_limits for each layer"
    is_other = set(typed(fields, "sliding_windows", list[int], (), holder)) - {0, window}
    return "sliding_windows of other sizes than its one window" if is_other else None


def _write(writing: Writing) -> Fields:
    fields = WITH_SPEC(writing) if writing.dialect == "bridge" else writing.fields
    own = {name: writing.config.get(name) or usual for name, usual in PREDICTION.items()}
    return fields | (own if writing.facts.num_nextn_predict_layers else {})


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    window = typed(fields, "window_size", list[int] | tuple[int, int], None, SETTINGS)
    if found := _by_layer(fields, window and window[0] + 1, SETTINGS):
        raise BadInputError(f"The checkpoint's settings have {found}, which transformers would not heed.")
    return OwnSettings(facts={PREDICTOR_SETTINGS: {name: fields[name] for name in PREDICTION if fields.get(name)}})


FAMILY = Family(
    "exaone_moe",
    "K-EXAONE",
    ("ExaoneMoeForCausalLM",),
    ExaoneMoeConfig,
    describe,
    in_layers(*plain("experts", router_bias="mlp.e_score_correction_bias")) | under_mtp(),
    fixed=SILU | {"scoring_func": ("sigmoid",)},
    write_rest=_write_rest,
    megatron=Megatron(
        GPT_CONFIG._replace(model=f"{CLASSES}ModelConfig", transformer=f"{CLASSES}TransformerConfig"),
        own_classes="ExaoneMoeModel",
        specs=("build_exaone_moe_layer_spec",),
        own_predictor=True,
        write=_write,
        read=_read,
    ),
    plainness=20,
    impostor=lambda config: _by_layer(config, config.get("sliding_window", 4096), CONFIG),
)
