"""The table that ends a command which ran several jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import CkptflowError, StoppedError, human_size, printable
from ...pipeline.recipe import Recipe
from ...pipeline.report.wording import counted
from ...pipeline.run.result import Result
from ..terminal import print_json, print_table


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    end: Result | CkptflowError

    @classmethod
    def of(cls, recipe: Recipe, run: Callable[[], Result]) -> "Outcome":
        """One job's failure does not stop the others."""
        try:
            return cls(recipe, run())
        except CkptflowError as error:
            return cls(recipe, error)
        except Exception as error:
            return cls(recipe, CkptflowError(f"{type(error).__name__}: {error}"))

    @property
    def exit_code(self) -> int:
        return 0 if isinstance(self.end, Result) else self.end.exit_code

    @property
    def status(self) -> str:
        if isinstance(self.end, CkptflowError):
            return "cancelled" if isinstance(self.end, StoppedError) else "failed"
        return "up to date" if self.end.up_to_date else "planned" if self.end.dry_run else "done"

    @property
    def warnings(self) -> list[str]:
        return self.end.report.warnings if isinstance(self.end, Result) else []

    @property
    def detail(self) -> str:
        if isinstance(end := self.end, CkptflowError):
            return str(end)
        warned = f"{counted(len(self.warnings), 'warning')}; " if self.warnings else ""
        if end.dry_run:
            return f"{warned}would download {human_size(end.bytes_to_download)}, write {human_size(end.bytes_to_write)}"
        moved = f"downloaded {human_size(end.bytes_downloaded)}, wrote {human_size(end.bytes_written)}"
        return f"{warned}{moved}, reused {human_size(end.bytes_reused)}, {end.seconds:.1f} s"

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.recipe.source,
            "destination": self.recipe.destination,
            "status": self.status,
            "exit_code": self.exit_code,
            "result": self.end.model_dump(mode="json") if isinstance(self.end, Result) else None,
            "error": None if isinstance(self.end, Result) else str(self.end),
        }


def show_outcomes(outcomes: Sequence[Outcome], *, json: bool) -> int:
    """Returns the exit status: that of the first job that failed."""
    if json:
        print_json({"jobs": [outcome.as_json() for outcome in outcomes]})
    else:
        rows = [(item.status, item.recipe.source, item.recipe.destination, item.detail) for item in outcomes]
        print_table(("Outcome", "Source", "Destination", "Detail"), rows)
        warnings = [(item.recipe.destination, text) for item in outcomes for text in item.warnings]
        for destination, text in warnings:
            print(printable(f"Warning for {destination}: {text}"))
        warned = f", with {counted(len(warnings), 'warning')}" if warnings else ""
        print(f"{sum(not item.exit_code for item in outcomes)} of {len(outcomes)} jobs succeeded{warned}.")
    return next((item.exit_code for item in outcomes if item.exit_code), 0)
