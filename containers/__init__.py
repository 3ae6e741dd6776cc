"""How bytes lie in a file. Each container reads headers into lazy tensors, and lays a new file out as segments."""

from .segments import Crc, Segment, size_of, total_size

__all__ = ["Crc", "Segment", "size_of", "total_size"]
