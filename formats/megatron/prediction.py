"""Which prediction layers a format of Megatron-Core's has a place for."""

from typing import Any

from ...families.common.hugging_face import by_role, without_predictors
from ...families.common.registry import family
from ...model import Checkpoint, Model, Role


def held(checkpoint: Checkpoint[Any], has_room: bool) -> Checkpoint[Role]:
    roles = by_role(checkpoint)
    if not has_room:
        return without_predictors(roles)
    if _is_built(roles.known_model):
        return roles
    why = "Megatron builds a prediction layer like the model's last layer, which is of another kind here."
    return without_predictors(roles).warn(f"{why} So it is dropped.")


def _is_built(model: Model) -> bool:
    megatron = family(model.family).megatron
    return (
        megatron.is_hybrid
        or megatron.own_predictor
        or all(layer[1:] == model.text.layers[-1] for layer in model.predictors)
    )
