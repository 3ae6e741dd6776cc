"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from ...pipeline.job import Job, Progress, Trust, find_cache_dir
from ...pipeline.recipe import Recipe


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

    def job(self, recipe: Recipe, progress: Progress) -> Job:
        trust = Trust.of_machine(self.trust_remote_code, self.native_python)
        return Job(recipe, find_cache_dir(self.cache_dir), progress, trust=trust)


DEFAULT_MACHINE = Machine()
