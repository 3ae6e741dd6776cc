"""The pieces of a sentencepiece model."""

from dataclasses import dataclass, field

from ...containers import limits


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
    from google.protobuf.message import DecodeError  # only jobs with such a tokenizer wait for these
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(content if len(content) <= limits.SENTENCEPIECE.most else b"")
    except DecodeError:
        return None
    # protobuf gives bytes for a piece that is not UTF-8, which no sound model has.
    if not model.pieces or not all(piece.HasField("piece") and isinstance(piece.piece, str) for piece in model.pieces):
        return None
    ids = {piece.piece: at for at, piece in enumerate(model.pieces)}
    controls = {piece.piece for piece in model.pieces if piece.type == piece.CONTROL}
    named = {role: getattr(model.trainer_spec, f"{role}_piece") for role in ("bos", "eos", "pad")}
    return Tokens(ids, len(model.pieces), {role: ids[text] for role, text in named.items() if text in controls})
