"""Tensor subclasses, several shards under one name, and targets that share memory."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, run
from test_other_state import Callback
from torch import nn
from torch.distributed._shard import sharded_tensor

import shardkeep as sk


class Packed(torch.Tensor):
    """Codes and a scale, with an offset that only its context has."""

    def __new__(cls, codes, scale, offset):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, offset):
        self.codes, self.scale, self.offset = codes, scale, offset

    def __tensor_flatten__(self):
        return ["codes"] + ["scale"] * (self.scale is not None), {"offset": self.offset}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, *_):
        return cls(inner["codes"], inner.get("scale"), context["offset"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        first = arguments[0]
        if function is torch.ops.aten.detach.default:
            return cls(first.codes, first.scale, first.offset)
        assert function is torch.ops.aten.copy_.default
        if cls.copies_offset:
            first.offset = arguments[1].offset
        return first

    copies_offset = True


def packed(n, has_scale):
    if has_scale:
        return Packed(torch.full((3, 2), n, dtype=torch.int8), torch.tensor(n / 2), n)
    return Packed(torch.full((3, 2), n / 2), None, n)


def holding(tensor):
    (module := nn.Module()).weight = nn.Parameter(tensor, requires_grad=False)
    return module


PLACES = {
    "item": (lambda it: it, lambda it: it),
    "parameter": (holding, lambda it: it.weight),
    "in an object": (lambda it: Callback(it=it), lambda it: it.state["it"]),
}


@pytest.mark.parametrize("has_scale", [False, True])
@pytest.mark.parametrize("place", [*PLACES, "nowhere"])
def test_a_subclass_keeps_its_inner_tensors_and_its_context(place, has_scale):
    put, get = PLACES.get(place, PLACES["in an object"])
    sk.save({"x": put(saved := packed(2, has_scale))}, "ckpt")
    sk.load(state := {"x": put(packed(1, has_scale) if place in PLACES else None)}, "ckpt")
    loaded = get(state["x"])
    assert type(loaded) is Packed
    assert_same([loaded.codes, loaded.scale, loaded.offset], [saved.codes, saved.scale, 2])


def test_a_context_that_cannot_be_restored_is_an_error(monkeypatch):
    monkeypatch.setattr(Packed, "copies_offset", False)
    sk.save(holding(packed(2, True)), "ckpt")
    with pytest.raises(sk.MismatchError, match="weight: its Packed was saved with .*'offset': 2"):
        sk.load(holding(packed(1, True)), "ckpt")
    with pytest.raises(sk.InvalidError, match="x: the context that its Packed flattens to"):
        sk.save({"x": Packed(torch.ones(1), torch.ones(1), print)}, "ckpt")


WHOLE = torch.arange(24.0).reshape(8, 3)


def own_rows(fill):
    """Each of two ranks has two blocks of two rows."""
    starts = [2 * dist.get_rank(), 4 + 2 * dist.get_rank()]
    return {start: WHOLE[start : start + 2] * fill for start in starts}


def merged(rows):
    return sk.Merged(*({"w": sk.Sharded(it, (8, 3), (start, 0))} for start, it in rows.items()))


def as_sharded_tensor(rows):
    place = f"rank:{dist.get_rank()}/cpu"
    shards = [
        sharded_tensor.Shard(it, sharded_tensor.ShardMetadata([start, 0], [2, 3], place))
        for start, it in rows.items()
    ]
    return {"w": sharded_tensor.init_from_local_shards(shards, 8, 3)}


@pytest.mark.parametrize("join", [merged, as_sharded_tensor])
def test_a_rank_may_have_several_shards_of_one_tensor(join):
    def there_and_back():
        sk.async_save(join(own_rows(1)), "ckpt").wait()
        assert_same(sk.all_gather(join(own_rows(1))), {"w": WHOLE})
        sk.load(join(rows := own_rows(0)), "ckpt")
        assert_same(rows, own_rows(1))

    run(2, there_and_back)
    assert_same(sk.read("ckpt"), {"w": WHOLE})


def test_two_tensors_under_one_name_are_refused():
    with pytest.raises(sk.InvalidError, match="w is in the state twice"):
        sk.save(sk.Merged({"w": torch.ones(1)}, {"w": torch.zeros(1)}), "ckpt")
    with pytest.raises(sk.InvalidError, match="w: .*(overlap|twice)"):
        sk.save(merged({0: WHOLE[:5], 4: WHOLE[4:]}), "ckpt")


def test_undeclared_state_whose_form_differs_by_rank_returns_to_its_rank():
    def own(fill):
        count = dist.get_rank() + 1
        (module := nn.Module()).register_buffer("seen", torch.full((count,), fill))
        dtype = [np.int8, np.float32][dist.get_rank()]
        rows = Callback(rows=torch.full((count * fill, 2), fill))
        return {"a": np.full(2, fill, dtype), "b": torch.ones(count * fill), "c": rows, "m": module}

    def there_and_back():
        (note,) = sk.save(saved := own(1), "ckpt").notes
        assert "a, b, c.rows, m.seen differ, so all are kept as per-rank state" in note
        sk.load(loaded := own(0), "ckpt")
        assert_same(*([it["a"], it["b"], it["c"].state, it["m"].seen] for it in (loaded, saved)))

    run(2, there_and_back)
    assert sk.read("ckpt")["b"][1].shape == (2,)


@pytest.mark.parametrize("view", [lambda it: it.view(torch.int32), torch.Tensor.numpy])
def test_two_views_of_the_same_bytes_load_only_if_they_agree(view):
    saved, target = torch.rand(100), torch.zeros(100)
    sk.save({"a": saved, "b": view(saved.clone())}, "agree")
    sk.load({"a": target, "b": view(target)}, "agree")
    assert_same(target, saved)
    sk.save({"a": saved, "b": view(saved + 1)}, "differ")
    with pytest.raises(sk.MismatchError, match="shares memory"):
        sk.load({"a": target, "b": view(target)}, "differ")


CUTS = {
    "columns": lambda it: list(it.reshape(4, 1000).T),
    "tiles": lambda it: [
        t for row in np.split(it.reshape(4, 1000), 2) for t in np.hsplit(row, 250)
    ],
    "planes": lambda it: list(np.moveaxis(it.reshape(2, 2, 1000), 2, 0)),
    "and the whole": lambda it: [*it.reshape(4, 1000).T, it],
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_interleaved_targets_are_not_compared_pair_by_pair(cut, monkeypatch):
    calls, shares = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *it: calls.append(1) or shares(*it))
    sk.save(parts := cut(np.arange(4000)), "ckpt")
    sk.load(cut(target := np.zeros(4000, int)), "ckpt")
    assert_same(target, np.arange(4000))
    assert len(calls) <= 2 * len(parts)


def with_views(n):
    flat = torch.arange(12.0) * n
    views = [flat[:6].view(2, 3).T, flat[6:], flat[1:2].expand(3), flat.view(torch.int32)[2:4]]
    return {"views": views, "flat": flat}


def as_objects(state):
    return {key: Callback(it=it) for key, it in state.items()}


@pytest.mark.parametrize("fresh", ["none", "flat", "whole"])
@pytest.mark.parametrize("place", ["state", "object", "two objects"])
def test_views_of_one_storage_are_views_again(place, fresh):
    put, get = {
        "state": (dict, dict),
        "object": (lambda it: {"o": Callback(**it)}, lambda it: it["o"].state),
        "two objects": (as_objects, lambda all: {k: it.state["it"] for k, it in all.items()}),
    }[place]
    saved, young = with_views(1), with_views(0)
    if fresh != "whole" or place == "state":
        young |= {"views": []} if fresh != "none" else dict.fromkeys(young)
    sk.save(put(saved), "ckpt")
    sk.load(state := put(young), "ckpt")
    for it in (saved, get(state)):
        it["flat"] += 1
    assert_same(get(state), saved)


def test_what_was_in_two_places_is_one_object_again():
    def make():
        history, array, weight = [1.0], np.ones(2), nn.Parameter(torch.ones(2))
        pool = {"items": [torch.ones(1)], "history": history}
        first = Callback(pool=pool, pair=(array, weight), apart=[1.0])
        return {"a": first, "b": Callback(pool=pool, all=[history, array, weight])}

    sk.save({"job": make()}, "ckpt")
    for state in (make(), {"a": Callback(), "b": Callback()}):
        sk.load({"job": state}, "ckpt")
        a, b = (it.state for it in state.values())
        assert a["pool"] is b["pool"] and a["pool"]["history"] is b["all"][0] is not a["apart"]
        assert a["pair"][0] is b["all"][1] and a["pair"][1] is b["all"][2]


def test_the_states_own_containers_stay_and_new_places_share_them():
    sk.save({"a": (shared := [1]), "b": shared, "c": {0: shared}}, "ckpt")
    sk.load(state := {"c": None, "a": (a := []), "b": (b := [])}, "ckpt")
    assert state["a"] is a and state["b"] is b and a == b == [1]
    assert any(state["c"][0] is it for it in (a, b))
    sk.load(state := {"a": [0], "b": None}, "ckpt", only="b")
    assert state == {"a": [0], "b": [1]}


def test_extra_state_keeps_what_it_shares():
    class Remembering(nn.Module):
        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    saved, loaded = Remembering(), Remembering()
    saved.state, loaded.state = {"a": (shared := [torch.ones(1)]), "b": shared}, None
    sk.save(nn.Sequential(saved), "ckpt")
    sk.load(nn.Sequential(loaded), "ckpt")
    assert loaded.state["a"] is loaded.state["b"]


class Tagged(torch.Tensor):
    pass


def decorated(n, size=2):
    made = {
        "plain": torch.full((size,), n / 2),
        "tagged": torch.full((size,), n / 2).as_subclass(Tagged),
        "trained": torch.full((size,), n / 2, requires_grad=True),
        "parameter": nn.Parameter(torch.full((size,), n / 2)),
        "frozen": nn.Parameter(torch.full((size,), n / 2), requires_grad=False),
    }
    made["plain"].scale = made["tagged"].scale = n
    return made


@pytest.mark.parametrize(
    ("is_inner", "size"), [(False, None), (False, 2), (True, None), (True, 2), (True, 3)]
)
def test_a_tensor_keeps_its_class_its_attributes_and_its_need_of_a_gradient(is_inner, size):
    saved, state = decorated(2), decorated(1, size) if size else dict.fromkeys(decorated(1))
    before = dict(state)
    sk.save({"it": Callback(**saved) if is_inner else saved}, "ckpt")
    sk.load({"it": (callback := Callback(**state)) if is_inner else state}, "ckpt")
    loaded = callback.state if is_inner else state
    for key, it in saved.items():
        forms = ((type(t), vars(t), t.requires_grad, t.tolist()) for t in (loaded[key], it))
        assert_same(*forms)
    assert (loaded["parameter"] is before["parameter"]) == (size == 2)


def test_a_tensors_attribute_that_is_no_plain_value_is_refused_in_an_object():
    (tensor := torch.ones(1)).scale = torch.ones(1)
    with pytest.raises(sk.InvalidError, match="it: its attribute `scale` is no plain value"):
        sk.save(Callback(it=tensor), "ckpt")
    sk.save(Callback(it=tensor.data, scale=tensor.scale), "ckpt")


def test_a_parameter_of_a_subclass_that_is_made_later_is_a_parameter_again():
    sk.save(Callback(it=nn.Parameter(packed(2, True))), "ckpt")
    sk.load(loaded := Callback(it=None), "ckpt")
    assert isinstance(loaded.state["it"], nn.Parameter) and loaded.state["it"].requires_grad
