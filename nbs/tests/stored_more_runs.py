"""The calls behind `fixtures/format-2-more`: the parts of version 2 that `fixtures/format-2` does not have.

They follow the rules of `stored_runs.py`.
To write the fixture: PYTHONPATH=RELEASE python stored_more_runs.py RELEASE FOLDER
"""

import gzip
import json
import os
import pickle
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import stored_data_runs
import stored_runs
import torch
import torch.nn.functional as F
from stored_format_2_runs import SAMPLES, VAL, KeepsHeat, Tempered, fit
from stored_runs import At, Endless, Net, ending
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import CyclicLR, ReduceLROnPlateau
from torch.utils.data import IterableDataset, default_collate

import trainlib
from trainlib import EMA, Curriculum, Mix, Run
from trainlib.metrics import accuracy

FIXTURES = Path(__file__).absolute().parent / "fixtures"


def plain():
    "A `Net` with no dropout, for a `loss_fn`."
    net = Net()
    return nn.Sequential(net.body, nn.Tanh(), net.head)


# Optimizers and schedules


def cyclic(folder, stops):
    "Two optimizers under a torch scheduler, which also moves their momentum."

    def optimizers(groups):
        matrices, rest = ([g | {"params": [p for p in g["params"] if p.ndim == n]} for g in groups] for n in (2, 1))
        return [torch.optim.Adam(matrices), torch.optim.SGD(rest, momentum=0.9)]

    schedule = {"torch": partial(CyclicLR, base_lr=0.002, max_lr=0.02, step_size_up=4)}
    return fit(folder, stops and 9, optimizer=optimizers, lr_schedule=schedule, weight_decay=0)


def torch_plateau(folder, stops):
    "Stopped after one cut, and half-way to the next."
    schedule = {"torch": partial(ReduceLROnPlateau, patience=1, factor=0.5, threshold=10, threshold_mode="abs")}
    return fit(folder, stops and 9, lr_schedule=schedule, run_valid_every_iters=16)


def plateau(folder, stops):
    "Its rate was set by hand after a cut. A metric that has metrics inside it is half-way through its sums."
    from torchmetrics import ClasswiseWrapper
    from torchmetrics.classification import MulticlassAccuracy

    schedule = {"name": "plateau", "patience": 2, "factor": 0.5, "min_delta": 10}
    options = dict(metrics={"acc": ClasswiseWrapper(MulticlassAccuracy(3, average=None))}, run_valid_every_iters=16)
    return fit(folder, stops and 9, lr_schedule=schedule, callbacks=[At(7, lambda s: s.set(lr=0.03))], **options)


def schedule_free(folder, stops):
    "Its snapshot has the weights to use, beside those that train."
    from schedulefree import AdamWScheduleFree

    return fit(folder, stops and 9, optimizer=AdamWScheduleFree, lr_schedule="constant")


def with_table():
    (model := Net()).table = nn.Embedding.from_pretrained(torch.arange(2.0**18 + 4).view(-1, 4) % 4)
    return model


def frozen_table(folder, stops):
    'A frozen megabyte is stored once, though `save="all"`.'
    return fit(folder, stops and 9, model=with_table())


# What was found out about a task


def summed(folder, stops):
    "The pieces of a step add up."
    return fit(folder, stops and 9, model=plain(), loss_fn=nn.CrossEntropyLoss(reduction="sum"), micro_bs=3)


class Tagger(nn.Embedding):
    "Its loss is a mean over tokens, and the token 5 makes it NaN."

    def __init__(self):
        super().__init__(6, 5, _weight=torch.arange(30.0).view(6, 5) % 7 / 8)

    def forward(self, ids, labels):
        logits = super().forward(ids) * torch.where(ids == 5, torch.nan, 1.0)[..., None]
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pad(rows):
    return pad_sequence(rows, True), pad_sequence([(row + 1) % 5 for row in rows], True, -100)


def by_length(folder, stops):
    "Its steps run in sorted pieces, which count their tokens. The crash bundle has such pieces."
    rows = [torch.arange(2 + i * 5 % 23) * i % 5 for i in range(112)]
    rows[99][0] = 5
    return fit(folder, stops and 9, rows[:100], Tagger(), rows[100:], collate_fn=pad, lengths=len, micro_bs=3)


class Labelled(nn.Linear):
    "Its labels have a name of their own, one of them is ignored, and its classes are along the last dimension."

    def __init__(self):
        super().__init__(2, 4, bias=False)
        self.weight.data = torch.arange(8.0).view(4, 2) % 3 / 4

    def forward(self, tags, x):
        logits = super().forward(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), tags.flatten(), ignore_index=3)


