"""The commands that run ckptflow as a service."""

from cyclopts import App

from . import watch
from .jobs import jobs, retry
from .run import run
from .serve import deploy, up, worker


def register(app: App) -> None:
    for command in (run, up, deploy, worker, jobs, retry):
        app.command(command)
    watch.register(app)
