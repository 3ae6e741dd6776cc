"""Where each block lies among Megatron-Core's keys, in Transformer Engine's spelling."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from ...errors import BadInputError
from ...families.common.registry import family
from ...model import Model, Naming, Rule
from ...model.blocks.ends import Head, Predictor
from ...model.blocks.loose import Loose
from ...model.rules import modules
from ...model.structure import PREDICTOR, TEXT, Place
from ...tensors import Tensor
from .blocks import entries
from .blocks.experts import has_mixed_layers

LAYERS = "decoder.layers."
ATTENTION = "self_attention"
PREDICTION = "mtp.layers."
EXTRA_STATE = "_extra_state"
EXTRA_STATE_RULE = "_extra_state entry (FP8 scaling history, or nothing)"
OBJECT_RULE = "pickled object"
TRAINING_STATE_RULE = "optimizer, scheduler or RNG state"


class Site(NamedTuple):
    """A block's keys start with `stack`, then `number` if it has one, then `inner`.

    Where torch_dist stacks them, `number` is their place among `depth`. `layer` is Core's number for a layer of the
    language model, by which it goes to a pipeline stage.
    """

    stack: str
    number: int | None = None
    depth: int | None = None
    layer: int | None = None
    inner: str = ""
    suffix: str = ""  # of the block's own module, where its kind is stacked apart

    def of(self, name: str, depth: int) -> "Site":
        """Only the block's own module is stacked apart. Its norms lie among all `depth` layers."""
        is_outside = self.suffix and f"{ATTENTION}{self.suffix}." not in name
        return self._replace(number=self.layer, depth=depth, suffix="") if is_outside else self

    @property
    def prefix(self) -> str:
        return self.stack if self.number is None else f"{self.stack}{self.number}.{self.inner}"


def has_key_per_layer(model: Model) -> bool:
    megatron, facts = family(model.family).megatron, model.facts
    return bool(
        megatron.is_hybrid or has_mixed_layers(facts) or facts.linear_layers or megatron.has_key_per_layer(facts)
    )


@lru_cache(8)
def sites(model: Model, on_disk: bool) -> dict[Place, Site]:
    megatron, places = family(model.family).megatron, list(model.places())
    in_text = [place for place in places if place.component == TEXT and place.layer is not None]
    is_stacked, total = on_disk and not has_key_per_layer(model), megatron.layer_count(model)
    suffixes = {place: megatron.stacked_apart(place.block) if is_stacked else "" for place in in_text}
    counts, seen, found = Counter(suffixes.values()), Counter[str](), {}
    blocks = accumulate(not isinstance(place.block, Loose) for place in in_text)
    for so_far, (place, suffix) in zip(blocks, suffixes.items(), strict=True):
        layer = so_far - 1 if megatron.is_hybrid else place.layer
        number, count = (seen[suffix], counts[suffix]) if suffix else (layer, total)
        found[place] = Site(megatron.prefix + LAYERS, number, count if is_stacked else None, layer, suffix=suffix)
        seen[suffix] += 1
    for place in places:
        if place.layer is None:
            found[place] = Site(megatron.prefix if place.component == TEXT else "")
        elif place.component == PREDICTOR:
            inner = "transformer_layer." if on_disk else "mtp_model_layer."
            inner = f"mtp_model_layer.layers.{place.position - 1}." if megatron.is_hybrid else inner
            inner = "" if isinstance(place.block, Predictor) else inner
            found[place] = Site(megatron.prefix + PREDICTION, place.layer, inner=inner)
        elif place.component in megatron.beside_layers:  # its number is the same on every stage
            found[place] = Site(f"{megatron.beside_layers[place.component]}{place.layer}.", layer=place.layer)
        elif place.component != TEXT:
            count = len(model.components[place.component].layers)
            found[place] = Site(megatron.stacks[place.component], place.layer, count if on_disk else None)
    return found


def _rules(on_disk: bool, model: Model, place: Place) -> Sequence[Rule]:
    megatron, site = family(model.family).megatron, sites(model, on_disk)[place]
    rules = [*megatron.rules(model).get(place.component, ())]
    if isinstance(place.block, Head) and megatron.is_hybrid:
        rules += modules("head", norm="decoder.final_norm")
    if entry := entries().get(type(place.block)):
        rules += [*(entry.on_disk if on_disk else ()), *entry.rules]
    for usual, own in {ATTENTION: ATTENTION + site.suffix, **megatron.renamed}.items():
        rules = [replace(rule, name=rule.name.replace(f"{usual}.", f"{own}.")) for rule in rules]
    rules = [replace(rule, name=site.of(rule.name, len(model.text.layers)).prefix + rule.name) for rule in rules]
    return [*rules, *(_rules(False, model, place) if on_disk and (site.suffix or site.inner) else ())]


TORCH_DIST = Naming("Megatron-Core", partial(_rules, True), has_room_for_unused=True)
IN_MEMORY = Naming("Megatron-Core", partial(_rules, False), has_room_for_unused=True)


def is_parameter(name: str) -> bool:
    """Whether an optimizer trains it."""
    return not name.endswith((EXTRA_STATE, ".expert_bias"))


def unique(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if result.setdefault(name, tensor) is not tensor:
            raise BadInputError(f"The checkpoint holds {name} twice, under different spellings.")
    return result
