"""Every kind of tensor and value comes back as it was, or is refused with advice."""

import collections
import dataclasses
import datetime
import errno
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, run

import shardkeep as sk

TORCH_DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]

VALUES = {
    "none": None,
    "numbers": [True, 0, -1, 2**64, -(2**200), 0.1, -0.0, float("inf"), float("nan"), 1 + 2j],
    "text": ["", "é\0", "lone \udc80", b"\xff", bytearray(b"x"), Path("a/b")],
    "nested": {"a": {0: "int", "0": "text", (1, 2.5): [(), [], {}]}, "b": {"c": (1, [2])}},
    "collections": [{1, "a"}, frozenset([2]), range(1, 9, 2), collections.deque([1], 3)],
    "counter": collections.Counter("aab"),
    "ordered": [collections.OrderedDict(b=1, a=2)],
    "numpy": [np.float32(0.1), np.float64(0.1), np.int8(-3), np.bool_(True), np.uint64(2**63)],
    "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")],
    "times": [datetime.datetime(2001, 2, 3, 4), datetime.timedelta(1, 2, 3)],
    "large": list(range(20_000)),
    "empty": {},
    7: "an integer key",
    "mixed": (1, [torch.ones(2), {"x": np.arange(3)}], {0: torch.ones(1), "0": torch.zeros(1)}),
}


def test_values_come_back_with_their_types():
    sk.save(VALUES, "ckpt")
    assert_same(sk.read("ckpt"), VALUES)
    sk.load(state := dict.fromkeys(VALUES), "ckpt")
    assert_same(state, VALUES)


def test_values_are_replaced_in_their_containers():
    Point = collections.namedtuple("Point", "x y")
    saved = {"meta": {"step": 5}, "list": [1, 2], "point": Point(1, 2), "pair": (3, np.ones(2))}
    sk.save(saved, "ckpt")
    meta, history, array = {"step": 0}, [9, 9, 9], np.zeros(2)
    sk.load(
        state := {"meta": meta, "list": history, "point": Point(0, 0), "pair": (0, array)}, "ckpt"
    )
    assert_same(state, saved)
    assert state["meta"] is meta and state["list"] is history and state["pair"][1] is array


def test_a_list_of_tensors_loads_into_an_empty_list():
    sk.save(saved := {"list": [torch.rand(2), torch.rand(3, 1), np.arange(2)]}, "ckpt")
    sk.load({"list": (loaded := [])}, "ckpt")
    assert_same(loaded, saved["list"])


def test_every_dtype_keeps_its_bits():
    def noise(name):
        dtype = getattr(torch, name)
        return torch.randint(2 if name == "bool" else 256, (3, 16), dtype=torch.uint8).view(dtype)

    saved, loaded = ({name: noise(name) for name in TORCH_DTYPES} for _ in "ab")
    sk.save(saved, "ckpt")
    sk.load(loaded, "ckpt")
    assert_same(loaded, saved)
    assert_same(sk.read("ckpt"), saved)


