"""The calls behind `fixtures/format-1-names`. They use only the public API, so every release can run them.

Each takes a folder and `stops`. With `stops` it pauses part of the way. Without, it resumes what is there, or else
runs whole. A call is never changed, since its run is stored; so nothing here comes from `kit`, which does change.

To write a release's fixture: PYTHONPATH=RELEASE python stored_runs.py RELEASE FOLDER
"""

import json
import pickle
import random
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate

import trainlib
from trainlib import Callback, Curriculum, Mix, Output, Run, Shards, metrics

SHARDS = Path(__file__).absolute().parent / "fixtures" / "format-1" / "shards"


def sample(i):
    return torch.arange(8.0).add(i).sin(), i % 3


def jitter(pair):
    "An augmentation that draws from all three global generators."
    return torch.as_tensor(pair[0]) + 0.3 * (torch.rand(8) - np.random.rand() + random.random()), pair[1]


class Samples:
    "At `bs=8` and in stored order, the steps `nans` have a NaN and the steps `errors` a label that is no class."

    def __init__(self, n=100, nans=(), errors=()):
        self.n, self.nans, self.errors = n, nans, errors

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        (x, y), step = jitter(sample(i)), i // 8 + 1
        return x * torch.nan if step in self.nans else x, 7 if step in self.errors else y


class Net(nn.Module):
    "Its dropout is on in eval mode too, and is made of `torch.rand`, which every CPU draws alike."

    room = 8  # how many samples its memory holds

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 4), nn.Linear(4, 3)
        for i, p in enumerate(self.parameters()):
            p.data = torch.arange(p.numel()).mul(i + 1.7).cos().view_as(p) / 2

    def logits(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden * (torch.rand(hidden.shape) > 0.2))

    def forward(self, x, y):
        if self.training and len(x) > self.room:
            raise torch.OutOfMemoryError
        logits = self.logits(x)
        return logits, F.cross_entropy(logits, y)


class At(Callback):
    "Calls `f(state)` when the run has come to `step` for the `visit`-th time."

    def __init__(self, step, f, visit=1):
        self.step, self.f, self.left = step, f, visit

    def on_step(self, state):
        if state.step == self.step:
            self.left -= 1
            if self.left == 0:
                self.f(state)


def press_stop(state):
    signal.raise_signal(signal.SIGINT)


def fit(folder, stop_at, data=None, model=None, **options):
    "26 steps in 2 epochs, with a validation and a snapshot every 10 steps."
    defaults = dict(bs=8, lr=0.02, epochs=2, seed=5, run_valid_every_iters=80, chkpt_every_iters=10**6)
    options = dict(defaults, stop_at=stop_at or None, resume=True, quiet=True, device="cpu", **options)
    return trainlib.train(folder, model or Net(), Samples() if data is None else data, Samples(12), **options)


def in_order(**faults):
    return DataLoader(Samples(208, **faults), batch_size=8)


def tars(folder, **options):
    return Shards(SHARDS / "train.json", ("npy", "cls"), jitter, cache_dir=folder / "cache", **options)


# Orders and optimizers


def collate(samples):
    return jitter(default_collate(samples))


def shuffled(folder, stops):
    return fit(folder, stops and 9, collate_fn=collate)


def unshuffled_sgd(folder, stops):
    return fit(folder, stops and 9, DataLoader(Samples(), 8), optimizer=partial(torch.optim.SGD, momentum=0.9))


def sampler_adamw(folder, stops):
    sampler = WeightedRandomSampler(range(1, 101), 100)
    return fit(folder, stops and 9, DataLoader(Samples(), 8, sampler=sampler), optimizer=torch.optim.AdamW)


def shards(folder, stops):
    return fit(folder, stops and 9, tars(folder, window=2))


def mix(folder, stops):
    return fit(folder, stops and 9, Mix([Samples(20), tars(folder)], weights=[1, 2]))


def by_scores(folder, stops):
    curriculum = Curriculum("hard_first", lambda pair: pair[0].sum())
    return fit(folder, stops and 9, Mix([Samples(70), Samples(30)]), curriculum=curriculum, epochs=3)


def by_loss(folder, stops):
    return fit(folder, stops and 5, curriculum=Curriculum("easy_first", "loss"), epochs=4)


class AtOnce:
    def __call__(self, model, batch):
        return Output(model(*batch)[1])

    def sample_losses(self, model, batch):
        return F.cross_entropy(model.logits(batch[0]), batch[1], reduction="none")


def by_sample_losses(folder, stops):
    return fit(folder, stops and 5, curriculum=Curriculum("sequential", "loss"), task=AtOnce(), epochs=4)


