"Loader workers that the user did not ask for, and runs in other processes."

import json
import os
from functools import partial

import pytest
import torch
from gpu_kit import SIMULATED, fit
from kit import HERE, Augmented, Net, same, tensors, warns, weights
from torch.utils.data import random_split

exact = partial(fit, deterministic=True, epochs=1)


class OnDevice:
    def __init__(self):
        self.x, self.y = (t.cuda() for t in tensors().tensors)

    def __len__(self):
        return 100

    def __getitem__(self, i):
        return self.x[i], self.y[i]


class Moving(Augmented):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x.cuda(), y


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})


def test_automatic_workers_give_the_same_run(three_cores):
    run = exact(data=Augmented(), dl_workers=None)
    assert json.loads((run.path / "run.json").read_text())["summary"]["workers"] == 2
    same(run.model, exact(data=Augmented()).model)


def test_a_split_of_tensors_on_the_device_gets_no_workers(three_cores):
    part = random_split(OnDevice(), [80, 20])[0]
    with warns("worker", times=0):
        same(exact(data=part, dl_workers=None).model, exact(data=part).model)


def test_data_that_moves_itself_is_loaded_in_this_process(three_cores):
    with warns("worker"):
        same(exact(data=Moving(), dl_workers=None).model, exact(data=Moving()).model)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = torch.full((8,), 2.0).cuda()  # neither a parameter nor a buffer

    def forward(self, x, y):
        return super().forward(x * self.scale, y)


def test_a_background_run_keeps_plain_tensors_on_the_device(tmp_path, monkeypatch):
    if SIMULATED:  # the new process needs the device too
        (tmp_path / "sitecustomize.py").write_text("import simulated_cuda\nsimulated_cuda.install()")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [tmp_path, HERE / "gpu"])))
    same(weights(exact(model=Scaled().cuda(), background=True).wait()), weights(exact(model=Scaled())))
