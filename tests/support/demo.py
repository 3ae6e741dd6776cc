"""The main job, as the README gives it."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGUMENTS = f"convert {MODEL} out/smol --layers 4 --to megatron --tp 3"
