"""Flows that check their parameters before Prefect stores them, as it does in clear and before it validates them."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from pydantic import BaseModel

from ...pipeline.recipe.locations import FIELDS, require_no_password

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class _GuardedFlow(Flow[Arguments, Value]):
    def __call__(self, *args: Any, **options: Any) -> Any:
        for parameter in (*args, *options.values()):
            _require_no_password_in(parameter)
        return super().__call__(*args, **options)

    def with_options(self, **options: Any) -> Flow[Arguments, Value]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect makes a plain Flow
        return changed


def guarded_flow(**options: Any) -> Callable[[Callable[Arguments, Value]], Flow[Arguments, Value]]:
    """In place of `@flow`, for one that takes a recipe or a watch."""
    return lambda function: _GuardedFlow(function, **options)


def _require_no_password_in(parameter: Any) -> None:
    if isinstance(parameter, BaseModel | Mapping):
        fields = dict(parameter)
        require_no_password([*(fields.get(name) for name in FIELDS), *(fields.get("sources") or ())])
        for recipe in fields.get("recipes") or ():
            _require_no_password_in(recipe)
