"""Seeded samples of the slow suites.

CONFORMANCE_SAMPLE=N runs N cases of each long conformance suite, drawn with CONFORMANCE_SEED (default 0).
TEST_SAMPLE=N runs N percent of the tests in each file, and at least one, drawn with TEST_SEED (default 0).
"""

import math
import random
from itertools import groupby

import pytest

from support.environment import OUTER

OLDER_FRAMEWORKS = ("meta", "mindspore", "nemo", "nemo2")  # each takes minutes to install


def sampled(cases):
    cases = list(cases)
    return _drawn(cases, int(OUTER.get("CONFORMANCE_SAMPLE") or len(cases)), OUTER.get("CONFORMANCE_SEED", "0"))


def if_sampled(framework):
    return pytest.mark.skipif(framework not in sampled(OLDER_FRAMEWORKS), reason="not in CONFORMANCE_SAMPLE")


def sampled_tests(tests):
    percent, seed = int(OUTER.get("TEST_SAMPLE") or 100), OUTER.get("TEST_SEED", "0")
    files = ((path, list(own)) for path, own in groupby(tests, lambda test: test.path))
    return [test for path, own in files for test in _drawn(own, math.ceil(len(own) * percent / 100), seed + path.name)]


def _drawn(cases, size, seed):
    return [cases[at] for at in sorted(random.Random(seed).sample(range(len(cases)), min(size, len(cases))))]
