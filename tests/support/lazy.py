"""Torch tensors as expressions, and back."""

import itertools

import torch

from ckptflow.storage import File
from ckptflow.tensors import DType, Stored, evaluate

CONTENTS = {}
NUMBERS = itertools.count()


def lazy(tensor):
    name, content = str(next(NUMBERS)), tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    CONTENTS[name] = content
    dtype = next(dtype for dtype in DType if getattr(torch, dtype.torch_name) == tensor.dtype)
    return Stored.dense(dtype, tuple(tensor.shape), File(name, len(content), name), 0)


def read(file, offset, buffer):
    buffer[:] = memoryview(CONTENTS[file.location])[offset : offset + len(buffer)]


def loaded(tensor, memory=1 << 27):
    content = bytearray()
    for (block,) in evaluate([[(None, tensor)]], read, memory):
        content += block.data
    return torch.frombuffer(content, dtype=getattr(torch, tensor.dtype.torch_name)).reshape(tensor.shape)
