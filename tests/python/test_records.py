"""Configuration objects and other records round-trip, with the classes that the program has."""

import argparse
import collections
import dataclasses
import enum
import io
import random
import sys
import types

import numpy as np
import pytest
import torch
from jobs import assert_same, execute, script
from omegaconf import OmegaConf
from test_other_state import Callback

import shardkeep as sk

Mode = enum.IntEnum("Mode", "fast slow")
Access = enum.Flag("Access", "read write")
Layer = enum.Enum("Layer", {"linear": torch.nn.Linear, "conv": torch.nn.Conv1d})
Nothing = collections.namedtuple("Nothing", "")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    width: int


@dataclasses.dataclass
class Config:
    size: Size
    mode: Mode
    mask: object = None

    def __post_init__(self):
        self.doubled = self.size.width * 2


def records(n):
    tensor = torch.full((2,), float(n))
    return {
        "dataclass": Config(Size(n), Mode(n)),
        "with a tensor": Config(Size(n), Mode(n), tensor + 1),
        "namespace": argparse.Namespace(
            rate=n / 10, modes=[Mode(n)], inner=types.SimpleNamespace(n=n)
        ),
        "enums": [Mode(n), Access(n + 1), list(Layer)[n - 1], {Mode(n)}],
        "member": Mode(n),
        "file": io.BytesIO(bytes(n)),
        "deque": collections.deque([tensor + it for it in range(n)], maxlen=3),
        "keys": {(1, "a"): tensor + 4, 0.5: tensor + 5, None: tensor + 6, Mode.fast: [tensor + 7]},
        "plain keys": {Size(n): 1, Mode(n): 2},
        "empty": Nothing(),
        "pair": Pair(tensor + 8, Nothing()),
        "counts": collections.defaultdict(list, a=[tensor + 9]),
    }


def described(item):
    """Classes and contents, in a form that `assert_same` can compare."""
    if isinstance(item, io.BytesIO):
        return item.getvalue(), item.tell()
    if isinstance(item, Config | argparse.Namespace):
        return type(item), described(vars(item))
    if isinstance(item, dict):
        return type(item), {repr(key): described(it) for key, it in item.items()}
    if isinstance(item, collections.deque | list | tuple):
        return type(item), getattr(item, "maxlen", 0), list(map(described, item))
    return item if torch.is_tensor(item) else repr(item)


@pytest.mark.parametrize("has_pattern", [True, False])
@pytest.mark.parametrize("is_inner", [False, True])
def test_records_come_back_with_their_classes(is_inner, has_pattern):
    saved, state = records(2), records(1) if has_pattern else dict.fromkeys(records(1))
    saved["file"].seek(1)
    sk.save({"it": Callback(**saved) if is_inner else saved}, "ckpt")
    sk.load({"it": (callback := Callback(**state)) if is_inner else state}, "ckpt")
    assert_same(described(callback.state if is_inner else state), described(saved))


def test_records_are_filled_where_they_are_unless_they_are_frozen():
    sk.save(records(2), "ckpt")
    before = dict(state := records(1))
    mask, size = state["with a tensor"].mask, state["dataclass"].size
    sk.load(state, "ckpt")
    for key in ("dataclass", "namespace", "deque"):
        assert state[key] is before[key]
    assert state["with a tensor"].mask is mask and size.width == 1


def test_read_gives_plain_data_which_scatters_into_records():
    sk.save(records(2), "ckpt")
    whole = sk.read("ckpt")
    assert whole["dataclass"] == {"size": {"width": 2}, "mode": 2, "mask": None, "doubled": 4}
    assert list(whole["keys"]) == [(1, "a"), 0.5, None, 1] and whole["deque"].maxlen == 3
    chosen = ["dataclass", "with a tensor", "member", "deque", "pair", "empty"]
    state, expected = ({key: records(n)[key] for key in chosen} for n in (1, 2))
    sk.scatter({key: whole[key] for key in chosen}, state)
    assert_same(described(state), described(expected))


def test_a_dataclass_with_other_fields_is_a_mismatch():
    sk.save({"config": Size(1)}, "ckpt")
    with pytest.raises(sk.MismatchError, match="only in the state: config.doubled|config.mask"):
        sk.load({"config": records(1)["dataclass"]}, "ckpt")


def test_attributes_that_were_set_later_come_back():
    saved, loaded = ({"a": argparse.Namespace(rate=1), "c": records(1)["dataclass"]} for _ in "ab")
    saved["a"].steps, saved["c"].cache, saved["c"].log = 9, torch.ones(1), print
    assert "c: log cannot be stored" in sk.save(saved, "ckpt").notes[0]
    sk.load(loaded, "ckpt")
    assert_same((loaded["a"].steps, loaded["c"].cache), (9, torch.ones(1)))


def test_nothing_is_imported_by_a_saved_name(tmp_path):
    (tmp_path / "elsewhere.py").write_text(
        "import dataclasses\nSecret = dataclasses.make_dataclass('Secret', ['n'])\n"
        "Secret.__module__ = __name__"
    )
    code = """
        import shardkeep as sk
        from elsewhere import Secret
        sk.save({"a": Secret(1), "b": {"c": [Secret(2)]}}, "ckpt")
    """
    execute(sys.executable, script(code))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        notes = sk.load(state := {"a": None}, "ckpt", only="a").notes
        with pytest.raises(sk.MismatchError, match="elsewhere:Secret is not defined"):
            sk.load({"b": Callback(c=[])}, "ckpt", only="b")
    assert state == {"a": {"n": 1}} and "is plain data" in notes[0]
    assert "elsewhere" not in sys.modules


