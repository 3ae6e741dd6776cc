"""All that relies on private names of huggingface_hub. tests/storage/test_hub_internals.py holds it to them."""

import logging

from huggingface_hub import CommitOperationAdd

RETRY_LOG = logging.getLogger("huggingface_hub.utils._http")  # names each address that the client tries again


def is_ignored(addition: CommitOperationAdd) -> bool:
    """Whether the Hub, once asked how to take the file, said that the commit would leave it out."""
    return bool(addition._should_ignore)
