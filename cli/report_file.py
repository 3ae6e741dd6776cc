"""`--report`: the page is about the latest job, however that has ended."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ..errors import BadInputError, CkptflowError, LeftRunning, StoppedError
from ..pipeline.recipe import Recipe
from ..pipeline.report.report_pages import as_html, unfinished_as_html
from ..pipeline.run.result import Result
from ..storage.local.disk import disk_errors

UNENDED = "The job is still running, or its process was killed."


class ReportFile:
    """Is made before the job, which may take hours, to refuse a path that cannot be written."""

    def __init__(self, given: Path) -> None:
        self._path = path = Path(os.path.expanduser(given)).absolute()
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise BadInputError(f"--report {given}: give the name of a file that ends in .html.")
        nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
        if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise BadInputError(f"--report {given}: cannot write to {nearest}.")

    def write(self, page: str) -> None:
        with disk_errors("write the job's report to", self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(page, encoding="utf-8")

    def succeeded(self, result: Result) -> None:
        self.write(as_html(result))

    def refused(self, cause: str) -> None:
        """For a command line that names no job."""
        if self._path.exists():
            self.write(unfinished_as_html("The job was refused.", cause, [], datetime.now()))

    @contextmanager
    def of_job(self, recipe: Recipe) -> Iterator[None]:
        """Until the job has succeeded, the page says that it has not."""
        job = [("Source", recipe.source), ("Destination", recipe.destination)]
        if existed := self._path.exists():
            self.write(unfinished_as_html("The job has begun.", UNENDED, job, datetime.now()))
        try:
            yield
        except BaseException as error:
            outcome, cause = _ending(error)
            # A new file within the destination would be in the way of the next attempt.
            if existed or not self._path.resolve().is_relative_to(Path(recipe.destination).expanduser().resolve()):
                with suppress(BadInputError):  # the job's own failure matters more
                    self.write(unfinished_as_html(outcome, cause, job, datetime.now()))
            raise


def _ending(error: BaseException) -> tuple[str, str]:
    if isinstance(error, LeftRunning):
        return "The job was left running.", str(error)
    is_stopped = isinstance(error, KeyboardInterrupt | StoppedError)
    cause = str(error) if isinstance(error, CkptflowError) else "Interrupted." if is_stopped else repr(error)
    return "The job was cancelled." if is_stopped else "The job failed.", cause
