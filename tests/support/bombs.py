"""Small or sparse checkpoints that would take much time or memory, each just past one of the limits."""

import gzip
import json
import os
import pickle
import struct
import tarfile

import yaml

from ckptflow.containers import limits
from ckptflow.tests.support.damage import pushing, wire_message, zipped

LLAMA = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
LLAMA |= {"num_hidden_layers": 1}
PARAMS = {"dim": 8, "n_layers": 1, "n_heads": 2, "norm_eps": 1e-5, "vocab_size": 8}
NEMO = {"target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel", "hidden_size": 8}
LEGACY_START = b"".join(pickle.dumps(item, 2) for item in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
METADATA = "torch.distributed.checkpoint.metadata"
ONE_BYTE = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}


def write(folder, files):
    """A file's content is bytes, plain data, or parts in which a number stands for a hole of that many zeros."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        with (folder / name).open("wb") as stream:
            for part in content if isinstance(content, tuple) else [content]:
                stream.seek(part, os.SEEK_CUR) if isinstance(part, int) else stream.write(part)
            stream.truncate()
    return folder


def past(name):
    return getattr(limits, name).most + 1


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return {"config.json": LLAMA, "model.safetensors": struct.pack("<Q", len(text)) + text + data}


def config(content):
    return safetensors({"w": ONE_BYTE}, b"1") | {"config.json": content}


def saved(opcodes, **storages):
    entries = [(f"archive/data/{key}", data) for key, data in storages.items()]
    return zipped([("archive/data.pkl", b"\x80\x02" + opcodes + b"."), *entries])


def torch_bin(opcodes, **storages):
    return {"config.json": LLAMA, "pytorch_model.bin": saved(opcodes, **storages)}


def tensor(shape, strides, count=1):
    """The opcodes that push a view of the storage `w`."""
    storage = b"(" + pushing("storage") + b"ctorch\nByteStorage\n" + b"".join(map(pushing, ("w", "cpu", count))) + b"tQ"
    rest = b"".join(map(pushing, (0, shape, strides, False, {})))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"tR"


def view(shape, strides):
    return torch_bin(b"}" + pushing("w") + tensor(shape, strides) + b"s", w=b"1")


def instance(origin, **fields):
    module, _, name = origin.rpartition(".")
    state = b"".join(
        pushing(key) + (item if isinstance(item, bytes) else pushing(item)) for key, item in fields.items()
    )
    return f"c{module}\n{name}\n)\x81}}(".encode("latin-1") + state + b"ub"


def distributed(shape, boxes, key="w", path="0.distcp"):
    """A torch_dist checkpoint of one tensor of bytes. Each box is a chunk's offsets and sizes."""
    chunks, places, data = [], [], bytearray()
    for offsets, sizes in boxes:
        item = saved(tensor(sizes, (0,) * len(sizes)), w=b"1")
        chunks.append(instance(f"{METADATA}.ChunkStorageMetadata", offsets=offsets, sizes=sizes))
        places.append(instance(f"{METADATA}.MetadataIndex", fqn=key, offset=offsets))
        places.append(instance("filesystem._StorageInfo", relative_path=path, offset=len(data), length=len(item)))
        data += item
    fields = {"properties": instance("any.Properties", dtype=b"ctorch\nuint8\n"), "chunks": b"(%bl" % b"".join(chunks)}
    entry = pushing(key) + instance(f"{METADATA}.TensorStorageMetadata", size=shape, **fields)
    index = instance("any.Metadata", state_dict_metadata=b"(%bd" % entry, storage_data=b"(%bd" % b"".join(places))
    return torch_dist(index + b".") | {"0.distcp": bytes(data)}


def torch_dist(index):
    return {".metadata": index, "metadata.json": {"sharded_backend": "torch_dist"}, "common.pt": saved(b"}")}


def ranks(**args):
    state = pushing("args") + instance("argparse.Namespace", **args) + pushing("checkpoint_version") + pushing(3.0)
    return {"mp_rank_00/model_optim_rng.pt": saved(b"(%bd" % state)}


def header(name, size=0, kind=tarfile.REGTYPE, link=""):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname = size, kind, link
    return member.tobuf(tarfile.GNU_FORMAT)


def members(files):
    return b"".join(header(name, len(data)) + data + bytes(-len(data) % 512) for name, data in files.items())


def nemo(text):
    return {"a.nemo": members({"model_config.yaml": text.encode()}) + bytes(1024)}


def doubling(first, template, count=40):
    return f"a0: {first}\n" + "".join(f"a{at + 1}: {template}\n".format(at=at, own=at + 1) for at in range(count))


def doubling_pickle(pair):
    return b"]q\x00" + (b"0h\x00h\x00" + pair + b"q\x00") * 60


