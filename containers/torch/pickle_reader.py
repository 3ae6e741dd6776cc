"""Parses pickles without importing or running anything that they name.

Python's own unpickler cannot be bounded: one memo index makes it take gigabytes, a deep tuple as a key crashes it, and
it lets a pickle set the attributes of whatever a stand-in returns.
"""

import io
import pickletools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import BadInputError
from .. import limits

StandIns = Mapping[str, Callable[..., Any]]
# By class. One is called where an object of it begins, with the class on the stack, and says whether it has read it.
Shortcuts = Mapping[str, Callable[["Machine"], bool]]

ORDERED_DICT, SIZE, SET = "collections.OrderedDict", "torch.Size", "builtins.set"
MOST_ARGUMENTS = 16  # of a stand-in
LONGEST_NAME = 1024
LONGEST_INTEGER = 2048  # in bits; a much longer one cannot be printed
LARGEST_KEY = 64  # values in a tuple, which is hashed anew each time
FREE_SLOTS = 256  # of the memo, which may be filled in any order
BYTES_PER_OBJECT = 4
BATCH = 1 << 16  # opcodes between two counts of the objects
FRAGMENTS = 1 << 16  # that are remembered


class Inert:
    """Stands for an object of any class, or the result of any call. It only records what it was given."""

    __slots__ = ("args", "origin", "state")

    def __init__(self, origin: str, args: tuple[Any, ...] = ()) -> None:
        self.origin = origin  # such as "argparse.Namespace"
        self.args = args
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.origin}>"


class _Global(Inert):
    __slots__ = ()


class CutOffError(BadInputError):
    """The content ends before the pickle does."""


def origin_of(value: object) -> str:
    """The dotted name of an inert object's class, or of a bare global such as `torch.float32`; else empty."""
    return value.origin if isinstance(value, Inert) else ""


def fields_of(value: object) -> dict[str, Any]:
    """The attributes of an inert object."""
    return value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}


