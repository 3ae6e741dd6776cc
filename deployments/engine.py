"""The process of one run. A Ctrl-C in the worker's terminal is the worker's to answer, which hands the run back."""

import runpy
import signal

from .. import process

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.tune()
    runpy.run_module("prefect.engine", run_name="__main__")