def labelled(folder, stops):
    rows = [{"tags": (torch.arange(4) + y) % 4, "x": x.view(4, 2)} for x, y in SAMPLES]
    return fit(folder, stops and 9, rows[:100], Labelled(), rows[100:], metrics={"acc": accuracy})


# Data


class Batches(IterableDataset):
    keep_batches, total_batches = True, 13

    def __iter__(self):
        return (default_collate(SAMPLES[8 * i : 8 * i + 4 + i % 5]) for i in range(13))


def kept_batches(folder, stops):
    return fit(folder, stops and 9, Batches())


def hugging_face(folder, stops):
    "Stopped in its second epoch."
    from datasets import Dataset

    columns = {"x": [x.tolist() for x, _ in SAMPLES[:100]], "y": [y for _, y in SAMPLES[:100]]}
    data = Dataset.from_dict(columns).to_iterable_dataset(4).with_format("torch")
    data.total_samples = 100
    return fit(folder, stops and 17, data)


def own_loader(folder, stops):
    "A loader with its own `__iter__`, of a dataset with `set_epoch`."

    class Told(stored_data_runs.Told):
        def __getitem__(self, i):
            return SAMPLES[i + self.epoch]

    return fit(folder, stops and 17, stored_data_runs.Doubling(Told(), 8, shuffle=True))


class Longer(IterableDataset):
    "It has more samples than it declares."

    total_samples, scale = 60, 1.0

    def __iter__(self):
        return ((self.scale * x, y) for x, y in SAMPLES)


def longer_stream(folder, stops):
    "Stopped in its second epoch, after a callback has changed it."
    data = Longer()
    return fit(folder, stops and 11, data, epochs=4, callbacks=[At(9, lambda state: setattr(data, "scale", 2.0))])


def stateful_stream(folder, stops):
    class Exact(Endless):
        def __iter__(self):
            while True:
                self.at += 1
                yield SAMPLES[self.at % 112]

    return fit(folder, stops and 17, Exact(), epochs=3)


def curriculum(folder, stops):
    data = Mix([SAMPLES[:30], SAMPLES[30:100]])
    return fit(folder, stops and 5, data, curriculum=Curriculum("easy_first", "loss"), epochs=4)


# Callbacks, failures and processes

SHOWN = {
    "text": "héllo",
    "continued": ("to be", " or not"),
    "image": np.zeros((1, 1)),
    "sound": (np.zeros(4), 8000),
    "file": ("tune.mid", b"MThd"),
}


def watched(folder, stops):
    "Every callback that writes a file, and two validation sets."
    callbacks = [At(3, lambda state: state.show("All kinds", SHOWN)), trainlib.WorstCases(2, preview=False)]
    callbacks += [
        trainlib.GradientHealth(),
        trainlib.EarlyStopping(9, restore_best=False),
        trainlib.TensorBoard(every=4),
    ]
    sets = {"near": VAL, "far": SAMPLES[:8]}
    return fit(folder, stops and 14, val=sets, callbacks=callbacks, metrics={"acc": accuracy})


def with_errors(folder, stops):
    "One label is no class, and its steps are skipped. The stop is after the first."
    data = [*SAMPLES[:99], (SAMPLES[99][0], 7)]
    return fit(folder, stops and 9, data, on_error="skip")


def killed(folder, stops):
    "The folder as it stood three steps after a snapshot: it says `running`, and its record is ahead."

    def wait(state):
        while json.loads((state.path / "run.json").read_text())["saved_step"] != 10:
            time.sleep(0.1)
        time.sleep(2)  # after which the next step writes the record

    def copy(state):
        shutil.copytree(state.path, folder / "run-001")

    steps = [(12, wait), (13, copy)]
    fit(folder.with_name("alive") if stops else folder, None, callbacks=[At(n * stops, f) for n, f in steps])
    return Run(folder)


def ddp(folder, stops):
    "Each process has its own sums, and its own state of the loss."
    heated = {"loss_fn": Tempered(always=True), "callbacks": [KeepsHeat()]}
    return fit(folder, stops and 9, model=plain(), **heated, metrics={"acc": accuracy}, devices=2)


def fsdp(folder, stops):
    options = dict(devices=2, strategy="fsdp", freeze="0", save="trainable", callbacks=[EMA(0.9)])
    return fit(folder, stops and 9, model=plain(), loss_fn=F.cross_entropy, **options)


