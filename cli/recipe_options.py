"""The options of `convert`, for commands that get their recipes elsewhere, and a recipe spelled as such options."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError, ValidationInfo, create_model, field_validator

from ..errors import BadInputError
from ..pipeline.recipe import Recipe, usual_spelling
from .usage import explained

if TYPE_CHECKING:
    Options = BaseModel
    OptionsAndPlaces = BaseModel
else:

    def _spelled(value: Any, info: ValidationInfo) -> Any:
        return usual_spelling(info.field_name, value)

    def _without(*names: str) -> type[BaseModel]:
        fields = {name: field for name, field in Recipe.model_fields.items() if name not in names}
        return create_model(
            "RecipeOptions",
            __config__={"defer_build": True},
            __validators__={"spelled": field_validator("*", mode="before")(_spelled)},
            **{
                name: (str | None, None) if field.is_required() else (field.annotation, field)
                for name, field in fields.items()
            },
        )

    Options, OptionsAndPlaces = _without("source", "destination", "dry_run"), _without("dry_run")


def given(options: BaseModel | None) -> dict[str, Any]:
    """Those on the command line, checked and in their usual spelling."""
    fields = options.model_dump(exclude_unset=True) if options else {}
    try:
        recipe = Recipe.model_validate({"source": ".", "destination": "."} | fields)
    except ValidationError as error:
        raise BadInputError(explained(error)) from None
    return recipe.model_dump(mode="json", include=set(fields))


def as_flags(fields: Mapping[str, Any]) -> str:
    """Without those at their defaults, and without the source and the destination."""
    defaults = {name: field.default for name, field in Recipe.model_fields.items() if not field.is_required()}
    words = []
    for name, value in fields.items():
        values = [f"{key}={own}" for key, own in value.items()] if isinstance(value, dict) else value
        for each in values if isinstance(values, list | tuple) else [value]:
            if name in defaults and each not in (None, defaults[name]):
                words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return shlex.join(words)
