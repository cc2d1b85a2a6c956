"""The models behind `fixtures/format-2-models`, which were saved whole with `torch.save(model)`.

Each was trained with some arguments, and holds them as `model.kept`. They follow the rules of `stored_runs.py`.
To write the fixture: PYTHONPATH=RELEASE python stored_models.py RELEASE FOLDER
"""

import copyreg
import io
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from stored_runs import SHARDS, Net, jitter
from torch import nn

import trainlib
from trainlib import Buckets, Curriculum, Mix, NextToken, Output, Packed, Padded, Phases, Run, Shards, metrics

SAMPLES = [((torch.arange(8) * (i + 1) % 13 / 8 - 0.75).numpy().astype("float32"), i % 3) for i in range(8)]
TOKENS = [np.arange(2 + i % 3) * i % 5 for i in range(8)]

ELSEWHERE = "/elsewhere"  # a `Shards` and a `Run` hold absolute paths, which a stored model has under this one


def workplace(folder):
    shutil.copytree(SHARDS, folder / "shards")
    return folder.resolve()


def moved(file, old, new):
    "The saved model `file`, with its paths under `new` in place of `old`."
    old, new = str(old).encode(), str(new).encode()

    def string(match):  # in a pickle: X, four bytes of length, and the text
        return b"X" + (int.from_bytes(match[1], "little") + len(new) - len(old)).to_bytes(4, "little") + new

    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(b"X(....)" + re.escape(old), string, source.read(name), flags=re.DOTALL))
    return copy.getvalue()


def load(file, folder):
    return torch.load(io.BytesIO(moved(file, ELSEWHERE, folder)), weights_only=False)


def fit(folder, model):
    defaults = dict(train=SAMPLES, val=SAMPLES[:4], bs=4, lr=0.02, steps=3, seed=5, run_valid_every_iters=8)
    defaults |= dict(chkpt_every_iters=10**6, quiet=True, device="cpu", half=False)
    return trainlib.train(folder, model, **defaults | model.kept)


def keeping(model=None, **arguments):
    model = model or Net()
    model.kept = arguments
    return model


def table(kind):
    return kind.from_pretrained(torch.arange(25.0).view(5, 5) % 7 / 8, freeze=False)


class Bigrams(nn.Embedding):
    def forward(self, ids, position_ids=None):
        return super().forward(ids)


class Features(nn.Embedding):
    def forward(self, ids):
        return {"a": super().forward(ids[..., 1]), "b": super().forward(ids[..., 0])}


def own_loss(model, batch):
    logits, loss = model(*batch)
    return Output(loss, logits)


# Optimizers


def muon(folder):
    (model := keeping(optimizer="muon")).body.use_muon = True
    return model


def only_muon(folder):
    (model := keeping(optimizer="muon", freeze=["head", "body.bias"])).body.use_muon = True
    return model


def scheduled(folder):
    return keeping(lr_schedule={"torch": partial(torch.optim.lr_scheduler.StepLR, step_size=2)})


# Tasks and metrics


def phases(folder):
    return keeping(task=Phases({"head": own_loss, "body": own_loss}, every={"body": 2}))


def padded(folder):
    (model := nn.Conv1d(1, 1, 1, bias=False)).weight.data.fill_(0.5)
    signals = [(x[None, :7], x[None, 1:]) for x, _ in SAMPLES]
    return keeping(model, task=Padded(4, F.mse_loss, mode="reflect"), train=signals, val=signals)


def next_token(folder):
    rows, task = Packed(TOKENS, 6), NextToken(0.1, groups={"low": [1, 2]})
    generate = trainlib.Generate(samples=1, continuations=1, new_tokens=2)
    return keeping(table(Bigrams), task=task, train=rows, val=rows, callbacks=[generate])


def compound_tokens(folder):
    ids = list(np.arange(64).reshape(8, 4, 2) * 3 % 5)
    task = trainlib.CompoundTokens(["a", "b"], 0.1, pad=0, ignore={"a": [1]}, exclude_from_acc="b")
    return keeping(table(Features), task=task, train=ids, val=ids)


