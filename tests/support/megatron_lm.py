"""Jobs for Megatron-LM's own `pretrain`, in the environment of the bridge oracle."""

import shlex

from support.oracles import bridge_failures

START = "Megatron-LM with "


def flags_of(result):
    """None for a model that Megatron-LM cannot express."""
    return shlex.split(result.how_to_load.removeprefix(START)) if result.how_to_load.startswith(START) else None


def failures_of(jobs):
    return bridge_failures(jobs, "megatron_lm.py")
