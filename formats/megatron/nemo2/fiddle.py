"""The JSON graph in which the fiddle library stores calls, as NeMo's io.json does. Nothing that it names is run."""

import re
from dataclasses import dataclass
from typing import Any

from ....containers import limits
from ....errors import BadInputError
from ..settings.providers import TARGET, Symbol

Node = Any
ATTRIBUTE = re.compile(r"Attr\(name='(.*)'\)")
ROOT = "<root>"


@dataclass(frozen=True)
class ConfigCall:
    target: str
    arguments: dict[str, Any]


def read_call(graph: dict[str, Any], path: str, where: str) -> dict[str, Any]:
    """The arguments of the call at a path, with its callable under `_target_`. Calls among them are given by name."""

    budget = limits.Budget(where)

    def follow(node: Node) -> Node:
        budget.spend(node)
        return graph["objects"][node["key"]] if isinstance(node, dict) and node["type"] == "ref" else node

    def attributes(node: Node) -> dict[str, Node]:
        return {match[1]: item for key, item in follow(node)["items"] if (match := ATTRIBUTE.fullmatch(key))}

    def value(node: Node) -> Any:
        if not isinstance(node := follow(node), dict):
            return node
        if node["type"] in ("leaf", "pyref"):
            return node["value"] if node["type"] == "leaf" else f"{node['module']}.{node['name']}"
        if node["type"]["module"].startswith("fiddle."):
            return value(attributes(node["metadata"])["fn_or_cls"])
        return [value(item) for _, item in node["items"]]

    try:
        node = next(node for node in graph["objects"].values() if path in node.get("paths", ()))
        arguments = {name: value(item) for name, item in attributes(node).items()} | {TARGET: value(node)}
    except (StopIteration, KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise BadInputError(f"{where} is damaged, or is not NeMo's: it has no readable {path}.") from None
    limits.require_bounded([arguments], 0, where)
    return arguments


def write_graph(root: ConfigCall) -> dict[str, Any]:
    objects: dict[str, Node] = {}

    def node(value: Any, path: str) -> Node:
        if isinstance(value, Symbol):
            return (
                _named(value.path)
                if value.keywords is None
                else call(value.path, value.keywords, path, "partial.Partial")
            )
        if isinstance(value, ConfigCall):
            return call(value.target, value.arguments, path, "config.Config")
        if isinstance(value, tuple | list):
            items = [[f"Index(index={at})", item] for at, item in enumerate(value)]
            return {"type": _named(f"builtins.{type(value).__name__}"), "items": items, "metadata": None}
        return value

    def call(target: str, arguments: dict[str, Any], path: str, kind: str) -> Node:
        empty = {"type": _named("builtins.dict"), "items": [], "metadata": node((), path)}
        about = {"fn_or_cls": _named(target), "argument_names": node(tuple(arguments), path)}
        about |= {"argument_tags": empty, "argument_history": empty}
        metadata = _named("fiddle._src.config.BuildableTraverserMetadata")
        key = path.rpartition(".")[2].strip("<>")
        objects[key] = {
            "type": _named(f"fiddle._src.{kind}"),
            "items": _attributes({name: node(item, f"{path}.{name}") for name, item in arguments.items()}),
            "metadata": {"type": metadata, "items": _attributes(about), "metadata": metadata},
            "paths": [path],
        }
        return {"type": "ref", "key": key}

    return {"root": node(root, ROOT), "objects": objects, "refcounts": dict.fromkeys(objects, 1), "version": "0.0.1"}


def _named(path: str) -> Node:
    module, _, name = path.rpartition(".")
    return {"type": "pyref", "module": module, "name": name}


def _attributes(nodes: dict[str, Node]) -> list[list[Node]]:
    return [[f"Attr(name='{name}')", node] for name, node in nodes.items()]
