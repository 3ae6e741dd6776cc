"""Convert, truncate and reshard model checkpoints. The names in `__all__` are the whole Python API."""

import os

from .errors import BadInputError, CheckFailedError, CkptflowError, TransientError
from .flows.launch import launch as _launch
from .pipeline.job import Job as _Job
from .pipeline.job import Trust as _Trust
from .pipeline.job import find_cache_dir as _find_cache_dir
from .pipeline.recipe import Recipe
from .pipeline.result import Result

__all__ = ["BadInputError", "CheckFailedError", "CkptflowError", "Recipe", "Result", "TransientError", "convert"]


def convert(
    recipe: Recipe,
    *,
    direct: bool = False,
    submit: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    native_python: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Run a job as a Prefect flow or, with `direct`, without importing Prefect. A dry run never needs Prefect.

    `cache_dir` holds what is downloaded. It defaults to `$CKPTFLOW_CACHE_DIR`, or else `~/.cache/ckptflow`.
    `native_python` and `trust_remote_code` say what validation may execute, as the flags of those names do.
    With `submit` the workers run the job, with their own such settings, and this call waits for its end.
    """
    if submit and (cache_dir or native_python or trust_remote_code):
        raise BadInputError(
            "A submitted job runs with the cache_dir, native_python and trust_remote_code of its worker."
        )
    job = _Job(recipe, _find_cache_dir(cache_dir), trust=_Trust.of_machine(trust_remote_code, native_python))
    return _launch(job, direct=direct, submit=submit)
