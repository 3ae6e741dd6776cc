"""The commands that only read checkpoints."""

from cyclopts import App

from .inspect_command import inspect


def register(app: App) -> None:
    app.command(inspect)
