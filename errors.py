"""The failures that users see. Each message names the file, tensor or field, and says what to do."""

from collections.abc import Iterable


class CkptflowError(Exception):
    """Base of every expected failure; `exit_code` is the command line's exit status."""

    exit_code = 2

    def __str__(self) -> str:
        return printable(super().__str__())


class BadInputError(CkptflowError):
    """The source, the recipe or the destination is wrong. Trying again cannot help."""


class BadWeightsError(BadInputError):
    """Bad input that only the values show, so that what was staged so far is worthless."""


class UnknownShapesError(BadInputError):
    """Only code that is not at hand could say what tensors the model has."""


class DestinationBusyError(BadInputError):
    """Another job holds the lock."""


class CheckFailedError(CkptflowError):
    """The output differs from the source. Nothing is published."""

    exit_code = 1


class TransientError(CkptflowError):
    """A network or service fault that may pass. These alone are retried."""

    exit_code = 3


class UnusableGpuError(TransientError):
    """A worker of the GPU pool cannot run a model on its GPU. The job that it helps decides what follows."""


class DamagedDownloadError(CkptflowError):
    """A file failed its checksum after parts of it were used, so that the job must start afresh."""

    exit_code = 3


class StoppedError(CkptflowError):
    """Ends a worker thread after the job was interrupted or has failed elsewhere."""

    exit_code = 130


class LeftRunning(KeyboardInterrupt):
    """Ctrl-C has ended the following of a job, and not the job."""


def printable(text: str) -> str:
    """Names come from other people's files, and must not be able to steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def some(names: Iterable[object], limit: int = 4) -> str:
    """List the first few names and count the rest, to keep a message short."""
    listed = [str(name) for name in names]
    rest = len(listed) - limit
    return ", ".join(listed[:limit]) + (f" and {rest} more" if rest > 0 else "")


def human_size(size: float) -> str:
    """A byte count in decimal units, such as `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
