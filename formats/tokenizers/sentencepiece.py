"""The pieces of a sentencepiece model, read without that library."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...containers import limits

# A key is a field's number times eight, plus 2 if a length follows.
PIECE = TEXT = 0x0A
TRAINER, KIND = 0x12, 0x18
CONTROL = b"\x03"
NAMED_PIECES = {46 * 8 + 2: ("bos", "<s>"), 47 * 8 + 2: ("eos", "</s>"), 48 * 8 + 2: ("pad", "<pad>")}  # of the trainer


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
    if len(content) > limits.SENTENCEPIECE.most:
        return None
    tokens, controls, trainer = Tokens({}, 0), set[str](), dict[int, bytes]()
    try:
        for key, value in _fields(content):
            if key == PIECE:
                piece = dict(_fields(value))
                text = piece[TEXT].decode(errors="replace")
                tokens.ids[text], tokens.count = tokens.count, tokens.count + 1
                if piece.get(KIND) == CONTROL:
                    controls.add(text)
            elif key == TRAINER:
                trainer.update(_fields(value))
    except LookupError:
        return None
    for key, (role, default) in NAMED_PIECES.items():
        if (text := trainer[key].decode(errors="replace") if key in trainer else default) in controls:
            tokens.special[role] = tokens.ids[text]
    return tokens if tokens.count else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The keys and raw values of a protobuf message's fields. Raises `LookupError` if it is damaged."""
    position = 0

    def varint() -> int:
        nonlocal position
        number = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise IndexError(position)

    while position < len(message):
        kind = (key := varint()) % 8
        size = varint() if kind == 2 else {0: 0, 1: 8, 5: 4}[kind]
        start, position = position, position + size
        if kind == 0:
            varint()
        if position > len(message) or key < 8:
            raise IndexError(position)
        yield key, message[start:position]
