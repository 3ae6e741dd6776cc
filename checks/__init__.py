"""Evidence that an output is right. A check returns what it established, or raises."""

from .report import MODEL_LEVELS, Check, Evidence, Level, Report

__all__ = ["MODEL_LEVELS", "Check", "Evidence", "Level", "Report"]
