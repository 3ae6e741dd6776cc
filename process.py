"""Settings for a process that is ckptflow's alone. A program that imports the package keeps its own."""

import atexit
import ctypes
import gc
import os

M_ARENA_MAX = -8  # in glibc's malloc.h


def tune() -> None:
    gc.set_threshold(200_000, 20, 100)  # planning builds millions of objects, and no cycles
    atexit.register(gc.freeze)  # or the interpreter searches them all once more as it ends
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # or some products on a GPU need a C compiler
    # With an arena for each thread, glibc keeps as many sets of freed network buffers.
    if hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        libc.mallopt(M_ARENA_MAX, 1)