VIEWS = {
    "transposed": lambda: torch.rand(5, 3).T,
    "stepped": lambda: torch.rand(7, 11)[1::2, 1::2],
    "channels last": lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.rand(3, dtype=torch.complex64).conj(),
    "scalar": lambda: torch.rand(3)[1],
    "empty": lambda: torch.rand(0, 4),
    "trainable": lambda: torch.rand(3, requires_grad=True),
    "fortran": lambda: np.asfortranarray(np.random.rand(3, 5)),
    "reversed": lambda: np.random.rand(3, 5)[::-1, ::-2],
    "field": lambda: np.array([(1, np.random.rand())] * 3, "i1,f8")["f1"],
    "numpy scalar": lambda: np.array(np.random.rand()),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_saved_and_filled_in_place(view):
    saved, target = VIEWS[view](), VIEWS[view]()
    sk.save({"x": saved}, "ckpt")
    sk.load({"x": target}, "ckpt")
    assert_same(target, saved)
    assert_same(sk.read("ckpt")["x"], saved)


def test_a_load_leaves_the_gaps_of_a_view_alone():
    sk.save({"x": torch.ones(2).expand(2, 2), "big": np.arange(2, dtype=">i4")}, "ckpt")
    sk.load(
        {"x": (base := np.zeros((4, 4), "f4"))[::2, 1::2], "big": (big := np.zeros(2, ">i4"))},
        "ckpt",
    )
    assert base.sum() == base[::2, 1::2].sum() == 4 and list(big) == [0, 1]


def test_autograd_notices_a_load_between_forward_and_backward():
    sk.save({"w": torch.ones(2)}, "ckpt")
    loss = (weight := torch.zeros(2, requires_grad=True)).square().sum()
    sk.load({"w": weight}, "ckpt")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_read_gives_writable_tensors_that_outlive_the_tree():
    sk.save({"a": np.arange(1e6), "b": torch.arange(3)}, "ckpt")
    a, b = sk.read("ckpt").values()
    a += 1
    b += 1
    assert a[-1] == 1e6 and b.tolist() == [1, 2, 3]


@dataclasses.dataclass
class Config:
    size: int = 1


def cycle():
    (items := []).append(items)
    return items


def freed():
    (tensor := torch.ones(4)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: [1, {"fn": lambda: 0}],
            "outer.inner.1.fn: its function cannot be stored; code is",
        ),
        (object, "outer.inner: its object cannot be stored; convert it"),
        (lambda: Config(print), "outer.inner.size: its builtin_function_or_method cannot be"),
        (lambda: {object(): torch.ones(1)}, "outer.inner: a key cannot be of class object"),
        (cycle, "holds itself"),
        (lambda: np.array(["text"]), "outer.inner: an array of <U4 cannot be stored"),
        (lambda: np.ones(1, np.longdouble), "outer.inner: its dtype float128"),
        (lambda: torch.ones(1, device="meta"), "to_empty"),
        (lambda: torch.nn.LazyLinear(2), "outer.inner.weight: it is lazy"),
        (freed, "its memory has been freed"),
        (lambda: sk.Sharded(np.ones(2), [4], [-1]), "out of range"),
        (lambda: sk.Sharded([1], [4], [0]), "a list, not a tensor"),
    ],
)
@pytest.mark.parametrize("save", [sk.save, sk.async_save])
def test_what_cannot_be_stored_is_named_at_once(save, make, words):
    with pytest.raises(sk.InvalidError, match=words):
        save({"outer": {"inner": make()}}, "ckpt")
    assert not os.path.exists("ckpt")
    sk.save({"the next save": "works"}, "ckpt")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (np.broadcast_to(np.zeros(2), (2, 2)), "read-only"),
        (torch.zeros(2).double().expand(2, 2), "one place"),
    ],
)
def test_a_target_that_cannot_be_filled_is_refused(target, words):
    sk.save({"x": np.ones((2, 2))}, "ckpt")
    with pytest.raises(sk.InvalidError, match=words):
        sk.load({"x": target}, "ckpt")


def test_one_ranks_bad_value_is_every_ranks_error():
    def save():
        with pytest.raises(sk.InvalidError, match="rank 1: x: its object cannot be stored"):
            sk.save({"x": object() if dist.get_rank() == 1 else 0}, "ckpt")

    run(3, save)


def test_errors_have_classes_by_what_to_do():
    with pytest.raises(FileNotFoundError, match="no checkpoint at nowhere"):
        sk.load({}, "nowhere")
    with pytest.raises(sk.InvalidError, match="`compression` cannot be 'lz4'"):
        sk.save({}, "ckpt", compression="lz4")
    with pytest.raises(TypeError, match="timout"):
        sk.save({}, "ckpt", timout=1)
    with pytest.raises(sk.InvalidError, match="the state is a ndarray"):
        sk.save(np.ones(1), "ckpt")
    with pytest.raises(sk.StorageError, match="cannot create") as raised:
        sk.save({"x": 1}, "/dev/null/ckpt")
    assert raised.value.errno in errno.errorcode

    sk.save({"x": np.ones(100)}, "ckpt")
    data = next(Path("ckpt").glob("*.data"))
    data.write_bytes(b"\1" + data.read_bytes()[1:])
    with pytest.raises(sk.CorruptError, match=data.name):
        sk.load({"x": np.zeros(100)}, "ckpt")


