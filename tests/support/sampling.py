"""CONFORMANCE_SAMPLE=N runs N cases of each long conformance suite, drawn with CONFORMANCE_SEED (default 0)."""

import random

from support.environment import OUTER


def sampled(cases):
    cases = list(cases)
    size = min(int(OUTER.get("CONFORMANCE_SAMPLE") or len(cases)), len(cases))
    drawn = random.Random(OUTER.get("CONFORMANCE_SEED", "0")).sample(range(len(cases)), size)
    return [cases[at] for at in sorted(drawn)]
