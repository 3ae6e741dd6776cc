"""Settings for a process that is ckptflow's alone. A program that imports the package keeps its own."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading

M_ARENA_MAX = -8  # in glibc's malloc.h


def tune() -> None:
    sys.unraisablehook = _interrupt_again
    gc.set_threshold(200_000, 20, 100)  # planning builds millions of objects, and no cycles
    atexit.register(gc.freeze)  # or the interpreter searches them all once more as it ends
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # or some products on a GPU need a C compiler
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it opens the metadata of every installed package
    # With an arena for each thread, glibc keeps as many sets of freed network buffers.
    if hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        libc.mallopt(M_ARENA_MAX, 1)
        # It keeps freed memory up to twice the largest block freed so far. Else NumPy's temporaries fault in anew.
        bytes(4 << 20)


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised within a finaliser, even by Ctrl-C or by Prefect's handler of SIGTERM."""
    error = lost.exc_value
    number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else getattr(error, "signal", None)
    if isinstance(number, int) and not isinstance(error, Exception):
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, number)).start()
    else:
        sys.__unraisablehook__(lost)
