"""What Hugging Face tensor names have in common, whatever the architecture."""

import re

FIRST_INDEX = re.compile(r"(.+?\.)(0|[1-9][0-9]{0,8})(\..+)?")
TOWER = re.compile(
    r"vision|visual|image|video|audio|speech|sound|projector|talker|qformer|perceiver|connector|resampler|codec|vqmodel"
    r"|token2wav|code2wav|protein_encoder|depth_decoder|(^|[._])(vit|vpm|apm|tts|sam|t2u)[._]"
)
DERIVED_BUFFER = re.compile(r"(^|\.)(rotary_(pos_)?emb\.inv_freq|position_ids|attn\.(masked_)?bias)$")


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which layer 2 comes before layer 10."""
    return [(int(part) if part.isdecimal() else -1, part) for part in name.split(".")]


def first_index(name: str) -> tuple[str, int, str] | None:
    """`model.layers.3.mlp.weight` is `model.layers.`, 3 and `.mlp.weight`."""
    match = FIRST_INDEX.fullmatch(name)
    return (match[1], int(match[2]), match[3] or "") if match else None
