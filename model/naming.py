"""A naming says what a format calls each role, and which roles it fuses. One rule serves both directions."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..errors import BadInputError, some
from ..tensors import Tensor, concatenate, interleave
from ..tensors.expressions import Shape
from .architecture import Architecture, Role
from .checkpoint import DERIVED_RULE, TIED_RULE, Checkpoint, Copy, Dropped
from .families import FAMILIES, portable_architecture
from .spellings import declared_spelling

DERIVED_BUFFER = re.compile(r"(^|\.)(rotary_(pos_)?emb\.inv_freq|position_ids|attn\.(masked_)?bias)$")
PREDICTION_RULE = "multi-token prediction layer"
PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
LAYER_NUMBER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Rule:
    """`name` holds the rows of `modules`. Each is cut into `groups` blocks, and the blocks take turns.

    In `name`, `{layer}` and `{expert}` stand for numbers, and `{parameter}` for `weight` or `bias`.
    A `transposed` matrix is stored [in, out].
    """

    name: str
    modules: tuple[str, ...]
    groups: int = 1
    transposed: bool = False

    def shape(self, parts: list[Shape]) -> Shape:
        shape = (sum(part[0] for part in parts), *parts[0][1:])
        return shape[::-1] if self.transposed else shape

    def fuse(self, parts: list[Tensor]) -> Tensor:
        fused = interleave(parts, 0, self.groups) if len(parts) > 1 else parts[0]
        return fused.transpose() if self.transposed else fused

    def separate(self, fused: Tensor, rows: list[int]) -> list[Tensor]:
        fused = fused.transpose() if self.transposed else fused
        if len(rows) == 1:
            return [fused]
        groups = fused.split(0, self.groups)
        parts, start = [], 0
        for count in rows:
            stop = start + count // self.groups
            parts.append(concatenate([group.slice(0, start, stop) for group in groups]))
            start = stop
        return parts


@dataclass(frozen=True)
class Naming:
    """`respell` brings tensors that are stored under other names of the same naming to those of `rules`."""

    title: str
    rules: Callable[[Architecture], list[Rule]]
    respell: Callable[[Mapping[str, Tensor], Architecture], dict[str, Tensor]] = lambda tensors, _: dict(tensors)

    def bind(self, architecture: Architecture) -> Iterator[tuple[str, Rule, dict[Role, Shape]]]:
        """Each tensor of the model: its name, its rule, and the roles in it."""
        shapes = architecture.shapes()
        by_module = {module: rule for rule in self.rules(architecture) for module in rule.modules}
        for role in shapes:
            rule = by_module[role.module]
            if role.module == rule.modules[0]:
                roles = [role._replace(module=module) for module in rule.modules]
                name = rule.name.format(layer=role.layer, expert=role.expert, parameter=role.parameter)
                yield name, rule, {member: shapes[member] for member in roles}

    def shapes(self, architecture: Architecture) -> dict[str, Shape]:
        return {name: rule.shape(list(roles.values())) for name, rule, roles in self.bind(architecture)}

    def name_of(self, module: str, architecture: Architecture) -> str:
        """The weight of a module that lies outside the layers."""
        return next(rule.name for rule in self.rules(architecture) if module in rule.modules).format(parameter="weight")


def _hugging_face_rules(architecture: Architecture) -> list[Rule]:
    family = FAMILIES[architecture.model_type]
    fused: dict[str, tuple[str, ...]] = {}
    for module, name in family.modules.items():
        name += "" if module == "router_bias" else ".{parameter}"
        fused[name] = (*fused.get(name, ()), module)
    rules = [Rule(name, modules, transposed=modules[0] in family.transposed) for name, modules in fused.items()]
    return [*rules, Rule(family.modules["mlp_norm"] + ".{parameter}", ("moe_norm",))]


HUGGING_FACE = Naming("Hugging Face", _hugging_face_rules, declared_spelling)


def canonical(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Keep exactly the architecture's tensors, in its order. Whatever else is there needs a rule to be dropped."""
    checkpoint = _without_prediction_layers(resolve_tied_head(checkpoint, architecture), architecture)
    expected = checkpoint.naming.shapes(architecture)
    spare = [name for name in checkpoint.tensors if name not in expected]
    if unmapped := [name for name in spare if not DERIVED_BUFFER.search(name)]:
        raise BadInputError(
            f"The {architecture.model_type} model that the config describes has no place for {some(unmapped)}. "
            "Dropping weights could change the model; check that the config belongs to them."
        )
    require_shapes(checkpoint.tensors, expected)
    dropped = tuple(Dropped(name, DERIVED_RULE) for name in spare)
    tensors = {name: checkpoint.tensors[name] for name in expected}
    return replace(checkpoint, tensors=tensors, dropped=checkpoint.dropped + dropped)