class Remembering:
    "A metric that keeps its last arguments, with whatever trainlib has attached to them."

    def __call__(self, preds, target):
        self.last = preds.detach() if preds.requires_grad else preds, target
        return metrics.accuracy(preds, target)


def scored(folder):
    each = {"top2": partial(metrics.top_k_accuracy, k=2), "acc": Remembering()}
    return keeping(task=own_loss, metrics=each, val_metrics={"all": metrics.whole_set(metrics.accuracy)})


# Callbacks


def ignore(status, message):
    pass


def callbacks(folder):
    kinds = trainlib.EarlyStopping, trainlib.EMA, trainlib.GradientHealth, trainlib.SpikeGuard, trainlib.Callback
    return keeping(callbacks=[*(kind() for kind in kinds), trainlib.WorstCases(2, False), trainlib.Notify(ignore)])


def trackers(folder):
    model = keeping(callbacks=[trainlib.TensorBoard(every=1)])
    model.unused = trainlib.WandB("project", mode="disabled")
    return model


# Data, and runs


def shards(folder):
    data = Shards(folder / "shards" / "train.json", ("npy", "cls"), jitter, window=2, cache_dir=folder / "cache")
    model = keeping(train=data)
    sample = {"png": np.zeros((2, 2), "uint8"), "npz": {"a": np.zeros(1)}, "txt.gz": "a", "json": [1]}
    options = dict(decoders={"wav": "audio"}, cache_dir=folder / "cache")
    model.unused = trainlib.write_shards([sample], folder / "%d.tar", **options)
    assert model.unused[0]["json"] == [1]  # it now holds a decoder for each field
    return model


def mix(folder):
    return keeping(train=Mix([SAMPLES[:3], SAMPLES[3:]], weights=[1, 2]))


def buckets(folder):
    return keeping(train=Buckets(SAMPLES, [2 + i * 7 % 11 for i in range(8)], max_tokens=24))


def curriculum(folder):
    return keeping(curriculum=Curriculum("hard_first", np.arange(8) * 3 % 8), steps=None, epochs=2)


def runs(folder):
    "It holds the `Run` that `train` returned, and one that was opened."
    model = keeping()
    model.run = fit(folder / "earlier", model)
    model.opened = Run(model.run.path)
    assert model.opened.step == len(model.run.losses)
    return model


MODELS = muon, only_muon, scheduled, phases, padded, next_token, compound_tokens, scored, callbacks, trackers
MODELS += shards, mix, buckets, curriculum, runs


def uses(model, folder):
    "The numbers from a step of the model's own optimizers, and then from a run with what it holds."
    sum(p.square().sum() for p in model.parameters()).backward()
    for optimizer in model._optimizer if isinstance(model._optimizer, list) else [model._optimizer]:
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
    stepped = torch.cat([p.flatten() for p in model.parameters()]).tolist()
    model.zero_grad()
    model.no_weight_decay = False  # as in the release that gave the numbers
    history = fit(folder / "again", model).history.drop(columns="seconds")
    return {"stepped": stepped} | {name: column.tolist() for name, column in history.items()}


def write(fixture):
    torch.set_num_threads(1)
    fixture.mkdir()
    copyreg.pickle(type(Path()), lambda path: (Path, (str(path),)))  # as one string, which `moved` finds
    expected = {}
    for make in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            model = make(folder := workplace(Path(scratch, "first")))
            os.chdir(folder)  # so that a message names no folder of the machine
            fit(folder / "runs", model)
            torch.save(model, saved := io.BytesIO())
            file = fixture / f"{make.__name__}.pt"
            file.write_bytes(moved(saved, folder, ELSEWHERE))
            found = uses(load(file, folder := workplace(Path(scratch, "second"))), folder)
            expected[make.__name__] = {name: np.round(values, 7).tolist() for name, values in found.items()}
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    import stored_models  # so that the pickles name this module, and not `__main__`

    release, fixture = (Path(each).absolute() for each in sys.argv[1:])
    assert Path(trainlib.__file__).is_relative_to(release), trainlib.__file__
    stored_models.write(fixture)