def test_an_object_gets_data_of_another_size_and_other_keys():
    shared = torch.rand(3, 4).T
    saved = {
        "rows": torch.rand(7, 4),
        "pending": {2: torch.rand(2, 2), 3: torch.rand(2, 2)},
        "cache": {"a": torch.rand(2, 2), "b": torch.rand(2, 2)},
        "same": [shared, shared],
        "columns": np.asfortranarray(np.random.rand(3, 2)),
    }
    young = {"rows": torch.rand(2, 4), "pending": {1: torch.rand(2, 2)}, "same": None}
    sk.save({"it": Callback(**saved)}, "ckpt")
    loaded = Callback(**young, cache={"a": torch.rand(2, 2)}, columns=np.zeros((3, 2)))
    sk.load({"it": loaded}, "ckpt")
    assert_same(loaded.state, saved)
    first, second = loaded.state["same"]
    assert (
        first is second and first.stride() == (1, 4) and loaded.state["columns"].flags.f_contiguous
    )


def test_an_object_may_clear_a_large_tensor_before_it_reads_its_state():
    class Sum(Callback):
        def load_state_dict(self, state):
            self.state["total"].zero_().add_(state["total"])

    sk.save(Sum(total=torch.ones(35 << 20)), "ckpt")
    sk.load(loaded := Sum(total=torch.empty(35 << 20)), "ckpt")
    assert loaded.state["total"].all()


def test_generators_that_an_object_makes_later_come_back():
    made = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()]
    sk.save({"it": Callback(made=made)}, "ckpt")
    sk.load({"it": (loaded := Callback(made=None))}, "ckpt")

    def draws(all):
        return [it.random() for it in all[:3]], torch.rand(2, generator=all[3])

    assert_same(draws(loaded.state["made"]), draws(made))


def test_an_object_is_never_given_a_dict_in_place_of_an_object():
    sk.save({"it": Callback(teacher=torch.nn.Linear(1, 1))}, "ckpt")
    with pytest.raises(sk.MismatchError, match="it.teacher: .* class Linear, but the state has"):
        sk.load({"it": Callback(teacher=None)}, "ckpt")


def test_a_part_of_a_configuration_keeps_the_values_that_it_takes_from_outside():
    def part(n):
        inner = {"rate": "${base}", "up": ["${...base}"], "own": n, "again": "${.own}"}
        return OmegaConf.create({"base": n, "part": inner}).part

    sk.save({"top": part(2), "it": Callback(part=part(2), late=part(2))}, "ckpt")
    sk.load(state := {"top": part(1), "it": Callback(part=part(1))}, "ckpt")
    for loaded in (state["top"], *state["it"].state.values()):
        loaded.own = 5
        expected = {"rate": 2, "up": [2], "own": 5, "again": 5}
        assert OmegaConf.to_container(loaded, resolve=True) == expected


class History(list):
    __slots__ = ("best",)


class Cache(collections.OrderedDict):
    def __setitem__(self, key, item):
        self.writes = getattr(self, "writes", 0) + 1
        super().__setitem__(key, item)


class Table(collections.UserDict):
    pass


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def derived(n, item):
    history, table, ordered = History([item] * n), Table(a=item), collections.OrderedDict(a=item)
    history.best, table.mode, ordered.limit, (empty := History()).best = n, Mode(n), n, n
    (cache := Cache(a=item)).writes = 10 * n
    return dict(history=history, table=table, ordered=ordered, empty=empty, cache=cache) | {
        "dotted": Dotted(a=item),
        "largest": torch.full((1, 1), n).max(0),
    }


@pytest.mark.parametrize("make", [float, lambda n: torch.full((2,), n)])
@pytest.mark.parametrize("has_pattern", [True, False])
@pytest.mark.parametrize("is_inner", [False, True])
def test_subclasses_of_containers_keep_their_classes_and_attributes(is_inner, has_pattern, make):
    saved, state = derived(2, make(2)), derived(1, make(1))
    state["history"].append(make(0))
    before = dict(state := state if has_pattern else dict.fromkeys(state))
    sk.save({"it": Callback(**saved) if is_inner else saved}, "ckpt")
    sk.load({"it": (callback := Callback(**state)) if is_inner else state}, "ckpt")
    for key, it in (callback.state if is_inner else state).items():
        assert type(it) is type(saved[key]) and repr(it) == repr(saved[key])
        assert repr(object.__getstate__(it)) == repr(object.__getstate__(saved[key]))
        assert is_inner or not has_pattern or key == "largest" or it is before[key]
    assert type(sk.read("ckpt")["it"]["history"]) is list


def test_a_containers_attribute_that_is_no_plain_value_is_refused():
    (history := History([1])).best = torch.ones(1)
    with pytest.raises(sk.InvalidError, match="it: the attribute `best` of its History"):
        sk.save({"it": history}, "ckpt")
