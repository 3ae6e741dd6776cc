"""A small random image for a model with a vision tower, made from its config. No processor is needed."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

Inputs = dict[str, torch.Tensor]
MARKS = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")  # inputs that say which tokens are an image's
AROUND = 4  # ordinary tokens before the image, and as many after it


def has_tower(module: Any) -> bool:
    return "pixel_values" in inspect.signature(module.forward).parameters


def prompt(module: Any, tokens: list[int], device: str) -> Inputs:
    """An image among `tokens`, in the first layout of pixels that the tower takes. It runs the tower."""
    takes, failures = inspect.signature(module.forward).parameters, []
    for pixels in _layouts(module.config, takes):
        pixels = {name: value.to(device) for name, value in pixels.items()}
        try:
            count = _token_count(module, pixels)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            failures.append(error)
            continue
        marks = [0] * len(tokens[:AROUND]) + [1] * count + [0] * len(tokens[-AROUND:])
        ids = [*tokens[:AROUND], *[module.config.image_token_id] * count, *tokens[-AROUND:]]
        rows = {"input_ids": ids} | {name: marks for name in MARKS if name in takes}
        return pixels | {name: torch.tensor([row], device=device) for name, row in rows.items()}
    raise failures[0]


def _layouts(config: Any, takes: Any) -> Iterator[Inputs]:
    vision, generator = config.vision_config, torch.Generator().manual_seed(0)

    def stated(*names: str, default: int = 1) -> int:
        values = (getattr(own, name, None) for name in names for own in (vision, config))
        return next((value if isinstance(value, int) else value[0] for value in values if value), default)

    def noise(*shape: int) -> Inputs:
        return {"pixel_values": torch.rand(shape, generator=generator)}

    patch, channels = stated("patch_size"), stated("in_channels", "num_channels", default=3)
    merged = stated("spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size")
    height, width = 2 * merged, 3 * merged  # in patches
    if "image_grid_thw" in takes:
        grid = {"image_grid_thw": torch.tensor([[1, height, width]])}
        yield grid | noise(height * width, channels * stated("temporal_patch_size", "patch_temporal") * patch**2)
        yield grid | noise(height * width, channels, patch, patch)
    elif "image_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(width), torch.arange(height))
        yield {"image_position_ids": places[None]} | noise(1, height * width, channels * patch**2)
    else:
        whole = stated("image_size", default=patch * height)
        side = min(whole, patch * height) if merged > 1 else whole  # a tower that merges patches takes any size
        sizes = {"image_sizes": torch.tensor([[side, side]])} if "image_sizes" in takes else {}
        yield sizes | noise(1, channels, side, side)
        yield noise(1, channels, side, side)
        yield from (sizes | noise(1, tiles, channels, side, side) for tiles in (1, 2))


def _token_count(module: Any, pixels: Inputs) -> int:
    owner = module if hasattr(module, "get_image_features") else module.base_model
    features = owner.get_image_features(**pixels, return_dict=True).pooler_output
    return (
        sum(part[..., 0].numel() for part in features)
        if isinstance(features, list | tuple)
        else features[..., 0].numel()
    )
