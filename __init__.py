"""Convert, truncate and reshard model checkpoints. The names in `__all__` are the whole Python API."""

import os

from .errors import BadInputError, CheckFailedError, CkptflowError, TransientError
from .pipeline import direct as _direct
from .pipeline.job import Job as _Job
from .pipeline.job import find_cache_dir as _find_cache_dir
from .pipeline.recipe import Recipe
from .pipeline.result import Result

__all__ = ["BadInputError", "CheckFailedError", "CkptflowError", "Recipe", "Result", "TransientError", "convert"]


def convert(recipe: Recipe, *, direct: bool = False, cache_dir: str | os.PathLike[str] | None = None) -> Result:
    """Run a job as a Prefect flow or, with `direct`, without importing Prefect. A dry run never needs Prefect.

    `cache_dir` holds what is downloaded. It defaults to `$CKPTFLOW_CACHE_DIR`, or else `~/.cache/ckptflow`.
    """
    job = _Job(recipe, _find_cache_dir(cache_dir))
    if direct or recipe.dry_run:
        return _direct.run(job)
    from .flows import local

    return local.run(job)
