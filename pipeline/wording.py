"""Counts and names as people read them."""


def printable(text: str) -> str:
    """Names come from other people's files, and must not be able to steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def human_count(count: int) -> str:
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
