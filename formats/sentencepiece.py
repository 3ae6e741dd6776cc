"""The pieces of a sentencepiece model, read without that library."""

from collections.abc import Iterator
from dataclasses import dataclass, field

CONTROL = 3
NAMED_PIECES = {46: ("bos", "<s>"), 47: ("eos", "</s>"), 48: ("pad", "<pad>")}  # by their fields in TrainerSpec


@dataclass
class Tokens:
    """`special` has the ids of `bos`, `eos` and `pad`, where there are such tokens."""

    ids: dict[str, int]
    count: int
    special: dict[str, int] = field(default_factory=dict)

    def add(self, *tokens: str) -> None:
        for token in tokens:
            if token not in self.ids:
                self.ids[token], self.count = self.count, self.count + 1


def parse(content: bytes) -> Tokens | None:
    """None if this is no sentencepiece model."""
    try:
        pieces = [dict(_fields(value)) for number, value in _fields(content) if number == 1]
        trainer = next((dict(_fields(value)) for number, value in _fields(content) if number == 2), {})
        tokens = Tokens({piece[1].decode(errors="replace"): at for at, piece in enumerate(pieces)}, len(pieces))
        for number, (role, default) in NAMED_PIECES.items():
            at = tokens.ids.get(trainer[number].decode(errors="replace") if number in trainer else default)
            if at is not None and pieces[at].get(3) == bytes([CONTROL]):
                tokens.special[role] = at
    except LookupError:
        return None
    return tokens if pieces else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The numbers and raw values of a protobuf message's fields."""
    position = 0

    def varint() -> int:
        nonlocal position
        start = position
        while message[position] & 0x80 and position - start < 9:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(message[start:position]))

    while position < len(message):
        number, kind = divmod(varint(), 8)
        size = varint() if kind == 2 else {0: 0, 1: 8, 5: 4}[kind]
        start, position = position, position + size
        if kind == 0:
            varint()
        if position > len(message):
            raise IndexError(position)
        yield number, message[start:position]
