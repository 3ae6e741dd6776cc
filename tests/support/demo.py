"""The main job, as the README gives it, and its model at a fixed commit."""

import subprocess
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PINNED = f"{MODEL}@{COMMIT}"
ARGUMENTS = f"convert {MODEL} out/smol --layers 4 --to megatron --tp 3"
PINNED_ARGUMENTS = ARGUMENTS.replace(MODEL, PINNED)
FETCH = f"""
import sys, huggingface_hub
for name in ("config.json", "model.safetensors"):
    huggingface_hub.hf_hub_download({MODEL!r}, name, revision={COMMIT!r}, local_dir=sys.argv[1])
"""


def original(folder, env):
    """As the Hub's own client downloads it."""
    subprocess.run([sys.executable, "-c", FETCH, folder], env=env, check=True)
    return folder