def load(
    content: bytes, where: str, stand_ins: StandIns | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The pickled value, in which every global without a stand-in has become `Inert`."""
    return load_from(io.BytesIO(content), where, stand_ins, persistent)


def load_from(
    stream: io.BytesIO,
    where: str,
    stand_ins: StandIns | None = None,
    persistent: Callable[[Any], Any] | None = None,
    shortcuts: Shortcuts | None = None,
) -> Any:
    """The next pickle of several. The stream is left at its end."""
    machine, start = Machine(stream, where, stand_ins or {}, persistent), stream.tell()
    machine.shortcuts = shortcuts or {}
    try:
        value = machine.run()
    except (ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        cause = "an opcode lacks what it works on" if isinstance(error, LookupError) else f"{error!s:.200}"
        message = f"{where} is cut off or damaged: its pickle cannot be parsed at byte {stream.tell()} ({cause})."
        is_cut_off = not stream.read(1)
        raise (CutOffError if is_cut_off else BadInputError)(f"{message} Download or copy it again.") from None
    limits.require_bounded([value, *machine.recorded], stream.tell() - start, where)
    return value


class Machine:
    """The stack machine that `pickletools` describes. Each method is the action of one or more opcodes."""

    def __init__(
        self, stream: io.BytesIO, where: str, stand_ins: StandIns, persistent: Callable[[Any], Any] | None
    ) -> None:
        self.stream, self.where, self.stand_ins, self.persistent = stream, where, stand_ins, persistent
        self.stack: list[Any] = []  # since the last mark
        self.marked: list[list[Any]] = []
        self.memo: list[Any] = []
        self.recorded: list[Any] = []  # what inert objects hold
        self.objects = 0
        self.shortcuts: Shortcuts = {}
        self._fragments: dict[bytes, tuple[Any, list[Any]]] = {}

    def run(self) -> Any:
        """The opcodes that are most of a large pickle are carried out in place, without a call."""
        stream, read, memo, stack, shortcuts = self.stream, self.stream.read, self.memo, self.stack, self.shortcuts
        while True:
            for _ in range(BATCH):
                code = read(1)[0]
                if code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 0x68:  # BINGET
                    stack.append(memo[read(1)[0]])
                elif code == 0x4B:  # BININT1
                    stack.append(read(1)[0])
                elif code == 0x28:  # MARK
                    self.objects += 1
                    self.marked.append(stack)
                    stack = self.stack = []
                elif code == 0x74:  # TUPLE
                    items = tuple(stack)
                    stack = self.stack = self.marked.pop()
                    stack.append(items)
                elif code == 0x85:  # TUPLE1
                    self.objects += 1
                    stack[-1] = (stack[-1],)
                elif code == 0x4D:  # BININT2
                    stack.append(read(1)[0] | read(1)[0] << 8)
                elif code == 0x29:  # EMPTY_TUPLE
                    shortcut = shortcuts and stack and type(stack[-1]) is _Global and shortcuts.get(stack[-1].origin)
                    if not (shortcut and shortcut(self)):
                        stack.append(())
                elif entry := OPCODES.get(code):
                    action, argument = entry
                    action(self, argument(stream)) if argument else action(self)
                    stack = self.stack
                elif code == 0x2E and len(stack) == 1 and not self.marked:  # STOP
                    return stack[0]
                else:
                    raise ValueError(f"the opcode {code:#x} is unknown or out of place")
            self.count(0)

    def value_of(self, fragment: bytes) -> Any:
        """What these opcodes push. Where they have been met before, their value and its parts are used again."""
        if known := self._fragments.get(fragment):
            self.memo += known[1]
            return known[0]
        if len(self._fragments) == FRAGMENTS:
            self._fragments.clear()
        inner, slot = Machine(io.BytesIO(fragment + b"."), self.where, {}, None), len(self.memo)
        inner.memo, inner.recorded = self.memo, self.recorded
        self._fragments[fragment] = (value := inner.run()), self.memo[slot:]
        return value

    def count(self, objects: int) -> None:
        self.objects += objects
        most = max(self.objects, len(self.stack), len(self.memo) // 2)
        limits.OBJECTS.require(most - self.stream.tell() // BYTES_PER_OBJECT, self.where)

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def push_integer(self, value: int) -> None:
        if value.bit_length() > LONGEST_INTEGER:
            raise ValueError("a number is too long")
        self.stack.append(value)

    def push_object(self, value: Any) -> None:
        self.objects += 1
        self.stack.append(value)

    def push_tuple(self, length: int) -> None:
        stack = self.stack
        if len(stack) < length:
            raise IndexError
        self.objects += 1
        stack[-length:] = [tuple(stack[-length:])]

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.marked.pop()
        return items

    def pop(self) -> None:
        self.stack.pop() if self.stack else self.since_mark()

    def put(self, slot: int) -> None:
        memo = self.memo
        if slot == len(memo):
            memo.append(self.stack[-1])
        elif 0 <= slot < max(len(memo), FREE_SLOTS):
            memo += [Inert("")] * (slot + 1 - len(memo))
            memo[slot] = self.stack[-1]
        else:
            raise ValueError(f"it skips to the memo slot {slot}")

    def get(self, slot: int) -> None:
        if slot < 0:
            raise IndexError
        self.stack.append(self.memo[slot])

    def extend(self, items: list[Any]) -> None:
        if type(target := self.stack[-1]) is list:
            target += items
        elif type(target) is not Inert:  # a set, or a subclass of list, whose items are of no use here
            raise ValueError(f"it appends to a {type(target).__name__}")

    def update(self, items: list[Any]) -> None:
        if type(target := self.stack[-1]) is dict:
            _fill(target, items)
        elif type(target) is not Inert:
            raise ValueError(f"it sets items of a {type(target).__name__}")

    def set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self.update([key, value])

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is Inert and target.state is None:
            target.state = state
            self.recorded.append(state)
        elif type(target) is not dict:  # a state dict's `_metadata` attribute is of no use here
            raise ValueError("it changes a finished object")

    def name(self, module: Any, name: Any) -> _Global:
        if not (type(module) is str and type(name) is str and len(module) + len(name) < LONGEST_NAME):
            raise ValueError("a global has no name")
        self.objects += 2
        return _Global(f"{module}.{name}")

    def stack_global(self) -> None:
        name, module = self.stack.pop(), self.stack.pop()
        self.stack.append(self.name(module, name))

    def call(self, function: Any, args: Any) -> None:
        if not (isinstance(function, Inert) and type(args) is tuple):
            raise ValueError("it calls what is no class or function")
        origin = function.origin if type(function) is _Global else ""
        value: Any
        if origin == SIZE:
            (lengths,) = args
            if type(lengths) not in (tuple, list) or len(lengths) > limits.AXES.most:
                raise limits.AXES.exceeded(self.where)
            value = tuple(lengths)
        elif origin == ORDERED_DICT:
            value = self.ordered_dict(*args)
        elif origin in self.stand_ins and len(args) <= MOST_ARGUMENTS:
            value = self.stand_ins[origin](*args)
        else:
            value = Inert(origin, args)
            if args:
                self.recorded.append(args)
        self.objects += 1
        self.stack.append(value)

    def ordered_dict(self, pairs: Sequence[Any] = ()) -> dict[Any, Any]:
        """Python 2 passes the items, and Python 3 sets them afterwards."""
        if not pairs:
            return {}
        self.count(len(pairs))
        return _fill({}, [member for key, value in pairs for member in (key, value)])

    def reduce(self) -> None:
        args, function = self.stack.pop(), self.stack.pop()
        self.call(function, args)

    def new_with_keywords(self) -> None:
        self.stack.pop()
        self.reduce()

    def instantiate(self, *given: _Global) -> None:
        items = [*given, *self.since_mark()]
        self.call(items[0], tuple(items[1:]))

    def find_persistent(self) -> None:
        if not self.persistent:
            raise ValueError("it refers to data outside itself")
        self.push_object(self.persistent(self.stack.pop()))


def _fill(target: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    """`items` are keys and values in turn."""
    for at in range(0, len(items), 2):
        if type(key := items[at]) is not str and type(key) is not Inert:
            _check_key(key)
        target[key] = items[at + 1]
    return target


def _check_key(key: Any) -> None:
    """Hashing a tuple recurses without limit, and long numbers can be chosen to collide."""
    parts = [key]
    for part in parts:
        if type(part) is tuple:
            parts += part
        if len(parts) > LARGEST_KEY or (type(part) is int and part.bit_length() > 64):
            raise ValueError("a key is too large")


def _number(layout: str) -> Callable[[io.BytesIO], Any]:
    unpack, size = struct.Struct(layout).unpack, struct.calcsize(layout)
    return lambda stream: unpack(stream.read(size))[0]


def _counted(layout: str, convert: Callable[[bytes], Any]) -> Callable[[io.BytesIO], Any]:
    """Bytes behind their length."""
    read_length = _number(layout)

    def read(stream: io.BytesIO) -> Any:
        length = read_length(stream)
        if len(content := stream.read(length)) != length:
            raise ValueError("it does not end")
        return convert(content)

    return read


def _two_lines(stream: io.BytesIO) -> tuple[str, str]:
    return stream.readline()[:-1].decode(), stream.readline()[:-1].decode()


# Not among them: EXT1, EXT2 and EXT4, which look in a registry of this process; buffers that travel beside a pickle;
# and the strings and persistent ids of protocol 0, which torch cannot save in.
ACTIONS: dict[str, Callable[..., Any]] = {
    "PROTO FRAME": lambda machine, _number: None,
    "BININT FLOAT BINFLOAT SHORT_BINUNICODE BINUNICODE BINUNICODE8": Machine.push,
    "SHORT_BINSTRING BINSTRING SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8": Machine.push,
    "INT LONG LONG1 LONG4": Machine.push_integer,
    "NONE": lambda machine: machine.stack.append(None),
    "NEWTRUE": lambda machine: machine.stack.append(True),
    "NEWFALSE": lambda machine: machine.stack.append(False),
    "EMPTY_LIST": lambda machine: machine.push_object([]),
    "EMPTY_DICT": lambda machine: machine.push_object({}),
    "EMPTY_SET": lambda machine: machine.push_object(Inert(SET)),
    "TUPLE2": lambda machine: machine.push_tuple(2),
    "TUPLE3": lambda machine: machine.push_tuple(3),
    "LIST": lambda machine: machine.push(machine.since_mark()),
    "DICT": lambda machine: machine.push(_fill({}, machine.since_mark())),
    "FROZENSET": lambda machine: machine.instantiate(_Global(SET)),
    "APPEND": lambda machine: machine.extend([machine.stack.pop()]),
    "APPENDS ADDITEMS": lambda machine: machine.extend(machine.since_mark()),
    "SETITEM": Machine.set_item,
    "SETITEMS": lambda machine: machine.update(machine.since_mark()),
    "POP": Machine.pop,
    "POP_MARK": Machine.since_mark,
    "DUP": lambda machine: machine.push(machine.stack[-1]),
    "PUT BINPUT LONG_BINPUT": Machine.put,
    "GET LONG_BINGET": Machine.get,
    "GLOBAL": lambda machine, names: machine.push(machine.name(*names)),
    "STACK_GLOBAL": Machine.stack_global,
    "REDUCE NEWOBJ": Machine.reduce,
    "NEWOBJ_EX": Machine.new_with_keywords,
    "INST": lambda machine, names: machine.instantiate(machine.name(*names)),
    "OBJ": Machine.instantiate,
    "BUILD": Machine.build,
    "BINPERSID": Machine.find_persistent,
}
# Where those of `pickletools` are slow, or do not give what torch's reader does.
ARGUMENTS: dict[str, Callable[[io.BytesIO], Any]] = {
    "uint1": _number("B"),
    "uint2": _number("<H"),
    "uint4": _number("<I"),
    "int4": _number("<i"),
    "string1": _counted("B", bytes.decode),
    "string4": _counted("<I", bytes.decode),
    "unicodestring1": _counted("B", bytes.decode),
    "unicodestring4": _counted("<I", bytes.decode),
    "unicodestring8": _counted("<Q", bytes.decode),
    "bytearray8": _counted("<Q", bytes),
    "stringnl_noescape_pair": _two_lines,
}
OPCODES: dict[int, tuple[Callable[..., Any], Any]] = {
    ord(opcode.code): (action, opcode.arg and ARGUMENTS.get(opcode.arg.name, opcode.arg.reader))
    for names, action in ACTIONS.items()
    for opcode in pickletools.opcodes
    if opcode.name in names.split()
}
