"""Options that several commands share."""

import os
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from ..errors import BadInputError
from ..pipeline.job import (
    CACHE_DIR_VARIABLE,
    NATIVE_PYTHON_VARIABLE,
    REMOTE_CODE_VARIABLE,
    Job,
    Progress,
    Trust,
    find_cache_dir,
)
from ..pipeline.recipe import Recipe, parse_size


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Machine:
    """Settings of the machine that does the work. No recipe can hold them.

    Parameters
    ----------
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    native_python
        The Python of the environment that --validate native runs in. Default: this one.
    trust_remote_code
        Let --validate logits and native run the model's own Python files.
    """

    cache_dir: Path | None = None
    native_python: str | None = None
    trust_remote_code: bool = False

    def export(self) -> None:
        """Into the environment, from which a worker's runs read them."""
        os.environ[CACHE_DIR_VARIABLE] = str(find_cache_dir(self.cache_dir))
        trust = Trust.of_machine(self.trust_remote_code, self.native_python)
        os.environ[REMOTE_CODE_VARIABLE] = str(int(trust.remote_code))
        if python := trust.native_python:  # each run has a working directory of its own
            os.environ[NATIVE_PYTHON_VARIABLE] = os.path.abspath(python) if os.sep in python else python

    def require_local(self, submit: bool) -> None:
        if submit and (given := [name for name, value in vars(self).items() if value]):
            flag = given[0].replace("_", "-")
            raise BadInputError(f"--{flag} is a setting of the machine that does the work. Pass it to ckptflow worker.")

    def job(self, recipe: Recipe, progress: Progress) -> Job:
        trust = Trust.of_machine(self.trust_remote_code, self.native_python)
        return Job(recipe, find_cache_dir(self.cache_dir), progress, trust=trust)


DEFAULT_MACHINE = Machine()


def size_given(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise BadInputError(f"{flag} {text}: {error}.") from None
