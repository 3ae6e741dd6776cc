"""The commands that run ckptflow as a service."""

from cyclopts import App

from .run import run


def register(app: App) -> None:
    app.command(run)
