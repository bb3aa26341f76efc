"""A second reader, written from proto/shardkeep.proto and docs/format.md and from no other code.

It shows that they are enough. It finds each chunk by the manifest's rules, and checks every byte.
"""

import itertools
import math
import struct
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import xxhash
import zstandard
from google.protobuf import descriptor_pb2, message_factory

PROTO = Path(__file__).parents[2] / "proto/shardkeep.proto"


def compile_messages():
    with tempfile.NamedTemporaryFile() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO.parent}", f"-o{out.name}"]
        subprocess.run([*protoc, PROTO.name], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read()).file
    return {it.__name__: it for it in message_factory.GetMessages(files).values()}


MESSAGES = compile_messages()
SCHEMA = MESSAGES["Manifest"].DESCRIPTOR.file

Tensor = namedtuple("Tensor", "dtype shape data")
Tagged = namedtuple("Tagged", "tag value")
# A rank's own `tensor`, which is the box at `offset` of a tensor of `shape`.
Copy = namedtuple("Copy", "tensor shape offset")


class Refused(Exception):
    """The checkpoint is not as specified."""


def require(condition, what):
    if not condition:
        raise Refused(what)


def checksum(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def ranks_of(ranks):
    return list(itertools.accumulate(ranks.steps))


def share(items, i, n):
    c = -(-len(items) // n)
    return items[i * c : (i + 1) * c]


def narrow(items, cut, i, n):
    match cut.WhichOneof("placement"):
        case "split":
            parts = [items]
        case "strided":
            parts = [share(items, part, cut.strided) for part in range(cut.strided)]
        case "sections":
            edges = itertools.pairwise([0, *itertools.accumulate(cut.sections.lengths)])
            parts = [[it for it in items if low <= it < high] for low, high in edges]
    return [it for part in parts for it in share(part, i, n)]


def runs(indices):
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    return [range(run[0][1], run[-1][1] + 1) for run in (list(it) for _, it in groups)]


def blocks(lists, start, stop):
    """Breaks a range of the local tensor into blocks, each as a part of each list."""
    if not lists and start < stop:
        yield []
    strides = [math.prod(map(len, lists[dim + 1 :])) for dim in range(len(lists))]
    while lists and start < stop:
        dim = next(d for d, it in enumerate(strides) if start % it == 0 and stop - start >= it)
        at = [start // stride % len(items) for stride, items in zip(strides, lists, strict=True)]
        count = min((stop - start) // strides[dim], len(lists[dim]) - at[dim])
        outer = [[lists[d][at[d]]] for d in range(dim)]
        yield [*outer, lists[dim][at[dim] : at[dim] + count], *lists[dim + 1 :]]
        start += count * strides[dim]


def boxes_at(rule, shape, index, sizes):
    """The boxes at one index of the mesh. A box is a range for each dimension."""
    padded = {it.dim: it.len for it in rule.padding}
    lists = [range(padded.get(dim, length)) for dim, length in enumerate(shape)]
    for cut in rule.cuts:
        if not cut.HasField("only"):
            lists[cut.dim] = narrow(lists[cut.dim], cut, index[cut.axis], sizes[cut.axis])
        elif cut.only != index[cut.axis]:
            return
    parts = [lists]
    if rule.HasField("flat"):
        flat, count = rule.flat, math.prod(map(len, lists))
        buffer = range(flat.len if flat.HasField("len") else flat.start + count)
        kept = share(buffer, index[flat.axis], sizes[flat.axis])
        parts = blocks(lists, max(kept.start - flat.start, 0), min(kept.stop - flat.start, count))
    for part in parts:
        real = [[it for it in items if it < end] for items, end in zip(part, shape, strict=True)]
        yield from itertools.product(*map(runs, real))


def tiles(box, tile):
    def cut(span, step):
        edges = [span.start, *(it for it in span[1:] if it % step == 0), span.stop]
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    return list(itertools.product(*map(cut, box, tile)))


def element_size(dtype):
    return 1 if dtype == "BOOL" else int("".join(filter(str.isdigit, dtype.split("_")[0]))) // 8


def decode(chunk, stored, dtype, count):
    """The raw bytes of a chunk of `count` elements."""
    if not chunk.planes:
        return stored
    width = element_size(dtype) // (2 if dtype.startswith("COMPLEX") else 1)
    words = count * element_size(dtype) // width
    require((len(chunk.planes), sum(chunk.planes)) == (width, len(stored)), "a chunk's planes")
    edges = itertools.pairwise([0, *itertools.accumulate(chunk.planes)])
    planes, seed = [stored[low:high] for low, high in edges], 0
    for frame in (it for it in planes if len(it) < words):
        seed = xxhash.xxh3_64_intdigest(frame, seed)
    require(seed == chunk.frames_checksum, "the checksum of a chunk's frames")
    planes = [zstandard.decompress(it, words) if len(it) < words else it for it in planes]
    raw = np.stack([np.frombuffer(it, "u1") for it in planes], axis=1)
    if dtype in ("BFLOAT16", "FLOAT32", "COMPLEX64"):
        top = raw.view("<u2")[:, -1]
        top[:] = top >> 1 | top << 15
    return raw.tobytes()


def plain(value):
    kind = value.WhichOneof("kind")
    content = getattr(value, kind)
    match kind:
        case "none":
            return None
        case "integer":
            return int.from_bytes(content, "little", signed=True)
        case "float32":
            return np.uint32(content).view(np.float32)
        case "float64":
            return np.uint64(content).view(np.float64).item()
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(map(plain, content.items))
        case "map":
            items = [plain(it) for it in content.items]
            return dict(zip(items[::2], items[1::2], strict=True))
        case "tagged":
            return Tagged(content.tag, plain(content.value))
    return content


class Checkpoint:
    """`leaves` is by path, where a position in a sequence is a pair such as ("list_item", 0).

    A per-rank leaf is a dict by rank, of values or of lists of `Copy`. `attributes` is by path and
    name, and has each value with its owners. `messages` lists all that were parsed: the manifest,
    the indexes and the values.
    """

    def __init__(self, folder):
        self.messages = []
        data = (folder / "manifest.pb").read_bytes()
        require(len(data) >= 36, "the manifest's length")
        magic, version, length = struct.unpack_from("<8sIQ", data)
        require((magic, length) == (b"SHRDKEEP", len(data) - 36), "the manifest's envelope")
        require(checksum(data[:-16]) == data[-16:], "the manifest's checksum")
        require(version == 1, f"version {version}")
        self.manifest = self.parse("Manifest", data[20:-16])
        require(not self.manifest.features, f"features {self.manifest.features}")
        self.unread = {file.name: self.chunks(folder, file) for file in self.manifest.files}
        self.arrays = [self.array(at) for at in range(len(self.manifest.arrays))]
        require(not any(self.unread.values()), "a chunk that is no tile")
        self.leaves = {tuple(map(key, it.path)): self.leaf(it) for it in self.manifest.leaves}
        self.attributes = {}
        for it in self.manifest.attributes:
            owners = (
                ranks_of(self.manifest.meshes[it.owners.mesh].ranks)
                if it.HasField("owners")
                else None
            )
            found = self.attributes.setdefault((*map(key, it.path), it.name), [])
            found.append((self.value(it.value), owners))

    def parse(self, name, data):
        self.messages.append(MESSAGES[name].FromString(data))
        return self.messages[-1]

    def chunks(self, folder, file):
        """A file's chunks by (array, start), each with its stored bytes."""
        data = (folder / file.name).read_bytes()
        require(len(data) == file.size, "a file's size")
        index, chunks, offset = data[file.size - file.index_len :], {}, 0
        require(checksum(index) == file.index_checksum, "the checksum of an index")
        for chunk in self.parse("ChunkIndex", index).chunks:
            end = offset + chunk.len - chunk.padding
            require(not any(data[end : offset + chunk.len]), "a chunk's padding")
            chunks[chunk.array, chunk.start] = chunk, data[offset:end]
            offset += chunk.len
        require(offset == file.size - file.index_len, "the lengths of a file's chunks")
        require((min(chunks), max(chunks)) == bounds(file), "a file's first and last chunk")
        return chunks

    def boxes(self, array):
        """Each box with its holders."""
        layout, holders = self.manifest.layouts[array.layout], {}
        for it in layout.table.boxes:
            box = tuple(range(at, at + n) for at, n in zip(it.offset, it.shape, strict=True))
            holders[box] = ranks_of(it.holders)
        if layout.HasField("rule"):
            mesh = self.manifest.meshes[layout.rule.mesh]
            ranks = ranks_of(mesh.ranks) if mesh.HasField("ranks") else range(math.prod(mesh.sizes))
            for index, rank in zip(np.ndindex(*mesh.sizes), ranks, strict=True):
                for box in boxes_at(layout.rule, array.shape, index, mesh.sizes):
                    holders.setdefault(box, []).append(rank)
        return holders.items()

    def take(self, rank, place):
        files = [it for it in self.manifest.files if it.rank == rank]
        files = [it for it in files if bounds(it)[0] <= place <= bounds(it)[1]]
        found = [self.unread[it.name].pop(place) for it in files if place in self.unread[it.name]]
        require(len(found) == 1, f"rank {rank} has {len(found)} chunks at {place}")
        return found[0]

    def array(self, at):
        array = self.manifest.arrays[at]
        dtype = SCHEMA.enum_types_by_name["DType"].values_by_number[array.dtype].name
        shape = tuple(array.shape)
        whole, covered = np.zeros((*shape, element_size(dtype)), "u1"), np.zeros(shape, "u1")
        for box, holders in self.boxes(array):
            for t, tile in enumerate(pieces := tiles(box, array.tile)):
                point = array.spread_start + array.spread_len * (2 * t + 1) // (2 * len(pieces))
                start = sum(it.start * math.prod(shape[d + 1 :]) for d, it in enumerate(tile))
                chunk, stored = self.take(holders[point * len(holders) // 2**31], (at, start))
                raw = decode(chunk, stored, dtype, covered[tile].size)
                require(checksum(raw) == chunk.checksum, "a chunk's checksum")
                whole[tile] = np.frombuffer(raw, "u1").reshape(whole[tile].shape)
                covered[tile] += 1
        require((covered == 1).all(), "boxes that do not cover their array exactly once")
        return Tensor(dtype, shape, whole.tobytes())

    def value(self, data):
        return plain(self.parse("Value", data))

    def leaf(self, leaf):
        match leaf.WhichOneof("content"):
            case "tensor":
                return self.arrays[leaf.tensor]
            case "value":
                return self.value(leaf.value)
            case "large_value":
                return self.value(self.arrays[leaf.large_value].data)
        copies = {}
        for stack in leaf.per_rank.stacks:
            dtype, shape, data = self.arrays[stack.array]
            for row, rank in enumerate(ranks_of(stack.ranks)):
                tensor = Tensor(dtype, shape[1:], share(data, row, shape[0]))
                if leaf.per_rank.is_value:
                    copies[rank] = self.value(tensor.data)
                else:
                    copy = Copy(tensor, tuple(stack.shape), tuple(stack.offset))
                    copies.setdefault(rank, []).append(copy)
        return copies


def bounds(file):
    return (file.first_array, file.first_start), (file.last_array, file.last_start)


def key(message):
    kind = message.WhichOneof("key")
    return getattr(message, kind) if kind in ("text", "integer") else (kind, getattr(message, kind))
