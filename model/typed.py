"""Typed reading of configs and settings, by pydantic. A refusal names the field, its value and what belongs there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from ..errors import BadInputError

Size = Annotated[int, Field(ge=1, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[float, Field(ge=0, lt=2**63)]
Flag = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
BOUNDED: dict[Any, Any] = {int: Count, float: Number, bool: Flag}
CONFIG, SETTINGS = "The config's ", "The checkpoint's "
REQUIRED: Any = object()


@contextmanager
def refusing(holder: str = CONFIG, *path: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(str(step) for step in (*path, *fault["loc"]))
        wanted = fault["msg"].removeprefix("Input ").lower()
        raise BadInputError(f"{holder}{name} is {fault['input']!r:.80}, but {wanted}.") from None


def typed(fields: Mapping[str, Any], name: str, kind: Any, default: Any = None, holder: str = CONFIG) -> Any:
    """A field that is absent or null has the default. Plain numbers are from 0 to 2**63."""
    if (value := fields.get(name)) is None and default is not REQUIRED:
        return default
    with refusing(holder, name):
        return _adapter(kind).validate_python(value, strict=True)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(BOUNDED.get(kind, kind))
