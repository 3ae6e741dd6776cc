"""Damages a file in one place: blindly, or knowing its structure and mending the lengths and checksums around it."""

import copy
import gzip
import io
import itertools
import json
import pickle
import pickletools
import re
import struct
import tarfile
import zipfile
import zlib

import yaml

NUMBERS = [0, 1, 2, 3, -1, 7, 255, 4096, 65_536, 10**9, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64, -(2**63), 10**40]
TEXTS = [
    "",
    ".",
    "..",
    "../x",
    "/x",
    "a\0b",
    "a\\b",
    "é",
    "\ud800",
    "0",
    "²",
    "${a}",
    "${model}",
    "x" * 300,
    "9" * 5000,
]
VALUES = [None, True, False, 0.5, float("inf"), float("nan"), [], {}, [[]], [None], [1, 2], {"a": {}}, {"a": 1}]


def blindly(rng, content, regions=None):
    """`regions` are where the headers lie, since most of a checkpoint is values, which any bytes can be."""
    at = rng.choice(rng.choice(regions) if regions and rng.random() < 0.9 else range(len(content) + 1))
    size, other = rng.choice([1, 1, 2, 4, 8, 64]), rng.randrange(len(content) + 1)
    byte = content[at] if at < len(content) else 0
    new, replaced = rng.choice(
        [
            (bytes([byte ^ 1 << rng.randrange(8)]), 1),
            (bytes([(byte + rng.choice([1, -1])) % 256]), 1),
            (rng.randbytes(size), size),
            (rng.choice([b"\0", b"\xff", b"\x7f"]) * size, size),
            (content[other : other + size], size),
            (content[other : other + size], 0),
            (b"", rng.choice([size, len(content)])),
        ]
    )
    return content[:at] + new + content[at + replaced :]


