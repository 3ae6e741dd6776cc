"""Settles which side files a job carries, once the model is known, and refuses where one that matters would be lost."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from shlex import quote

from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped
from ...storage import File, Folder
from .. import hf
from ..files import belonging, side_files
from ..files.carried import CARRIED
from ..files.further_weights import Judge, Kind, set_of
from ..files.side_files import Left, Reason
from ..tokenizers import tokenizer_swap

RULES = {Kind.COPY: Reason.COPY, Kind.STATE: Reason.TRAINING, Kind.DATA: Reason.FOREIGN, Kind.UNSURE: Reason.WEIGHTS}
NEVER_CARRIED = (Reason.LINK, Reason.UNREADABLE)


@dataclass(frozen=True)
class Wishes:
    """What a recipe says that bears on side files. `lora` is the location of the adapter's folder, pinned."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    lora: str | None = None
    is_filled: bool = False
    is_cut: bool = False
    gives_tokenizer: bool = False
    gives_config: bool = False


def matches(path: str, patterns: Iterable[str]) -> bool:
    """As `hf upload` matches: `*` crosses folders, and a pattern that ends in a slash is all of that folder."""
    return any(
        fnmatchcase(own, pattern.removeprefix("./") + ("*" if pattern.endswith("/") else ""))
        for pattern in patterns
        for own in (path, path.removeprefix(f"{CARRIED}/"))
    )


def choose(checkpoint: Checkpoint, folder: Folder, wishes: Wishes) -> Checkpoint:
    """With the side files that travel. A file that matters and cannot be read becomes the obstacle."""
    choice = _Choice(checkpoint, folder, wishes)
    choice.judge()
    if wishes.is_filled:
        choice.withhold_real_weights()
    choice.follow_patterns()
    return choice.settled()