# Streams


class Stream(IterableDataset):
    total_samples = 100

    def __iter__(self):
        return (jitter(sample(i)) for i in range(100))


class Endless(Stream):
    "Goes on from where it was, so an epoch depends on the state that is stored."

    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield jitter(sample(self.at))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def stream(folder, stops):
    return fit(folder, stops and 9, Stream(), collate_fn=collate)


def stateful_stream(folder, stops):
    return fit(folder, stops and 15, Endless(), epochs=3)


def pipeline(folder, stops):
    import webdataset as wds

    data = wds.WebDataset(f"{SHARDS}/train-{{00..03}}.tar.gz", shardshuffle=4).shuffle(10)
    data = data.decode().to_tuple("npy", "cls").map(jitter)
    data.total_samples = 100
    return fit(folder, stops and 9, data)


# Callbacks, metrics and the step


class Nudge(Callback):
    "Moves a weight by how far it has counted."

    def __init__(self, by):
        self.by, self.count = by, 0

    def on_step(self, state):
        self.count += self.by
        state.model.head.bias.data[self.by] += self.count / 1000

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def callbacks(folder, stops):
    "Stops early at its third validation, the second without gain."
    built_in = [
        trainlib.EMA(0.9),
        trainlib.EarlyStopping(2, min_delta=10, restore_best=False),
        trainlib.GradientHealth(),
    ]
    return fit(folder, stops and 11, callbacks=[Nudge(1), *built_in, Nudge(2)], run_valid_every_iters=40)


def torchmetrics_state(folder, stops):
    "One metric keeps sums and the other lists."
    from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

    return fit(folder, stops and 7, metrics={"acc": MulticlassAccuracy(3), "auc": MulticlassAUROC(3)})


def overflowing(model, batch):
    "Its gradient overflows at the first four scales. The rest is fp32, since CPUs round fp16 in different ways."
    with torch.autocast("cpu", enabled=False):
        bias = model.head.bias[0]
        return Output(model(*batch)[1] + 8 * (bias - bias.detach()).half().float())


def fp16(folder, stops):
    return fit(folder, stops and 9, task=overflowing, precision="fp16")


def plateau(folder, stops):
    "Stopped after one cut, and half-way to the next."
    schedule = {"name": "plateau", "patience": 2, "factor": 0.5, "min_delta": 10}
    return fit(folder, stops and 9, lr_schedule=schedule, run_valid_every_iters=16)


def auto_micro_bs(folder, stops):
    "Memory is short at step 3 alone, so later steps are split only because the run remembers."
    short = [At(step, lambda state, room=room: setattr(state.model, "room", room)) for step, room in ((2, 2), (3, 8))]
    hidden = partial(F.batch_norm, running_mean=None, running_var=None, training=True, eps=0.1)
    task = lambda model, batch: Output(model(hidden(batch[0]), batch[1])[1])  # noqa: E731
    return fit(folder, stops and 9, micro_bs="auto", task=task, callbacks=short)


def validation_due(folder, stops):
    return fit(folder, None, callbacks=[At(10, press_stop)] * stops)


def fsdp(folder, stops):
    return fit(folder, stops and 9, devices=2, strategy="fsdp", callbacks=[trainlib.EMA(0.9)])


# Bad steps


def nan_streak(folder, stops):
    "Stopped after two of the three steps that cause a rollback."
    return fit(folder, stops and 14, in_order(nans=(13, 14, 15)), epochs=1)


def rolled_back(folder, stops):
    "Stopped just after a first rollback. The second passes over step 12 too, since the first brought no progress."
    return fit(folder, None, in_order(nans=range(13, 19)), epochs=1, callbacks=[At(11, press_stop, visit=2)] * stops)


def error_streak(folder, stops):
    "Stopped after two of the three errors at which the run gives up."
    with suppress(IndexError):
        fit(folder, stops and 14, in_order(errors=(13, 14, 15)), epochs=1, on_error="skip")
    return Run(folder)


CALLS = [
    *(shuffled, unshuffled_sgd, sampler_adamw, shards, mix, by_scores, by_loss, by_sample_losses),
    *(stream, stateful_stream, pipeline),
    *(callbacks, torchmetrics_state, fp16, plateau, auto_micro_bs, validation_due, fsdp),
    *(nan_streak, rolled_back, error_streak),
]


