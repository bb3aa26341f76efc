"""Resumes a job both with `torch.save` and `load_state_dict`, and with shardkeep."""

import io
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch

import shardkeep as sk


class Job(NamedTuple):
    state: dict
    # Takes a step by its number, and returns the tensors that show what the job does.
    step: object


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def continued(job, steps):
    """The bits of what a job computes in these steps."""
    found = []
    for number in steps:
        seed(1000 + number)
        for tensor in job.step(number):
            found.append(
                tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            )
    return found


def start(make, number):
    seed(number)
    return make()


def resumed_by_torch(job, file, steps):
    """`None` if torch cannot resume it."""
    try:
        for key, saved in torch.load(io.BytesIO(file), weights_only=False).items():
            job.state[key].load_state_dict(saved)
        return continued(job, steps)
    except Exception:
        return None


def pickled(state):
    try:
        torch.save({key: it.state_dict() for key, it in state.items()}, file := io.BytesIO())
        return file.getvalue()
    except Exception:
        return b""


def compare(make, saved_at=4, more=4, rolls_back=False):
    """Asserts that we resume as well as torch does. Returns "exact", "refused" or "inexact".

    "inexact" means that the job's own `state_dict` lacks something, so that torch drifts too.
    With `rolls_back`, the load is into the job that saved and trained on, and not into a new one.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job, later = start(make, 0), range(saved_at, saved_at + more)
        continued(job, range(saved_at))
        file = pickled(job.state)
        try:
            sk.save(job.state, "ckpt")
        except sk.InvalidError as error:
            print(error)
            return "refused"
        expected = continued(job, later)

        def torchs():
            other = start(make, 0 if rolls_back else 1)
            continued(other, range(later.stop if rolls_back else 0))
            return resumed_by_torch(other, file, later)

        try:
            sk.load((target := job if rolls_back else start(make, 1)).state, "ckpt")
            ours = continued(target, later)
        except Exception:
            if torchs() is not None:
                raise
            return "inexact"
        if ours == expected:
            return "exact"
        by_torch = torchs()
    assert by_torch != expected, "torch resumes it exactly, and we do not"
    assert by_torch in (None, ours), "we load another state than torch does"
    return "inexact"
