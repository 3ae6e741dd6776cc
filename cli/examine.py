"""The commands that only read checkpoints."""

from cyclopts import App

from .diff_command import diff
from .inspect_command import inspect


def register(app: App) -> None:
    app.command(inspect)
    app.command(diff)
