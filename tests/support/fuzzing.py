"""Runs seeded examples within bounds of time and memory. FUZZ_EXAMPLES and FUZZ_SEED choose them."""

import os
import random
import resource
import signal
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES") or 300)
SEED = os.environ.get("FUZZ_SEED") or "0"
ONLY = os.environ.get("FUZZ_ONLY")
CPU_SECONDS = 20
MEMORY = 2 << 30


class HangError(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for bad input."""


@contextmanager
def bounded():
    """Counts CPU time, which a busy machine does not stretch. Memory is bounded on Linux only."""

    def give_up(*_):
        raise HangError

    handler, limit = signal.signal(signal.SIGPROF, give_up), resource.getrlimit(resource.RLIMIT_DATA)
    if (usage := Path("/proc/self/statm")).exists() and limit[1] == resource.RLIM_INFINITY:
        used = int(usage.read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, limit[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limit)


def fuzz(name, example, share=1.0):
    """`example(rng)` names its outcome, or raises. Fails with one example of each kind of fault."""
    outcomes, faults = Counter(), {}
    for number in [int(ONLY)] if ONLY else range(max(1, round(EXAMPLES * share))):
        try:
            with bounded(), warnings.catch_warnings(action="ignore"):
                outcomes[example(random.Random(f"{SEED} {name} {number}"))] += 1
        except (Exception, HangError) as error:
            frames = [
                f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)
            ]
            report = f"FUZZ_SEED={SEED} FUZZ_ONLY={number}: {error!r:.400} at {' '.join(frames[-6:])}"
            faults.setdefault((type(error), frames[-1]), " ".join([report, *getattr(error, "__notes__", ())]))
            outcomes["fault"] += 1
    print(f"\n{name}: {dict(outcomes)}")
    assert not faults, "\n".join(faults.values())
    return outcomes
