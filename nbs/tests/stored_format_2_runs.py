"""The calls behind `fixtures/format-2`: what version 2 adds to a run's folder.

They follow the rules of `stored_runs.py`. A fingerprint hashes its data, so the data here is exact on every CPU.
To write the fixture: PYTHONPATH=RELEASE python stored_format_2_runs.py RELEASE FOLDER
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import torch
import torch.nn.functional as F
from stored_runs import At, Net, ending, jitter, tars
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset

import trainlib
from trainlib import EMA, Buckets, Callback, Mix, NextToken, Output, Packed, Phases, Run, SpikeGuard

SAMPLES = [((torch.arange(8) * (i + 1) + i // 13) % 13 / 8 - 0.75, i % 3) for i in range(112)]
TRAIN, VAL = Subset(SAMPLES, range(100)), Subset(SAMPLES, range(100, 112))


def fit(folder, stop_at, data=TRAIN, model=None, val=VAL, **options):
    "26 steps in 2 epochs, with a validation and a snapshot every 5 steps."
    defaults = dict(bs=8, lr=0.02, epochs=2, seed=5, run_valid_every_iters=40, chkpt_every_iters=10**6, resume=True)
    options = defaults | dict(stop_at=stop_at or None, quiet=True, device="cpu", half=False) | options
    return trainlib.train(folder, model or Net(), data, val, **options)


# Frozen weights, steering and forks


class Recorder(Callback):
    "Records a column at each validation, and one between two of them, which a snapshot finds waiting."

    def on_step(self, state):
        if state.step == 17:
            state.record(mark=17)

    def on_validation(self, state):
        state.record(score=-state.metrics["val_loss"])


def adapter(folder, stops):
    "Its body is stored once. The last sample is a NaN, so there is a crash bundle."
    data = [*SAMPLES[:99], (torch.full((8,), torch.nan), 0)]
    options = dict(freeze="body", save="trainable", keep=2, chkpt_every_iters=40, config={"rank": 4, "tags": ["a"]})
    return fit(folder, stops and 18, data, callbacks=[Recorder(), EMA(0.9)], monitor="score", maximize=True, **options)


def halve_first_group(state):
    state.optimizer.param_groups[0]["peak_lr"] /= 2


def steered(folder, stops):
    "Changed by a callback and by hand, and extended. Its sampler's indices are noted."
    model, data = Net(), DataLoader(TRAIN, 8, sampler=RandomSampler(TRAIN, replacement=True))
    model.head.lr_scale = 0.5
    callbacks = [At(3, lambda state: state.set(weight_decay=0.3)), At(4, halve_first_group)]
    if folder.exists():
        return fit(folder, None, data, model, callbacks=callbacks)
    run = fit(folder, 7, data, model, callbacks=callbacks).resume(lr=0.05, clip_gradient_norm=0.25, stop_at=11)
    return run.resume(more_steps=6, stop_at=13 if stops else None)


def forked(folder, stops):
    "Stopped between the steps that it skips. The same call finds the fork again."
    options = dict(data=tars(folder, window=2), freeze="body", save="trainable")
    if not (folder / "run-001").exists():
        fit(folder, 7, **options)
    changes = dict(skip=[7, 12], lr=0.01, lr_schedule="wsd")
    return fit(folder, stops and 9, fork_from=Run(folder / "run-001").at(5), **changes, **options)


def went_back(folder, stops):
    callbacks = [At(8, lambda state: state.go_back([2, 12])), SpikeGuard()]
    return fit(folder, stops and 9, callbacks=callbacks)


# The parts of a snapshot


def muon(folder, stops):
    (model := Net()).body.use_muon = True
    return fit(folder, stops and 9, model=model, optimizer="muon")


def phases(folder, stops):
    task = lambda model, batch: Output(model(*batch)[1])  # noqa: E731
    return fit(folder, stops and 9, task=Phases({"head": task, "body": task}, every={"body": 2}))


class Tempered(nn.Module):
    "A loss with a state."

    def __init__(self, always=False):
        super().__init__()
        self.always = always
        self.register_buffer("heat", torch.tensor(1.0))

    def forward(self, logits, target):
        self.heat = self.heat + (self.training or self.always) / 8
        return F.cross_entropy(logits / self.heat, target)


class KeepsHeat(Callback):
    "The stored runs' validations heated their `Tempered` too. With `always`, this does so on purpose."

    def on_validation(self, state):
        loss = state.settings.loss_fn
        loss.heat = loss.heat.clone()


class Scaled(Subset):
    scale = 1.0

    def __getitem__(self, i):
        x, y = SAMPLES[i]
        return self.scale * x, y

    def __getitems__(self, indices):
        return [self[i] for i in indices]


def changed_by_callbacks(folder, stops, loss=None):
    "A module's mode, a parameter's freezing and the data are changed before the stop, and not again."
    net, data = Net(), Scaled(SAMPLES, range(100))
    model = nn.Sequential(net.body, nn.BatchNorm1d(4), net.head)
    model[0].bias = None  # BatchNorm leaves it a gradient of rounding errors, which Adam would follow

    def change(state):
        model[1].eval()
        model[2].bias.requires_grad = False
        data.scale = 2.0

    callbacks = [At(4, change)] if loss else [At(4, change), KeepsHeat()]
    return fit(folder, stops and 9, data, model, loss_fn=loss or Tempered(always=True), callbacks=callbacks)


class Follows(Callback):
    "Moves a weight by its gradient. At the step `fails_at`, it raises instead."

    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def on_step(self, state):
        if state.step == self.fails_at:
            raise ZeroDivisionError
        state.model.head.bias.data -= state.model.head.bias.grad / 10


def between_callbacks(folder, stops):
    "It failed after the first of a step's callbacks, and the second needs the gradients."
    with suppress(ZeroDivisionError):
        fit(folder, None, callbacks=[Follows(), Follows(stops and 9)])
    return Run(folder)


# Orders


def buckets(folder, stops):
    (model := Net()).room = 32
    return fit(folder, stops and 9, Buckets(TRAIN, [2 + i * 7 % 11 for i in range(100)], max_tokens=64), model)


def batch_sampler(folder, stops):
    return fit(folder, stops and 9, DataLoader(TRAIN, batch_sampler=BatchSampler(RandomSampler(TRAIN), 8, False)))


def packed(folder, stops):
    class Bigrams(nn.Embedding):
        def forward(self, ids, position_ids=None):
            return super().forward(ids)

    model = Bigrams.from_pretrained(torch.arange(25.0).view(5, 5) % 7 / 8, freeze=False)
    sequences = [torch.arange(2 + i % 7) * i % 5 for i in range(112)]
    data, val = Packed(sequences[:100], 8), Packed(sequences[100:], 8)
    return fit(folder, stops and 5, data, model, val, task=NextToken())


class Keyed(IterableDataset):
    def __init__(self, name, count):
        self.name, self.total_samples = name, count

    def __iter__(self):
        return ({"__key__": f"{self.name}{i}", "pair": jitter(SAMPLES[i])} for i in range(self.total_samples))


def mixed_streams(folder, stops):
    "Their keys are noted."
    data = Mix([Keyed("a", 30), Keyed("b", 70)], weights=[1, 2])
    task = lambda model, batch: Output(model(*batch["pair"])[1])  # noqa: E731
    return fit(folder, stops and 9, data, val=Keyed("v", 12), task=task)


# A store


def mirrored(folder, stops):
    "`folder` is what a store holds. It is uploaded for the call, which has an empty disk, and downloaded after."
    store = fsspec.filesystem("memory")
    for file in filter(Path.is_file, folder.rglob("*")):
        store.pipe_file(f"/format-2/{file.relative_to(folder).as_posix()}", file.read_bytes())
    with tempfile.TemporaryDirectory() as disk, mock.patch.dict(os.environ, TRAINLIB_CACHE=disk):
        fit("memory://format-2", stops and 9, freeze="body", save="trainable")
    shutil.rmtree(folder, ignore_errors=True)
    for name in store.find("/format-2"):
        (file := folder / name.removeprefix("/format-2/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(store.cat_file(name))
    store.rm("/format-2", recursive=True)
    return Run(folder)


WHOLE = adapter, steered, forked, mirrored  # the others keep only what a resume needs
CALLS = *WHOLE, went_back, muon, phases, changed_by_callbacks, between_callbacks
CALLS += buckets, batch_sampler, packed, mixed_streams


# Writing the fixture


def keep(folder, to, is_whole):
    unneeded = ["cache", "curves", "*.png", ".lock", "error.txt"]
    unneeded += [] if is_whole else ["past", "best.pt", "last.pt", "[0-9]*.pt", ".links", "*.txt", "usage.csv"]
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns(*unneeded))
    for file in [] if is_whole else sorted(to.glob("*/state/*.pt"))[:-1]:
        file.unlink()


def write(fixture, calls, whole):
    torch.set_num_threads(1)
    fixture.mkdir()
    for call in calls:
        name = call.__name__
        expected = ending(call(Path("whole", name), False))
        expected["numbers"] = {key: np.round(values, 7).tolist() for key, values in expected["numbers"].items()}
        assert call(Path("stopped", name), True).status in ("stopped", "failed"), name
        keep(Path("stopped", name), fixture / name, call in whole)
        (fixture / name / "expected.json").write_text(json.dumps(expected) + "\n")


def main(calls, whole, *paths):
    release, fixture = (Path(each).absolute() for each in paths)
    assert Path(trainlib.__file__).is_relative_to(release), trainlib.__file__
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="elsewhere"):
        os.chdir(scratch)  # so that a log names no folder of the machine
        write(fixture, calls, whole)


if __name__ == "__main__":
    main(CALLS, WHOLE, *sys.argv[1:])