def reclaim(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """For reading an output back: its job has chosen these files, whatever their names suggest."""
    left = [item for item in checkpoint.dropped if isinstance(item, Left)]
    found = {item.name: item.file for item in left if item.file and item.name in names}
    for item in left:
        if item.folder and any(name.startswith(item.name) for name in names):
            found |= {name: inner.file for name, inner in _opened(item) if inner.file and name in names}
    return replace(checkpoint, side_files=checkpoint.side_files | found)


class _Choice:
    def __init__(self, checkpoint: Checkpoint, folder: Folder, wishes: Wishes) -> None:
        self._checkpoint, self._folder, self._wishes = checkpoint, folder, wishes
        self._carried = dict(checkpoint.side_files)
        self._left = {item.name: item for item in checkpoint.dropped if isinstance(item, Left)}
        self._doubts: dict[str, str] = {}  # by name, each completes the sentence 'The file ...'
        self._named: set[str] = set()

    def judge(self) -> None:
        """The files whose names do not settle it."""
        if not (unsettled := self._files_left(Reason.FOREIGN, Reason.WEIGHTS, Reason.LINK)):
            return
        storage = self._folder.storage
        self._named = belonging.named(storage, self._checkpoint.config, self._carried, unsettled)
        self._carry(self._named & self._files_left(Reason.FOREIGN).keys())
        sets: dict[str, dict[str, File]] = defaultdict(dict)
        for name, file in self._files_left(Reason.WEIGHTS).items():
            if not matches(name, self._wishes.exclude):
                sets[set_of(name)][name] = file
        is_published = side_files.is_published(self._folder)
        judge = Judge(storage, self._checkpoint, is_published=is_published, is_cut=self._wishes.is_cut)
        verdicts = self._folder.read_headers(
            lambda name: judge.verdict(name, sets[name], is_named=not self._named.isdisjoint(sets[name])), sets
        )
        folders: dict[Kind, set[str]] = defaultdict(set)
        for (name, files), (kind, doubt) in zip(sets.items(), verdicts, strict=True):
            folders[kind] |= {f"{posixpath.dirname(name)}/"} - {"/"}
            self._doubts |= dict.fromkeys(files if doubt else (), doubt)
            if kind is Kind.FURTHER:
                self._carry(files)
            else:
                self._leave(files, RULES[kind])
        self._follow_weights(tuple(folders[Kind.FURTHER]), copies=tuple(folders[Kind.COPY] - folders[Kind.FURTHER]))

    def _follow_weights(self, parts: tuple[str, ...], copies: tuple[str, ...]) -> None:
        """The configs and code in a subfolder go where its weights go."""
        others = self._files_left(Reason.FOREIGN, Reason.AROUND)
        own = {
            name: file
            for name, file in others.items()
            if any(name.startswith(part) and belonging.is_of_part(name.removeprefix(part)) for part in parts)
        }
        self._carry({*own, *belonging.named(self._folder.storage, {}, own, others)})
        inner = tuple(part for part in parts if not any(copy.startswith(part) for copy in copies))
        stale = (name for name in (*self._carried, *self._files_left(Reason.FOREIGN)) if name.startswith(copies))
        self._leave([name for name in stale if name not in self._named and not name.startswith(inner)], Reason.COPY)

    def withhold_real_weights(self) -> None:
        real = [name for name in self._carried if side_files.holds_weights(name)]
        self._leave(real, Reason.WEIGHTS)
        self._doubts |= dict.fromkeys(real, "holds further weights of the model, which --fill does not replace")

    def follow_patterns(self) -> None:
        include, exclude = self._wishes.include, self._wishes.exclude
        for item in [*self._left.values()]:
            inner = dict(_opened(item)) if item.folder and self._looks_into(item) else {}
            if any(matches(name, (*include, *exclude)) for name in inner):
                del self._left[item.name]
                self._left |= inner
        names = [name for name in (*self._carried, *self._left) if name != side_files.CONFIG]
        for option, patterns in (("--include", include), ("--exclude", exclude)):
            if idle := [pattern for pattern in patterns if not any(matches(name, [pattern]) for name in names)]:
                self._checkpoint = self._checkpoint.warn(f"{option} {some(idle)} matches no side file of the source.")
        self._carry([name for name, item in self._left.items() if _can_travel(item) and self._is_included(name)])
        self._leave([name for name in names if matches(name, exclude)], Reason.EXCLUDED)

    def _looks_into(self, item: Left) -> bool:
        is_asked = self._wishes.include or (self._wishes.exclude and item.rule == Reason.ADAPTER)
        return bool(is_asked) and item.rule not in NEVER_CARRIED

    def _is_included(self, name: str) -> bool:
        """As in a shell, only a pattern with a dot of its own takes a hidden file."""
        patterns = self._wishes.include
        return matches(name, [own for own in patterns if _is_hidden(own.removeprefix("./")) or not _is_hidden(name)])

    def settled(self) -> Checkpoint:
        checkpoint = self._with_adapters(self._checkpoint)
        for name, doubt in self._doubts.items():
            if name in self._left and self._left[name].rule != Reason.EXCLUDED:
                can_travel = _can_travel(self._left[name])
                way = f"Carry it as it is with --include {quote(name)}" if can_travel else "Give it as the source"
                cause = f"{name} {doubt}. {way}, or leave it with --exclude {quote(name)}."
                checkpoint = checkpoint.risk("lost-weights", cause)
        others = (item for item in checkpoint.dropped if not isinstance(item, Left))
        return replace(
            checkpoint,
            side_files=self._carried,
            dropped=(*others, *self._listed()),
            obstacle=checkpoint.obstacle or next(self._losses(), None),
        )

    def _with_adapters(self, checkpoint: Checkpoint) -> Checkpoint:
        places: dict[str, list[Left]] = defaultdict(list)
        for item in self._left.values():
            if item.rule == Reason.ADAPTER and (place := _adapter_place(item)):
                places[place].append(item)
        for place, items in places.items():
            if place == self._wishes.lora:
                self._leave([item.name for item in items], Reason.MERGED)
                continue
            within = posixpath.dirname(items[0].name)
            where, pattern = (f"{within}/", quote(f"{within}/")) if within else ("its own folder", "'adapter_*'")
            checkpoint = checkpoint.risk(
                "unmerged-adapter",
                f"The source holds a PEFT adapter in {where}, which the output would lack. Merge it by giving that "
                f"folder as --lora, carry it with --include {pattern}, or leave it with --exclude {pattern}.",
            )
        return checkpoint

    def _losses(self) -> Iterator[str]:
        for name, item in self._left.items():
            awaited = match["name"] if (match := side_files.UNFINISHED.fullmatch(name)) else name
            if awaited != name and (awaited in self._carried or awaited in self._left):
                continue
            if item.rule in (*NEVER_CARRIED, Reason.UNFINISHED) and self._matters(awaited):
                way = "give it with --config" if name == side_files.CONFIG else f"pass --exclude {quote(name)}"
                yield f"{side_files.unusable(item, self._folder)} Or {way}."

    def _matters(self, name: str) -> bool:
        if name == side_files.CONFIG:
            return not self._wishes.gives_config
        if self._wishes.gives_tokenizer and tokenizer_swap.belongs(name):
            return False
        is_named = name in self._named and not belonging.PICTURE_FILE.fullmatch(name)
        return is_named or side_files.is_needed(name)

    def _listed(self) -> Iterator[Dropped]:
        """A folder that stays as a whole, for one reason, is named once."""
        rules: dict[str, set[str | None]] = defaultdict(set)
        for name in (*self._carried, *self._left):
            rules[_top(name)].add(self._left[name].rule if name in self._left else None)
        counts = Counter(map(_top, self._left))
        for name, item in sorted(self._left.items()):
            if len(rules[top := _top(name)]) > 1 or top == f"{CARRIED}/":
                yield Dropped(name, item.rule)
            elif counts.pop(top, 0):
                yield Dropped(top, item.rule)

    def _files_left(self, *rules: str) -> dict[str, File]:
        return {name: item.file for name, item in self._left.items() if item.file and item.rule in rules}

    def _carry(self, names: Iterable[str]) -> None:
        self._carried |= {name: file for name in names if (file := self._left.pop(name).file)}

    def _leave(self, names: Iterable[str], rule: str) -> None:
        for name in names:
            file = self._carried.pop(name, None)
            self._left[name] = replace(self._left.get(name) or Left(name, rule, file), rule=rule)


def _opened(item: Left) -> Iterator[tuple[str, Left]]:
    assert item.folder
    for path, file in item.folder.walk().items():
        rule = item.rule if item.folder.owns(file.location) else Reason.LINK
        yield item.name + path, Left(item.name + path, rule, file)


def _can_travel(item: Left) -> bool:
    """The output's own weights, config and record must be the only ones of their names."""
    is_shadowing = hf.OWN_FILES.fullmatch(item.name) or item.name in (side_files.CONFIG, side_files.RECORD)
    return bool(item.file) and item.rule not in NEVER_CARRIED and not is_shadowing


def _adapter_place(item: Left) -> str | None:
    if item.folder:
        return item.folder.location
    is_adapter = side_files.ADAPTER_FILE.fullmatch(posixpath.basename(item.name))
    return posixpath.dirname(item.file.location) if item.file and is_adapter else None


def _is_hidden(path: str) -> bool:
    return bool(re.search(r"(^|/)\.", path))


def _top(path: str) -> str:
    return "".join(path.partition("/")[:2])


def require_own_files(folder: Folder, files: Iterable[File], option: str) -> None:
    """For the folders that options name, whose files are carried too."""
    for file in files:
        if not folder.owns(file.location):
            raise BadInputError(f"{option}: {side_files.unusable(Left(folder.path_of(file), Reason.LINK), folder)}")


def require_own_files_beside_adapter(folder: Folder, *, gives_tokenizer: bool) -> None:
    """The adapter itself is only read. What lies beside it may be copied."""
    for item in side_files.collect(folder)[1]:
        name = item.name
        if item.rule != Reason.LINK or side_files.ADAPTER_FILE.fullmatch(name) or not isinstance(item, Left):
            continue
        if (not gives_tokenizer) if tokenizer_swap.belongs(name) else side_files.is_needed(name):
            raise BadInputError(f"--lora: {side_files.unusable(item, folder)}")