def _number(rng, old):
    return rng.choice([rng.choice(NUMBERS), rng.choice([old + 1, old - 1, old * 2, old // 2])])


def value(rng, root, favoured=None):
    """Plain data with one member removed, renamed or replaced. Most of the keys chosen are `favoured`."""
    holder = [copy.deepcopy(root)]
    places = [(holder, 0)]
    for parent, key in places:
        if isinstance(node := parent[key], dict | list):
            places += [(node, inner) for inner in (node if isinstance(node, dict) else range(len(node)))]
    likely = [place for place in places if favoured and place[1] in favoured]
    parent, key = rng.choice(likely if likely and rng.random() < 0.8 else places)
    donor, donated = rng.choice(places)
    old, action = parent[key], rng.randrange(8)
    if action == 0 and parent is not holder:
        del parent[key]
    elif action == 1 and isinstance(parent, dict):
        parent[rng.choice([*TEXTS, 5])] = parent.pop(key)
    elif action == 2:
        parent[key] = copy.deepcopy(donor[donated])
    elif action < 6 and type(old) is int:
        parent[key] = _number(rng, old)
    else:
        parent[key] = rng.choice(rng.choice([NUMBERS, TEXTS, VALUES]))
    return holder[0]


def json_text(rng, content, favoured=None):
    if rng.random() < 0.15:
        return blindly(rng, content)
    return json.dumps(value(rng, json.loads(content), favoured)).encode()


def yaml_text(rng, content, favoured=None):
    if rng.random() < 0.15:
        return blindly(rng, content)
    changed = value(rng, yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), favoured)
    return yaml.safe_dump(changed, sort_keys=False).encode()


def safetensors(rng, content):
    stop = 8 + int.from_bytes(content[:8], "little")
    if rng.random() < 0.3:
        return blindly(rng, content, [range(8), range(stop), range(stop)])
    header = rng.choice([json_text, json_text, blindly])(rng, content[8:stop])
    return struct.pack("<Q", len(header)) + header + content[stop:]


def pushing(item):
    """The opcodes that push a value, without using the memo."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 2)
    pickler.fast = True
    pickler.dump(item)
    return stream.getvalue()[2:-1]


def pickled(rng, content, favoured=None):
    if rng.random() < 0.2:
        return blindly(rng, content)
    listed = list(pickletools.genops(content))
    stops = [*(start for _, _, start in listed[1:]), len(content)]
    steps = [(op, arg, content[start:stop]) for (op, arg, start), stop in zip(listed, stops, strict=True)]
    steps = [step for step in steps if step[0].name != "FRAME"]
    parts = [raw for _, _, raw in steps]
    pushes = [at for at, (op, _, _) in enumerate(steps) if op.stack_after and not op.stack_before and op.name != "MARK"]
    likely = [pushes[at + 1] for at in range(len(pushes) - 1) if favoured and str(steps[pushes[at]][1]) in favoured]
    at, action = rng.choice(likely if likely and rng.random() < 0.6 else pushes), rng.randrange(10)
    op, arg, _ = steps[at]
    if action < 3 and type(arg) is int and "GET" not in op.name:
        parts[at] = pushing(_number(rng, arg))
    elif action < 5:
        parts[at] = rng.choice([raw for other, _, raw in steps if other is op])
    elif action < 7:
        parts[at] = pushing(rng.choice(rng.choice([NUMBERS, TEXTS, VALUES])))
    elif action == 7:  # replaces what was just built, however large
        at = rng.choice([at for at, (op, _, _) in enumerate(steps) if op.stack_after and op.name != "MARK"])
        parts[at] += pickle.POP + rng.choice([pushing(rng.choice([*VALUES, 1, "a"])), parts[rng.choice(pushes)]])
    else:
        at = rng.randrange(len(parts))
        any_opcode = rng.choice(pickletools.opcodes).code.encode("latin-1")
        parts[at] = rng.choice([b"", parts[at] * 2, rng.choice(parts), any_opcode + parts[at]])
    return b"".join(parts)


def zipped(entries):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return stream.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [(name, archive.read(name)) for name in archive.namelist()]


def zip_records(rng, content):
    if rng.random() < 0.7:
        return blindly(rng, content, [range(at.start(), at.start() + 64) for at in re.finditer(rb"PK[\1-\7]", content)])
    entries = unzipped(content)
    (name, data), (other, _) = entries.pop(at := rng.randrange(len(entries))), rng.choice(entries)
    names = [other, other.upper(), f"x{other}", f"../{name}", name.partition("/")[2], f"{name}/"]
    changes = [[], [(rng.choice(names), data)], [(name, data), (rng.choice(names), data)], [(name, blindly(rng, data))]]
    entries[at:at] = rng.choice(changes)
    return zipped(entries)


def torch_zip(rng, content, favoured=None):
    if rng.random() < 0.2:
        return zip_records(rng, content)
    entries = unzipped(content)
    return zipped((name, pickled(rng, data, favoured) if name.endswith(".pkl") else data) for name, data in entries)


def distcp(rng, content):
    """Archives end to end, whose places the index gives, so that none may grow."""
    starts = [0, *(end.end() + 18 for end in re.finditer(rb"PK\x05\x06", content))]
    start, stop = rng.choice(list(itertools.pairwise(starts)))
    if rng.random() < 0.5:
        return blindly(rng, content, [range(start, start + 300), range(stop - 500, stop)])
    old = next(data for name, data in unzipped(content[start:stop]) if name.endswith(".pkl"))
    new = pickled(rng, old).ljust(len(old), b".")[: len(old)]
    crcs = (struct.pack("<I", zlib.crc32(data)) for data in (old, new))
    return content[:start] + content[start:stop].replace(old, new).replace(*crcs) + content[stop:]


def torch_legacy(rng, content):
    stream, bounds = io.BytesIO(content), [0]
    for _ in range(5):
        list(pickletools.genops(stream))
        bounds.append(stream.tell())
    if rng.random() < 0.3:
        return blindly(rng, content)
    at = rng.choice([1, 2, 3, 3, 3, 3, 4, 4])
    return content[: bounds[at]] + pickled(rng, content[bounds[at] : bounds[at + 1]]) + content[bounds[at + 1] :]


def with_checksum(block):
    return block[:148] + b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 256) + block[156:]


def tar_headers(rng, content):
    starts = [at for at in range(0, len(content), 512) if content[at + 257 : at + 262] == b"ustar"]
    at, action = rng.choice(starts), rng.randrange(6)
    block = content[at : at + 512]
    if action == 0:
        return blindly(rng, content, [range(at, at + 160), range(at + 512, at + 600)])
    if action == 1:
        key = rng.choice(["path", "size", "linkpath", "GNU.sparse.size", "comment"])
        stated = {key: str(rng.choice(rng.choice([NUMBERS, TEXTS]))).replace("\ud800", "\udc80")}
        member = tarfile.TarInfo("x")
        member.pax_headers = stated
        extension = rng.choice([member.tobuf(tarfile.PAX_FORMAT)[:-512], member.create_pax_global_header(stated)])
        return content[:at] + extension + content[at:]
    if action == 2:
        size = _number(rng, int(block[124:135], 8)) % 2**96
        block = block[:124] + (b"%011o\0" % size if size < 8**11 else (size | 1 << 95).to_bytes(12)) + block[136:]
    elif action == 3:
        block = block[:156] + bytes([rng.choice(b"\x0001234567xgXLKSD")]) + block[157:]
    elif action == 4:
        block = rng.choice(TEXTS).encode(errors="surrogatepass").ljust(100, b"\0")[:100] + block[100:]
    else:
        block = blindly(rng, block, [range(260), range(340, 350)]).ljust(512, b"\0")[:512]
    return content[:at] + with_checksum(block) + content[at + 512 :]


def gzipped_tar(rng, content):
    if rng.random() < 0.5:
        return blindly(rng, content, [range(20), range(len(content) - 10, len(content)), range(len(content))])
    plain = tar_headers(rng, gzip.decompress(content))
    cut = rng.randrange(len(plain) + 1)
    return gzip.compress(plain[:cut], 1, mtime=0) + gzip.compress(plain[cut:], 1, mtime=0)


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def read_varint(stream):
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("the number does not end")


def wire_fields(message):
    """The keys and values of a protobuf message, by the wire format's specification."""
    stream, fields = io.BytesIO(message), []
    while stream.tell() < len(message):
        if (key := read_varint(stream)) % 8 == 0:
            fields.append((key, read_varint(stream)))
            continue
        size = read_varint(stream) if key % 8 == 2 else {1: 8, 5: 4}[key % 8]
        fields.append((key, stream.read(size)))
        if len(fields[-1][1]) != size:
            raise ValueError("the field does not end")
    return fields


def wire_message(fields):
    def encoded(key, item):
        return varint(item % 2**64) if isinstance(item, int) else varint(len(item)) * (key % 8 == 2) + item

    return b"".join(varint(key) + encoded(key, item) for key, item in fields)


def protobuf(rng, message, nested):
    """`nested` has the keys of the fields that are messages, each with those within it."""
    if rng.random() < 0.15 or not (fields := wire_fields(message)):
        return blindly(rng, message, [range(min(80, len(message) + 1))])
    key, item = fields[at := rng.randrange(len(fields))]
    if key in nested and rng.random() < 0.8:
        changed = [(key, protobuf(rng, item, nested[key]))]
    else:
        other = _number(rng, item) if isinstance(item, int) else rng.choice([b"", item[:-1], item * 2, b"\xff"])
        changed = rng.choice(
            [[], [(key, item)] * 2, [(key, other)], [(key, other)], [(key ^ 8, item)], [rng.choice(fields)]]
        )
    return wire_message(fields[:at] + changed + fields[at + 1 :])


def mindspore(rng, content):
    return protobuf(rng, content, {0x0A: {0x12: {}}})


def sentencepiece(rng, content):
    return protobuf(rng, content, {0x0A: {}, 0x12: {}})
