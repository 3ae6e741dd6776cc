"""A diff in a screenful: like differences are one line, and the largest come first."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from ..checks.bytes.mistakes import CAST, NUMBER
from ..errors import some
from ..pipeline.inspecting.difference import Diff, TensorDifference
from ..pipeline.report.presentation import Rows
from ..pipeline.report.wording import counted

MOST_GROUPS = 12
SUBJECTS = {"tokenizer": "Tokenizer", "chat_template": "Template", "generation_config": "Generation"}


def headline(found: Diff, atol: float | None) -> str:
    if found.equal:
        return f"The checkpoints are equal{f' within {atol:g}' if atol else ''}: {found.compared} tensors match."
    return f"The checkpoints differ: {found.compared - len(found.tensors)} of {found.compared} shared tensors match."


def rows(found: Diff, *, each_tensor: bool) -> Rows:
    lines = [("A", found.a), ("B", found.b)]
    lines += [("Config", f"{name}: {pair.a!r:.80} in A, {pair.b!r:.80} in B") for name, pair in found.config.items()]
    lines += [(SUBJECTS[subject], text) for subject, texts in found.side_files.items() for text in texts]
    for label, start, names in (("Missing", "B lacks", found.missing), ("Spare", "only B has", found.spare)):
        listed = names if each_tensor else [_pattern(alike) for alike in _by_pattern(names)]
        lines += [(label, f"{start} {some(listed, len(names) if each_tensor else MOST_GROUPS)}")] if names else []
    lines += [("Found", text) for text in found.findings]
    groups = [[name] for name in found.tensors] if each_tensor else _alike(found.tensors)
    shown = len(groups) if each_tensor else MOST_GROUPS
    lines += [("Tensor", f"{_pattern(names)}: {_described(names, found.tensors)}") for names in groups[:shown]]
    if rest := sum(map(len, groups[shown:])):
        lines.append(("Tensor", f"and {rest} more that differ no further. --tensors lists each."))
    return lines + [("Note", text) for text in found.notes]


def _alike(tensors: dict[str, TensorDifference]) -> list[list[str]]:
    """In the order of each group's largest. A cast is said once, among the findings."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, own in tensors.items():
        if own.mistake != CAST:
            groups[NUMBER.sub("*", name), own.dtypes, str(own.shapes), own.mistake].append(name)
    return [*groups.values()]


def _by_pattern(names: Iterable[str]) -> list[list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[NUMBER.sub("*", name)].append(name)
    return [*groups.values()]


def _pattern(names: list[str]) -> str:
    """Such as layers.{0-3,7}.mlp.weight."""
    columns = zip(*map(NUMBER.findall, names), strict=True)
    return NUMBER.sub(lambda _number: _ranges(sorted({*map(int, next(columns))})), names[0])


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spelled = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{{{spelled}}}" if numbers[1:] else spelled


def _described(names: list[str], tensors: dict[str, TensorDifference]) -> str:
    """The first differs most."""
    first = tensors[names[0]]
    parts = [counted(len(names), "tensor")] if names[1:] else []
    parts += [f"{a} in A, {b} in B" for a, b in (first.dtypes, first.shapes) if a != b]
    if first.count:
        count, total = sum(tensors[name].count or 0 for name in names), len(names) * math.prod(first.shapes[0])
        where = f"in {names[0][: [*NUMBER.finditer(names[0])][-1].end()]} " if names[1:] else ""
        parts.append(f"{count:,} of {total:,} values differ, by up to {first.largest_error:.3g} {where}at {first.at}")
    return "; ".join([*parts, first.mistake] if first.mistake else parts)
