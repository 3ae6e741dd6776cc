"""Where units wait, on disk or on S3, until the whole output has been checked."""

from pathlib import Path

from ...storage import Storage
from ...storage.files import S3_SCHEME
from .base import Sink, Staging
from .disk import DiskStaging

__all__ = ["DiskStaging", "Sink", "Staging", "open_staging"]


def open_staging(storage: Storage, root: str, guarded: str) -> Staging:
    if not root.startswith(S3_SCHEME):
        return DiskStaging(Path(root), guarded)
    from .bucket import BucketStaging  # its client is slow to import

    return BucketStaging(storage, root, guarded)
