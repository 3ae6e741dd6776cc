"""What comes before and after the layers of a language model, and around those of a prediction layer."""

from collections.abc import Iterable, Iterator

from ..partition import COPY, ROWS
from .base import Block, Part, Stated, Stream, block

PREDICTOR_SETTINGS = "predictor_settings"  # config fields that only concern prediction layers; they are handed on


@block
class Embedding(Block):
    slot = "embedding"

    vocab_size: int
    max_position_embeddings: int
    scaled_embedding: bool = False  # by the root of hidden_size, at run time
    position_embedding_type: str = "rope"  # or learned_absolute, or none

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield Part("tokens", (self.vocab_size, stream.hidden_size), ROWS)
        if self.position_embedding_type == "learned_absolute":
            yield Part("positions", (self.max_position_embeddings, stream.hidden_size), COPY)


@block
class Head(Block):
    slot = "head"

    vocab_size: int
    tie_word_embeddings: bool = False
    normalized_head: bool = False  # each row is scaled to unit length at run time
    final_logit_softcapping: float | None = None

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield from stream.norm("norm")
        if not self.tie_word_embeddings:
            yield Part("tokens", (self.vocab_size, stream.hidden_size), ROWS)


@block
class Predictor(Block):
    """Joins the next token's embedding to the hidden state, for the other blocks of its layer."""

    slot = "predictor"

    def parts(self, stream: Stream) -> Iterator[Part]:
        yield from stream.norm("embedding_norm")
        yield from stream.norm("hidden_norm")
        yield Part("projection", (stream.hidden_size, 2 * stream.hidden_size), ROWS)
        yield from stream.norm("norm")

    @classmethod
    def moot(cls, facts: Stated) -> Iterable[str]:
        # They change no logit, and the tensors show whether they are there.
        return ["num_nextn_predict_layers", "predictor_blocks", PREDICTOR_SETTINGS]
