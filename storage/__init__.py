"""Moves bytes, and knows nothing of tensors: local disk, S3 and the Hub behind one small interface."""

from .access import Storage
from .files import File, Listing, Range, is_inside, merge_ranges
from .folder import Folder

__all__ = ["File", "Folder", "Listing", "Range", "Storage", "is_inside", "merge_ranges"]
