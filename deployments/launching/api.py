"""`ckptflow.convert`."""

import os

from ...errors import BadInputError
from ...pipeline.job import Job, Trust, find_cache_dir
from ...pipeline.recipe import Recipe
from ...pipeline.run.result import Result
from .launch import launch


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
    job = Job(recipe, find_cache_dir(cache_dir), trust=Trust.of_machine(trust_remote_code, native_python))
    return launch(job, direct=direct, submit=submit)
