"""The commands that run ckptflow as a service."""

from cyclopts import App


def register(app: App) -> None:
    """Add these commands to the app."""