def test_a_background_save_logs_how_long_the_caller_waited(caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    sk.async_save({"x": torch.ones(8)}, "ckpt").wait()
    (message,) = caplog.messages
    assert message.startswith("saved ") and "of which the caller waited" in message


def test_a_load_into_overlapping_views_logs_one_report(caplog):
    flat = torch.arange(4.0)
    sk.save({"all": flat, "part": flat[1:3]}, "ckpt")
    caplog.set_level(logging.INFO, "shardkeep")
    sk.load({"all": (flat := torch.zeros(4)), "part": flat[1:3]}, "ckpt")
    assert flat.tolist() == [0, 1, 2, 3] and len(caplog.messages) == 1


def test_reports_and_notes_go_to_logging(caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    report = sk.async_save({"x": np.ones(1000), "step": 3}, "ckpt").wait()
    assert (report.step, report.raw_bytes, report.path.name) == (3, 8000, "ckpt")
    sk.load({"step": 0}, "ckpt", strict=False)
    assert [it.levelname for it in caplog.records] == ["INFO", "INFO", "WARNING"]
    assert "8.00 kB" in caplog.messages[0] and caplog.messages[2] == "x: not in the state"


def test_a_value_that_has_no_container_to_go_in_is_refused():
    sk.save((np.ones(1), 5), "ckpt")
    with pytest.raises(sk.InvalidError, match="item 1 of a tuple cannot be replaced"):
        sk.load((np.zeros(1), 0), "ckpt")
    with pytest.raises(sk.InvalidError, match="`only` is empty"):
        sk.load([np.zeros(1), 0], "ckpt", only=[])


@pytest.mark.parametrize("view", ["conjugate", "reversed"])
def test_a_tensor_that_goes_through_a_copy_fills_all_its_leaves(view):
    """Tensors on a device take the same way."""
    saved, target = VIEWS[view](), VIEWS[view]()
    sk.save({"a": saved, "b": saved}, "tied")
    sk.load({"a": target, "b": target}, "tied")
    assert_same(target, saved)
    saved, target = (VIEWS[view]()[0] if view == "reversed" else VIEWS[view]() for _ in "ab")
    sk.save({"flat": sk.Flat(saved, {"a": [1], "b": [2]})}, "flat")
    sk.load({"flat": sk.Flat(target, {"a": [1], "b": [2]})}, "flat")
    assert_same(target, saved)


def test_targets_that_overlap_load_only_if_they_agree():
    saved, target = torch.rand(3, 3), torch.zeros(3, 3)
    sk.save({"a": saved, "b": saved.T, "c": saved[1].numpy()}, "agree")
    sk.load({"a": target, "b": target.T, "c": target[1].numpy()}, "agree")
    assert_same(target, saved)
    sk.save({"a": saved, "b": saved.T + 1}, "differ")
    with pytest.raises(sk.MismatchError, match="shares memory with another tensor"):
        sk.load({"a": target, "b": target.T}, "differ")


def test_a_redistribution_may_write_over_its_source():
    x, y, square = np.zeros(2), np.ones(2), np.arange(4.0).reshape(2, 2)
    sk.redistribute({"a": x, "b": y, "c": square.T}, {"a": y, "b": x, "c": square})
    assert (x.tolist(), y.tolist(), square.tolist()) == ([1, 1], [0, 0], [[0, 2], [1, 3]])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_is_filled_in_place_and_scatters_into_a_module(layout):
    def holding(dense):
        (module := torch.nn.Module()).register_buffer("edges", dense.to_sparse(layout=layout))
        return module

    sk.save({"edges": holding(torch.eye(3)).edges}, "ckpt")
    sk.load({"edges": (target := holding(torch.ones(3, 3)).edges)}, "ckpt")
    assert_same(target.to_dense(), torch.eye(3))
    sk.scatter(sk.gather(holding(torch.eye(3))), loaded := holding(torch.eye(3).flip(0)))
    assert_same(loaded.edges.to_dense(), torch.eye(3))


def test_an_expanded_target_beside_its_base_is_refused_before_anything_is_written():
    sk.save({"wide": torch.ones(3, 2), "base": torch.ones(2)}, "ckpt")
    with pytest.raises(sk.InvalidError, match=r"^wide: .* one place.*\n  the state is unchanged$"):
        sk.load({"wide": (base := torch.zeros(2)).expand(3, 2), "base": base}, "ckpt")
    assert not base.any()
