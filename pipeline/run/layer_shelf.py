"""Keeps the receipts of the logits check in the job's staging."""

from importlib.metadata import version

from ...errors import CkptflowError, StoppedError
from ...model import Checkpoint
from ..job import Job
from ..plan.fingerprints import digest
from .workload import Workload

SUFFIX = ".layer"
SOFTWARE = ("ckptflow", "torch", "transformers")


class LayerShelf:
    """A receipt holds for the output as it was written that once, for these sources, this software and this device."""

    def __init__(self, job: Job, work: Workload, sources: list[Checkpoint], device: str) -> None:
        self._job, self._work = job, work
        self._is_writable = self.is_readable = not work.is_up_to_date  # else there is no staging
        self.was_read = False
        written = sorted(own.model_dump_json() for group in (work.finished, work.reused) for own in group.values())
        software = [version(name) for name in SOFTWARE]
        described = [_describe(source) for source in sources]
        options = [job.recipe.dtype, job.recipe.layers, job.trust.remote_code]
        self.subject = digest([work.blueprint.plan.fingerprint, written, described, repr(options), software, device])

    def read(self, fingerprint: str) -> bytes | None:
        found = self._work.staging.read_receipts([fingerprint + SUFFIX]) if self.is_readable else ()
        content = next(iter(found), None)
        self.was_read |= bool(content)
        return content

    def write(self, fingerprint: str, content: bytes) -> None:
        if not self._is_writable:
            return
        self._work.staging.require_wanted(self._work.blueprint.plan)
        try:
            self._work.staging.write_receipt(fingerprint + SUFFIX, content)
        except StoppedError:
            raise
        except CkptflowError as error:  # a GPU worker need only be able to read the staging
            self._is_writable = False
            self._job.progress.say(f"A retry could not resume the logits check from here. {error}")


def _describe(source: Checkpoint) -> str:
    tensors = [digest([name, tensor.describe()]) for name, tensor in source.tensors.items()]
    code = [file.identity for name, file in source.side_files.items() if name.endswith(".py")]
    return digest([repr(source.config), tensors, code])
