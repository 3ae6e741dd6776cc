"""The model's config from a Lightning pickle or from YAML, as plain data with its interpolations resolved."""

import re
from typing import Any

from ...containers import limits
from ...containers.torch.pickle_reader import Inert, fields_of, origin_of
from ...errors import BadInputError
from ...model import Config

INTERPOLATION = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
ARITHMETIC = re.compile(
    r"\$\{(multiply|sum):\s*(\d{1,18})\s*,\s*(\d{1,18})\s*\}"
)  # the two resolvers that NeMo registers
INDEX = re.compile(r"[0-9]{1,18}")
TITLE = "The NeMo config"
WRAPPERS = ("cfg", "model")
SIZES = ("hidden_size", "encoder")
OF_THE_RUN = re.compile(r"^(data|optim|nsys_profile|peft)$|_(ds|dir|path|batch_size)$")
DEEPEST = 40

Path = tuple[Any, ...]


def from_pickle(saved: Any, where: str) -> Config:
    """Empty if the checkpoint has none. OmegaConf keeps the whole training config above the model's."""
    node = saved.get("cfg", saved) if isinstance(saved, dict) else saved
    if isinstance(content := fields_of(node).get("_content"), dict):
        node = content.get("cfg", node)
    root = node
    for _ in range(DEEPEST):
        root = fields_of(root).get("_parent") or root
    try:
        budget = limits.Budget(f"The config in {where}")
        fields, above = _plain(node, where, (), budget), _plain(root, None, (), budget)
    except RecursionError:
        raise BadInputError(f"The hyper_parameters of {where} contain themselves.") from None
    return resolve(fields, above if isinstance(above, dict) else {}) if isinstance(fields, dict) else {}


def from_yaml(content: Config) -> Config:
    """A model_config.yaml, an hparams.yaml, or a whole training config."""
    wrapped = (content[name] for name in WRAPPERS if isinstance(content.get(name), dict))
    return resolve(content if is_complete(content) else next(wrapped, content), content)


def is_complete(fields: Config) -> bool:
    return any(name in fields for name in SIZES)


def overridden(own: Config, given: Config | None) -> Config:
    """A whole config replaces the checkpoint's, as in NeMo. A few fields change only themselves."""
    if given is None:
        return own
    given = from_yaml(given)
    return given | {"target": given.get("target") or own.get("target")} if is_complete(given) else _overlay(own, given)


def _overlay(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: _overlay(below.get(name), value) for name, value in above.items()}
    return above


def _plain(node: Any, where: str | None, path: Path, budget: limits.Budget) -> Any:
    """Without `where`, objects that are not plain data become null."""
    budget.spend(node)
    state, origin = fields_of(node), origin_of(node)
    if "_content" in state or "_val" in state:
        return _plain(state.get("_content", state.get("_val")), where, path, budget)
    if isinstance(node, dict):
        return {
            key: _plain(value, where, (*path, key), budget) for key, value in node.items() if isinstance(key, str | int)
        }
    if isinstance(node, list | tuple):
        return [_plain(value, where, (*path, at), budget) for at, value in enumerate(node)]
    if isinstance(node, Inert) and origin.startswith("pathlib."):
        parts = [str(_plain(part, where, path, budget)) for part in node.args]
        return re.sub("^//", "/", "/".join(parts))
    if node is None or isinstance(node, str | int | float):
        return node
    if where:
        raise BadInputError(
            f"The config in {where} has {'.'.join(map(str, path))} = {node!r:.80}, which is not plain data. "
            "Give the run's hparams.yaml with --config."
        )
    return None


def resolve(fields: Config, above: Config) -> Config:
    """What cannot be resolved stays as it is."""
    root, budget = above | {"model": fields}, limits.Budget(TITLE)

    def look_up(match: re.Match[str], path: Path, depth: int) -> Any:
        keys = tuple(int(key) if INDEX.fullmatch(key) else key for key in re.findall(r"[\w-]+", match[2]))
        for place in [(*path[: -len(match[1])], *keys)] if match[1] else [keys, ("model", *keys)]:
            try:
                value: Any = root
                for key in place:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                continue
            return visit(value, place, depth + 1)
        return match[0]

    def visit(value: Any, path: Path, depth: int) -> Any:
        budget.spend(value)
        if isinstance(value, dict):
            return {key: visit(member, (*path, key), depth) for key, member in value.items()}
        if isinstance(value, list):
            return [visit(member, (*path, at), depth) for at, member in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        if depth > DEEPEST:
            raise BadInputError(f"The NeMo config's {'.'.join(map(str, path[1:]))} = {value:.80} refers to itself.")
        if match := INTERPOLATION.fullmatch(value):
            return look_up(match, path, depth)
        value = INTERPOLATION.sub(lambda match: str(look_up(match, path, depth)), value)
        if match := ARITHMETIC.fullmatch(value):
            return int(match[2]) * int(match[3]) if match[1] == "multiply" else int(match[2]) + int(match[3])
        return value

    try:
        resolved: Config = visit(fields, ("model",), 0)
    except RecursionError:
        raise limits.NESTING.exceeded(TITLE) from None
    limits.require_bounded([resolved], limits.YAML.most, TITLE)
    limits.require_counts(resolved, TITLE)
    return resolved


def without_unresolved(fields: Config) -> tuple[Config, list[str]]:
    """NeMo resolves a whole config on loading, so a reference to what the archive lacks would stop it.

    Settings of the run become null. One that may shape the model must not fall back to a default, and is refused.
    """
    lost = []

    def visit(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: visit(member, (*path, key)) for key, member in value.items()}
        if isinstance(value, list):
            return [visit(member, (*path, at)) for at, member in enumerate(value)]
        if not (isinstance(value, str) and INTERPOLATION.search(value)):
            return value
        lost.append(f"{'.'.join(map(str, path))} = {value:.80}")
        if not OF_THE_RUN.search(str(path[0])) and not value.startswith(("${trainer.", "${exp_manager.")):
            raise BadInputError(
                f"The NeMo config has {lost[-1]}, which the checkpoint cannot resolve. "
                "Give the run's hparams.yaml with --config."
            )
        return None

    return visit(fields, ()), lost