def ending(run):
    "What a run came to, as words and as lists of numbers."
    meta = json.loads((run.path / "run.json").read_text())
    words = {"status": run.status, "rollbacks": meta["rollbacks"], "best": run.best["step"]}
    words["unusual"] = [f"{row.step} {row.outcome}" for row in run.losses.itertuples() if row.skipped]
    numbers = {name: run.losses[name].tolist() for name in ("loss", "lr")}
    numbers |= {f"history {name}": column.tolist() for name, column in run.history.drop(columns="seconds").items()}
    for name in ("last", "ema"):
        if (file := run.path / f"{name}.pt").exists():
            numbers[name] = torch.cat([t.flatten() for t in torch.load(file, weights_only=True).values()]).tolist()
    if (run.path / "gradients.jsonl").exists():
        numbers["steps with gradients"] = run.gradients.steps.tolist()
    return {"words": words, "numbers": numbers}


def check(run, expected, folder="run-001"):
    found = ending(run)
    assert (run.path.name, found["words"]) == (folder, expected["words"]), (run.path, found["words"])
    assert found["numbers"].keys() == expected["numbers"].keys(), run.path
    for name, values in expected["numbers"].items():
        np.testing.assert_allclose(found["numbers"][name], values, atol=1e-5, err_msg=f"{name} of {run.path}")


# A model that is saved whole


def whole_model(folder):
    "A trained model, with all of trainlib that a model is likely to keep as an attribute."
    model = nn.Linear(8, 3)
    fit(folder, None, model=model, loss_fn=F.cross_entropy)
    model.padded = trainlib.Padded(4, F.mse_loss)
    model.next_token = trainlib.NextToken(0.1, pad=0, groups={"low": [1, 2]})
    model.compound = trainlib.CompoundTokens(["a", "b"], 0.1, pad=0, ignore={"a": [1]}, exclude_from_loss="b")
    model.output, model.metrics = Output(1.5, weight=2), [getattr(metrics, name) for name in metrics.__all__]
    return model


def uses(model):
    "A number from each thing that `whole_model` has."
    table, ids = model.weight.T, torch.arange(24).view(2, 6, 2) % 3
    outputs = [
        model.padded(lambda x: x.roll(1, -1), [table[None, None]] * 2),
        model.next_token(lambda ids: table[ids], ids[..., 0]),
        model.compound(lambda ids: {"a": table[ids[..., 1]], "b": table[ids[..., 0]]}, ids),
    ]
    losses = [each.loss for each in outputs]
    numbers = [(sum(loss.values()) if isinstance(loss, dict) else loss).item() for loss in losses]
    numbers += [model.output.loss, model.metrics[0](table, torch.arange(8) % 3).float().mean().item()]
    model._optimizer.param_groups[0]["lr"] = 0.1
    model(sample(0)[0]).sum().backward()
    model._optimizer.step()
    return numbers + model.weight.flatten().tolist()


# Writing the fixture


def keep(run, to):
    "Copy what a resume needs: the record, and the last snapshot, or both if a rollback is to come."
    unneeded = ("[0-9]*.pt", "last.pt", "best.pt", "ema.pt", "crashes", "exhibits", "curves", "*.png", "*.txt", ".lock")
    shutil.copytree(run.path, to, ignore=shutil.ignore_patterns(*unneeded, "usage.csv"))
    older = sorted((to / "state").glob("*.pt"))[:-1]
    for file in older if to.parent.name not in ("nan_streak", "rolled_back") else ():
        file.unlink()
        for shards in file.parent.glob(f"{file.stem}-*"):
            shutil.rmtree(shards)
    for file in to.glob("state/*/.metadata"):  # torch notes where the folder was, and never reads that
        index = pickle.loads(file.read_bytes())
        index.storage_meta.checkpoint_id = Path(file.parent.name)
        file.write_bytes(pickle.dumps(index))


def write(release, fixture):
    assert Path(trainlib.__file__).is_relative_to(release), trainlib.__file__
    torch.set_num_threads(1)
    fixture.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for call in CALLS:
            whole, stopped, resumed = (Path(scratch, kind, call.__name__) for kind in ("whole", "stopped", "resumed"))
            expected = ending(call(whole, False))
            expected["numbers"] = {name: np.round(values, 7).tolist() for name, values in expected["numbers"].items()}
            with suppress(KeyboardInterrupt):  # some press stop
                call(stopped, True)
            assert (run := trainlib.Run(stopped)).status == "stopped", run
            keep(run, fixture / call.__name__ / "run-001")
            (fixture / call.__name__ / "expected.json").write_text(json.dumps(expected) + "\n")
            shutil.copytree(fixture / call.__name__, resumed)
            check(call(resumed, False), expected)
        torch.save(model := whole_model(Path(scratch, "model")), fixture / "model.pt")
        (fixture / "model.json").write_text(json.dumps(uses(model)) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
