"""Evidence that an output is right. A check returns what it established, or raises."""

from .report import Check, Level, Report

__all__ = ["Check", "Level", "Report"]