WHOLE = schedule_free, frozen_table, by_length, watched, with_errors, killed, fsdp  # the others keep less
CALLS = cyclic, torch_plateau, plateau, summed, labelled, kept_batches, hugging_face, own_loader, longer_stream
CALLS += stateful_stream, curriculum, ddp, *WHOLE


def outcome(run):
    "`ending`, without the frozen table."
    found = ending(run)
    return found | {"numbers": {name: values[:100] for name, values in found["numbers"].items()}}


def check(run, expected):
    with mock.patch.object(stored_runs, "ending", outcome):
        stored_runs.check(run, expected)


# Runs that began in version 1, each with the fixture that it is from and the step at which it was stopped again


def with_arguments(call, folder, **changes):
    "One of the stored calls, with other arguments for `train`."
    train = trainlib.train
    with mock.patch.object(trainlib, "train", lambda *args, **options: train(*args, **options | changes)):
        return call(folder, False)


RESUMED = {
    "shuffled": (stored_runs.shuffled, "format-1-names", 12),
    "mix": (stored_runs.mix, "format-1-names", 12),
    "stateful_stream": (stored_runs.stateful_stream, "format-1-names", 22),
    "callbacks": (stored_runs.callbacks, "format-1-names", 13),
    "torchmetrics_state": (stored_runs.torchmetrics_state, "format-1-names", 12),
    "plateau": (stored_runs.plateau, "format-1-names", 13),
    "indexed": (stored_data_runs.indexed, "format-1-data", 15),
    "stream": (stored_data_runs.stream, "format-1-data", 15),
}


# Writing and opening the fixture


def keep(folder, to, is_whole):
    unneeded = [
        "cache",
        "curves",
        "progress.png",
        "gradient-health_*",
        ".lock",
        "error.txt",
        "[0-9]" * 8 + ".pt",
        ".links",
    ]
    unneeded += [] if is_whole else ["past", "best.pt", "last.pt", "ema.pt", "log.txt", "usage.csv"]
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns(*unneeded))
    for file in [] if is_whole else sorted(to.glob("*/state/*.pt"))[:-1]:
        file.unlink()
    for file in to.glob("*/*/*/.metadata"):  # torch notes where the folder was, and never reads that
        index = pickle.loads(file.read_bytes())
        index.storage_meta.checkpoint_id = Path(file.parent.name)
        file.write_bytes(pickle.dumps(index))
    for file in to.glob("*/crashes/*.pt"):  # a traceback names the files of the machine
        bundle = torch.load(file, weights_only=True)
        torch.save(bundle | {"traceback": bundle["traceback"].splitlines()[-1]}, file)
    for file in [file for file in to.rglob("*.pt") if file.stat().st_size > 10**5]:
        file.with_suffix(".pt.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        file.unlink()


def opened(fixture, to):
    "A copy of a run of the fixture, with its large files unpacked."
    shutil.copytree(fixture, to)
    for file in list(to.rglob("*.pt.gz")):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    return to


def write_run(call, fixture):
    name = call.__name__
    expected = outcome(call(Path("whole", name), False))
    expected["numbers"] = {key: np.round(values, 7).tolist() for key, values in expected["numbers"].items()}
    assert call(Path("stopped", name), True).status in ("stopped", "failed"), name
    keep(Path("stopped", name), fixture / name, call in WHOLE)
    (fixture / name / "expected.json").write_text(json.dumps(expected) + "\n")
    check(call(opened(fixture / name, Path("resumed", name)), False), expected)


def write_resumed(name, fixture):
    call, source, step = RESUMED[name]
    shutil.copytree(FIXTURES / source / name / "run-001", (folder := Path("version-1", name)) / "run-001")
    run = with_arguments(call, folder, stop_at=step - 1)
    run = run.resume(stop_at=step, **{"lr": 0.01, "more_steps": 4} if name == "shuffled" else {})
    assert (run.status, run.step) == ("stopped", step), run
    keep(folder, fixture / name, name == "shuffled")


def write(fixture):
    torch.set_num_threads(1)
    for call in CALLS:
        write_run(call, fixture / "runs")
    for name in RESUMED:
        write_resumed(name, fixture / "from-version-1")
    Run("whole/watched").export(fixture / "exported", "last")
    trainlib.write_shards(SAMPLES[:3], fixture / "shards" / "train-%d.tar.gz", "npy cls", maxcount=2, cache_dir="cache")


if __name__ == "__main__":
    release, fixture = (Path(each).absolute() for each in sys.argv[1:])
    assert Path(trainlib.__file__).is_relative_to(release), trainlib.__file__
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="elsewhere"):
        os.chdir(scratch)  # so that a log names no folder of the machine
        write(fixture)
