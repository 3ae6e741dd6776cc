"""Counts as people read them."""


def human_count(count: int) -> str:
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
