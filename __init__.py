"""Convert, truncate and reshard model checkpoints. The names in `__all__` are the whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import BadInputError, CheckFailedError, CkptflowError, TransientError

__all__ = [
    "BadInputError",
    "CheckFailedError",
    "CkptflowError",
    "Diff",
    "Inspection",
    "Recipe",
    "Result",
    "TransientError",
    "convert",
    "diff",
    "inspect",
]

# These are imported on first use, so that --help need not wait for them.
_HOMES = {
    "Diff": ".pipeline.inspecting.difference",
    "Inspection": ".pipeline.inspecting.inspection",
    "Recipe": ".pipeline.recipe",
    "Result": ".pipeline.run.result",
    "convert": ".deployments.launching.api",
    "diff": ".pipeline.inspecting.api",
    "inspect": ".pipeline.inspecting.api",
}

if TYPE_CHECKING:
    from .deployments.launching.api import convert
    from .pipeline.inspecting.api import diff, inspect
    from .pipeline.inspecting.difference import Diff
    from .pipeline.inspecting.inspection import Inspection
    from .pipeline.recipe import Recipe
    from .pipeline.run.result import Result
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
