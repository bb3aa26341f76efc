"""A step's metric is read only if that step is saved, since reading it may wait for a GPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import run

import shardkeep as sk

READS = []


class Watched(torch.Tensor):
    """Records each call that would wait for a GPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in {"__float__", "__bool__", "item", "tolist", "cpu", "numpy", "to"}:
            READS.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def metrics():
    return [(saved.step, saved.metric) for saved in sk.ls("run")]


def test_a_tensor_is_read_only_at_the_steps_that_are_saved():
    def train():
        read_at = []
        with sk.Checkpointer("run", {"w": np.ones(2)}, every_steps=4) as ckpt:
            for step in range(1, 20):
                if step == 9:
                    ckpt.request_stop()
                loss = (torch.ones((), requires_grad=True) * step).as_subclass(Watched)
                stop = ckpt.step(step, metric=loss)
                read_at += [step] * len(READS)
                READS.clear()
                if stop:
                    return read_at

    assert run(2, train) == [[4, 8, 10]] * 2
    assert metrics() == [(4, 4.0), (8, 8.0), (10, 10.0)]


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_later_save_of_the_step_gets_the_metric_as_it_was_given(make):
    def train():
        with sk.Checkpointer("run", {"w": np.ones(2)}) as ckpt:
            ckpt.step(1, metric=(total := make(2.5)))
            total *= 0
            ckpt.save(1)
            ckpt.save(2)
            ckpt.step(3, metric=1.0)
            ckpt.resume()
            ckpt.save(3)

    run(1, train)
    assert metrics() == [(1, 2.5), (2, None), (3, None)]


@pytest.mark.parametrize("bad", ["low", torch.ones(2), np.ones(2), [1.0]])
def test_a_metric_that_is_no_number_fails_at_once_and_costs_no_save(bad):
    with sk.Checkpointer("run", {"w": np.ones(2)}, every_steps=9) as ckpt:
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            ckpt.step(1, metric=bad)
        ckpt.save(1)
    assert metrics() == [(1, None)]


@pytest.mark.parametrize("background", [True, False])
def test_one_ranks_metric_that_cannot_be_read_fails_the_save_on_all(background):
    def train():
        metric = torch.ones((), device="meta" if dist.get_rank() == 1 else "cpu")
        options = {"every_steps": 2, "background": background, "timeout": 30}
        with (
            pytest.raises(sk.InvalidError, match="rank 1: the metric is not a") as raised,
            sk.Checkpointer("run", {"w": np.ones(2)}, **options) as ckpt,
        ):
            ckpt.step(1, metric=metric)
            ckpt.step(2, metric=metric)
        return str(raised.value)

    first, second = run(2, train)
    assert first == second
    assert metrics() == []
