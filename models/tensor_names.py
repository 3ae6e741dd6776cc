"""What Hugging Face tensor names have in common, whatever the architecture."""


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which layer 2 comes before layer 10."""
    return [(int(part) if part.isdecimal() else -1, part) for part in name.split(".")]