def many_side_files():
    content = {
        "model_config.yaml": yaml.safe_dump(NEMO).encode(),
        "model_weights.ckpt": saved(pushing({"a._extra_state": None})),
    }
    size = past("HELD") // 10 + 1
    links = b"".join(header(f"copy{at}", kind=tarfile.LNKTYPE, link="big") for at in range(9))
    return {"a.nemo": (members(content) + header("big", size), size + -size % 512, links, 1024)}


def inflating():
    return {"a.nemo": gzip.compress(bytes(1 << 20)) * (2 + past("INFLATED") // 900_000)}


def huge_zip_entry():
    size, name = past("PICKLE"), b"archive/data.pkl"
    sizes = struct.pack("<IIIHH", 0, size, size, len(name), 0)
    record = b"PK\x01\x02" + bytes(12) + sizes + bytes(14) + name
    end = b"PK\x05\x06" + struct.pack("<HHHHIIH", 0, 0, 1, 1, len(record), 30 + len(name) + size, 0)
    return {"config.json": LLAMA, "pytorch_model.bin": (b"PK\x03\x04" + bytes(10) + sizes + name, size, record, end)}


def zip_directory(content, size):
    end = b"PK\x05\x06" + struct.pack("<HHHHIIH", 0, 0, 1, 1, size, 4, 0)
    return {"config.json": LLAMA, "pytorch_model.bin": (b"PK\x03\x04", content, end)}


def staircase():
    """Tall chunks beside flat ones, so that each of the first is cut at every edge of the second."""
    count = int(past("PIECES") ** 0.5) + 2
    tall = [((0, at), (count, 1)) for at in range(count)]
    return distributed((count, count + 1), tall + [((at, count), (1, 1)) for at in range(count)])


def mindspore(shape, count=1):
    inner = wire_message([*((0x08, size) for size in shape), (0x12, b"Int8"), (0x1A, b"")])
    return {"a.ckpt": wire_message([(0x0A, wire_message([(0x0A, b"w"), (0x12, inner)]))]) * count}


def zarr(shape):
    stated = {"zarr_format": 2, "order": "C", "dtype": "<f4", "shape": shape, "chunks": [1] * len(shape)}
    files = {"model_weights/metadata.json": {"sharded_backend": "zarr"}, "model_weights/w/.zarray": stated}
    return files | {"model_config.yaml": NEMO}


def shared_omegaconf():
    node = b"0" + instance("omegaconf.ListConfig", _content=b"(h\x00h\x00l") + b"q\x00"
    return {"a.ckpt": saved(b"}" + pushing("hyper_parameters") + b"K\x00q\x00" + node * 60 + b"s")}


def meta(params):
    names = ("tok_embeddings.weight", "output.weight")
    table = b"(%bd" % b"".join(pushing(name) + tensor((8, 8), (0, 0)) for name in names)
    return {"params.json": params, "consolidated.00.pth": saved(table, w=b"1")}


def many_tensors(entry, name=b"%d", times=1):
    return b"{%b}" % b",".join(b'"%b":%b' % (name % at, entry) for at in range(times * past("TENSORS")))


def index_of(weight_map):
    return {"config.json": LLAMA, "model.safetensors.index.json": b'{"metadata":{"a":1},"weight_map":%b}' % weight_map}


# For each limit, the files that go past it, by what they do.
BOMBS = {
    "HEADER": {
        "long header": lambda: config(LLAMA) | {"model.safetensors": (struct.pack("<Q", past("HEADER")), 1 << 30)}
    },
    "CONFIG": {
        "long config.json": lambda: config((b"{", past("CONFIG"))),
        "long params.json": lambda: meta((b"{", past("CONFIG"))),
    },
    "YAML": {"long YAML": lambda: {"a.nemo": (header("model_config.yaml", 1 << 30), (1 << 30) + 1024)}},
    "INDEX": {"long index": lambda: {"config.json": LLAMA, "model.safetensors.index.json": (b"{", past("INDEX"))}},
    "PICKLE": {
        "long pickle": huge_zip_entry,
        "long pickle in the old form": lambda: (
            {"config.json": LLAMA, "pytorch_model.bin": (LEGACY_START, b"B\xff\xff\xff\xff", 1 << 30)}
        ),
    },
    "DCP_INDEX": {"long .metadata": lambda: torch_dist((b"\x80\x04", past("DCP_INDEX")))},
    "ZIP_DIRECTORY": {"long zip directory": lambda: zip_directory(past("ZIP_DIRECTORY"), past("ZIP_DIRECTORY"))},
    "TAR_EXTENSIONS": {
        "long pax header": lambda: {"a.nemo": (header("x", 1 << 32, tarfile.XHDTYPE), 1 << 32)},
        "chain of pax headers": lambda: {"a.nemo": header("x", 0, tarfile.XHDTYPE) * 5000},
    },
    "HELD": {"hard links to a large side file": many_side_files},
    "INFLATED": {"gzip of zeros": inflating},
    "REPEATED": {"zero strides": lambda: view((10**6, 10**6), (0, 0))},
    "NESTING": {
        "deep JSON": lambda: config(b'{"a":' + b"[" * 10**6),
        "fairly deep JSON": lambda: config(b'{"a":' + b"[" * 500 + b"]" * 500 + b"}"),
        "deep header": lambda: safetensors(b'{"a":' + b"[" * 10**6),
        "deep YAML": lambda: nemo("a: " + "[" * 10**5),
        "YAML that holds itself": lambda: nemo("a: &a [*a]"),
        "deep pickle": lambda: torch_bin(b"N" + b"\x85" * 10**5),
        "list that holds itself": lambda: torch_bin(b"]q\x00h\x00a"),
        "deep member": lambda: {"a.nemo": members({"a/" * 2000 + "a": b""}) + bytes(1024)},
    },
    "JSON_VALUES": {"flood of JSON lists": lambda: config(b'{"a":[' + b"[]," * (past("JSON_VALUES") // 2) + b"0]}")},
    "ALIASED": {
        "YAML aliases": lambda: nemo(doubling("&a0 [x]", "&a{own} [*a{at}, *a{at}]")),
        "YAML merges": lambda: nemo(doubling("&a0 {x: 1}", "&a{own} {{<<: [*a{at}, *a{at}]}}")),
        "interpolated lists": lambda: nemo(doubling("x", "['${{a{at}}}', '${{a{at}}}']", 35)),
        "interpolated text": lambda: nemo(doubling("x" * 1000, "'${{a{at}}}${{a{at}}}'", 35)),
        "shared pickled tuples": lambda: torch_bin(doubling_pickle(b"\x86")),
        "shared pickled text": lambda: torch_bin(b"(" + pushing("x" * 10**5) + b"2" * 10**5 + b"l"),
        "shared OmegaConf nodes": shared_omegaconf,
    },
    "OBJECTS": {
        "flood of dicts": lambda: torch_bin(b"}" * 20 * past("OBJECTS")),
        "flood of marks": lambda: torch_bin(b"(" * 20 * past("OBJECTS")),
        "flood of memo entries": lambda: torch_dist(b"N" + b"\x94" * 20 * past("OBJECTS")),
    },
    "TENSORS": {
        "header of many tensors": lambda: safetensors(many_tensors(json.dumps(ONE_BYTE).encode(), b"layers.%d.weight")),
        "header of many bare names": lambda: safetensors(many_tensors(b"0", times=7)),
        "index of many tensors": lambda: index_of(
            many_tensors(b'"model-00001-of-00002.safetensors"', b"model.layers.0.mlp.experts.%d.weight", times=3)
        ),
        "zip of many entries": lambda: zip_directory(b"PK\x01\x02" * past("TENSORS"), 4 * past("TENSORS")),
        "many experts in many layers": lambda: config(
            LLAMA | {"model_type": "mixtral", "num_local_experts": 60_000, "num_hidden_layers": 4000}
        ),
        "many records": lambda: mindspore([0], past("TENSORS")),
        "stack of many layers": lambda: distributed((10**8,), [((0,), (10**8,))], "decoder.layers.w"),
    },
    "MEMBERS": {"many members": lambda: {"a.nemo": gzip.compress(header("a") * past("MEMBERS") + bytes(1024), 1)}},
    "PIECES": {"staircase of chunks": staircase},
    "AXES": {
        "many axes in a header": lambda: safetensors({"w": ONE_BYTE | {"shape": [1] * 10**5}}, b"1"),
        "many axes in a pickle": lambda: view((1,) * 10**4, (1,) * 10**4),
        "many axes in a record": lambda: mindspore([1] * 10**4),
        "many axes in zarr": lambda: zarr([1] * 10**4),
    },
    "ELEMENTS": {
        "empty but wide": lambda: safetensors({"w": {"dtype": "U8", "shape": [2**60, 0], "data_offsets": [0, 0]}}),
        "empty but wide in a pickle": lambda: view((2**40, 2**40, 0), (0, 0, 0)),
        "empty but wide in a record": lambda: mindspore([2**60, 0]),
    },
    "LAYERS": {
        "a billion layers": lambda: config(LLAMA | {"num_hidden_layers": 10**9}),
        "a billion layers within": lambda: config({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}),
        "a billion layers of Meta's": lambda: meta(PARAMS | {"n_layers": 10**9}),
        "a billion layers of NeMo's": lambda: nemo("hidden_size: 8\nnum_layers: ${multiply:1000000,1000}"),
        "a billion layers in args": lambda: ranks(num_layers=10**9),
    },
    "EXPERTS": {"a billion experts": lambda: config(LLAMA | {"model_type": "mixtral", "num_local_experts": 10**9})},
    "HEADS": {"a billion heads": lambda: config(LLAMA | {"num_attention_heads": 10**9, "hidden_size": 10**9})},
    "RANKS": {"a billion ranks": lambda: ranks(tensor_model_parallel_size=10**9)},
}