def resolve_tied_head(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """A tied model may store its embedding, its head, or both. Leave only the embedding, and the usual spelling."""
    checkpoint = replace(checkpoint, tensors=checkpoint.naming.respell(checkpoint.tensors, architecture))
    embedding, head = (checkpoint.naming.name_of(module, architecture) for module in ("embedding", "head"))
    if (spare := FAMILIES[architecture.model_type].spare_head) and {spare, head} <= checkpoint.tensors.keys():
        tensors = dict(checkpoint.tensors)
        copies = (*checkpoint.copies, Copy(head, f"its copy {spare}", tensors[head], tensors.pop(spare)))
        dropped = (*checkpoint.dropped, Dropped(spare, "copy of the head"))
        checkpoint = replace(checkpoint, tensors=tensors, copies=copies, dropped=dropped)
    if not architecture.tie_word_embeddings or head not in checkpoint.tensors:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    stored_head = tensors.pop(head)
    if embedding not in tensors:
        return replace(checkpoint, tensors={embedding: stored_head, **tensors})
    copy = Copy(embedding, f"{head}, which tie_word_embeddings ties to it", tensors[embedding], stored_head)
    dropped = (*checkpoint.dropped, Dropped(head, TIED_RULE))
    return replace(checkpoint, tensors=tensors, copies=(*checkpoint.copies, copy), dropped=dropped)


def _without_prediction_layers(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Hugging Face numbers them after the counted layers, and Megatron keeps them apart. They change no logit."""
    config, count = checkpoint.config, architecture.num_hidden_layers
    stated = [config[name] for name in PREDICTION_COUNTS if type(config.get(name)) is int]
    layers = range(count, count + max(stated, default=1)) if architecture.model_type == "deepseek_v3" else ()

    def predicts(name: str) -> bool:
        return name.startswith("mtp.layers.") or bool((match := LAYER_NUMBER.match(name)) and int(match[1]) in layers)

    if not (dropped := [Dropped(name, PREDICTION_RULE) for name in checkpoint.tensors if predicts(name)]):
        return checkpoint
    if layers:
        config = config | {name: 0 for name in PREDICTION_COUNTS if name in config or name == PREDICTION_COUNTS[0]}
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not predicts(name)}
    return replace(checkpoint, tensors=tensors, config=config, dropped=(*checkpoint.dropped, *dropped))


def require_shapes(tensors: Mapping[str, Tensor], expected: Mapping[str, Shape]) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise BadInputError(f"The checkpoint lacks {some(missing)}, which its config calls for.")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise BadInputError(
                f"{name} has the shape {list(tensors[name].shape)}, but the config calls for {list(shape)}. "
                "Check that the config belongs to these weights."
            )


def rename(checkpoint: Checkpoint, target: Naming) -> Checkpoint:
    """The same model under another naming."""
    if checkpoint.naming == target:
        return checkpoint
    architecture = portable_architecture(checkpoint.config)
    checkpoint = canonical(checkpoint, architecture)
    by_role: dict[Role, Tensor] = {}
    for name, rule, roles in checkpoint.naming.bind(architecture):
        parts = rule.separate(checkpoint.tensors[name], [shape[0] for shape in roles.values()])
        by_role.update(zip(roles, parts, strict=True))

    tensors = {}
    for name, rule, roles in target.bind(architecture):
        parts = [by_role[role] for role in roles]
        if len(dtypes := {part.dtype for part in parts}) > 1:
            raise BadInputError(f"{name} would join {some(sorted(map(str, dtypes)))} weights. Choose one with --dtype.")
        tensors[name] = rule.fuse(parts)
    return replace(checkpoint, naming=target, tensors=tensors)
