"""Random batch layouts, losses and metrics, each trained by trainlib and by a plain torch loop.

The two must be equal, unless trainlib refuses before any step. Sizes are a few small numbers, so that they coincide.
To run many: python differential.py FIRST_SEED COUNT, or the same under `torchrun --nproc-per-node 2`.
"""

import copy
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from kit import undrawn
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchmetrics.classification import MulticlassAccuracy

from trainlib import Output, train
from trainlib.metrics import accuracy, whole_set

Pair = namedtuple("Pair", "x labels")


@dataclass
class Record:
    x: torch.Tensor
    labels: torch.Tensor


def padded(samples, batch_first=True):
    xs, labels = zip(*samples)
    return pad_sequence(xs, batch_first), pad_sequence(labels, batch_first, padding_value=-100)


def label_rows(samples):
    "As in YOLO: a row for each label, with the number of its sample."
    rows = [[i, place, label] for i, (_, labels) in enumerate(samples) for place, label in enumerate(labels.tolist())]
    return padded(samples)[0], torch.tensor(rows)


def flattened(samples):
    xs, labels = zip(*samples)
    return torch.cat(xs), torch.tensor(list(map(len, xs))), torch.cat(labels)


def read_dense(f, x, labels, time_first=False):
    scores = f(x)
    rows = zip(scores.unbind(int(time_first)), labels.unbind(int(time_first)))
    return scores, labels, list(rows)


def read_flat(f, x, counts, labels):
    return (scores := f(x)), labels, list(zip(scores.split(counts.tolist()), labels.split(counts.tolist())))


def read_lists(f, xs, targets):
    rows = [(f(x), target["labels"]) for x, target in zip(xs, targets, strict=True)]
    return *map(torch.cat, zip(*rows)), rows


def read_rows(f, x, rows):
    scores = f(x)[rows[:, 0], rows[:, 1]]
    return scores, rows[:, 2], [(scores[rows[:, 0] == i], rows[rows[:, 0] == i, 2]) for i in range(len(x))]


# How a sample is held, how samples are collated, and how a batch is read: as scores, labels, and the two by sample.
LAYOUTS = {
    "tuple": (tuple, None, lambda f, b: read_dense(f, *b)),
    "dict": (lambda s: {"tags": s[1], "x": s[0], "source": 1}, None, lambda f, b: read_dense(f, b["x"], b["tags"])),
    "nested": (lambda s: ({"pair": Pair(*s)}, "name"), None, lambda f, b: read_dense(f, *b[0]["pair"])),
    "padded": (tuple, padded, lambda f, b: read_dense(f, *b)),
    "time first": (tuple, lambda s: padded(s, False), lambda f, b: read_dense(f, *b, True)),
    "flattened": (tuple, flattened, lambda f, b: read_flat(f, *b)),
    "lists": (lambda s: (s[0], {"labels": s[1]}), lambda s: tuple(zip(*s)), lambda f, b: read_lists(f, *b)),
    "label rows": (tuple, label_rows, lambda f, b: read_rows(f, *b)),
    "dataclass": (tuple, lambda s: Record(*padded(s)), lambda f, b: read_dense(f, b.x, b.labels)),
    "object": (tuple, lambda s: SimpleNamespace(all=flattened(s)), lambda f, b: read_flat(f, *b.all)),
}


def entropy(scores, labels, **options):
    return F.cross_entropy(scores.flatten(0, -2), labels.flatten(), **options)


def pooled(rows):
    return torch.stack([scores[labels != -100].mean(0) for scores, labels in rows])


LOSSES = {
    "tokens": lambda s, t, rows: entropy(s, t),
    "scaled": lambda s, t, rows: entropy(s, t, label_smoothing=0.1) * 0.5,
    "class weights": lambda s, t, rows: entropy(s, t, weight=torch.arange(1.0, s.shape[-1] + 1)),
    "ignoring": lambda s, t, rows: entropy(s, t.clamp(min=0), ignore_index=0),
    "summed": lambda s, t, rows: entropy(s, t, reduction="sum") / 8,
    "masked": lambda s, t, rows: entropy(s, t, reduction="none").sum() / (t != -100).sum(),
    "indexed": lambda s, t, rows: F.mse_loss(s[t != -100], F.one_hot(t[t != -100], s.shape[-1]).float()),
    "per sample": lambda s, t, rows: torch.stack([entropy(*row) for row in rows]),
    "stated": lambda s, t, rows: Output(entropy(s, t), weight=(t != -100).sum()),
    "parts": lambda s, t, rows: Output({"tokens": entropy(s, t), "size": pooled(rows).square().sum() / 8}),
    "two means": lambda s, t, rows: entropy(s, t) + pooled(rows).square().mean(),
    # No weights for the pieces give these, in general.
    "with padding": lambda s, t, rows: entropy(s, t.clamp(min=0)),
    "contrastive": lambda s, t, rows: F.cross_entropy(pooled(rows) @ pooled(rows).T, torch.arange(len(rows))),
    "root": lambda s, t, rows: entropy(s, t).sqrt(),
    "ratio": lambda s, t, rows: 1 - pooled(rows)[:, 0].sigmoid().sum() / (pooled(rows).sigmoid().sum() + 1),
    "a little": lambda s, t, rows: entropy(s, t) + 0.01 * (pooled(rows) - pooled(rows).mean(0)).square().mean(),
}
NO_MEANS = {"with padding", "contrastive", "root", "ratio", "a little"}
BY_BATCH = {"summed", "contrastive", "root", "ratio"}  # the validation loss of the others is that of the whole set


def real(scores, labels):
    "Scores and labels as rows, from a batch of any shape, or from the list that a ragged set gives."
    if isinstance(scores, list):
        return tuple(map(torch.cat, zip(*map(real, scores, labels))))
    return scores[labels != -100], labels[labels != -100]


def right(scores, labels):
    scores, labels = real(scores, labels)
    return (scores.argmax(1) == labels).float()


def recall(scores, labels):
    hits, (scores, labels) = right(scores, labels), real(scores, labels)
    return torch.stack([hits[labels == c].mean() for c in range(scores.shape[1])]).nan_to_num()


class RealAccuracy(MulticlassAccuracy):
    def update(self, scores, labels):
        super().update(*real(scores, labels))


# Each metric for so many classes, and its right value from the whole set's rows.
METRICS = {
    "accuracy": (lambda c: accuracy, lambda s, t: right(s, t).mean()),
    "in a lambda": (lambda c: lambda s, t: accuracy(s, t), lambda s, t: right(s, t).mean()),
    "per token": (lambda c: right, lambda s, t: right(s, t).mean()),
    "object": (lambda c: RealAccuracy(c, average="micro"), lambda s, t: right(s, t).mean()),
    "whole set": (lambda c: whole_set(recall), recall),
    "batch mean": (lambda c: lambda s, t: right(s, t).mean(), lambda s, t: right(s, t).mean()),
    "per class": (lambda c: recall, recall),
}


class Stream(IterableDataset):
    is_batched = False

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def draw(seed):
    rng = random.Random(seed)
    d = SimpleNamespace(seed=seed, layout=rng.choice(list(LAYOUTS)), loss=rng.choice(list(LOSSES)))
    d.metric, d.bs, d.micro_bs = rng.choice(list(METRICS)), rng.randint(2, 6), rng.choice([None, 1, 2, 3, 4])
    d.features, d.classes, d.longest = rng.randint(2, 5), rng.randint(3, 5), rng.randint(2, 5)
    d.ragged = LAYOUTS[d.layout][1] is not None and rng.random() < 0.75
    d.drops, d.streams = rng.random() < 0.25, rng.random() < 0.25
    d.sizes = rng.randint(12, 20), rng.randint(8, 14)
    d.inside, d.sorts = rng.random() < 0.25, d.ragged and rng.random() < 0.25
    return d


def make_data(d):
    (hold, collate, _), generator = LAYOUTS[d.layout], torch.Generator().manual_seed(d.seed)

    def sample(i):
        length = int(torch.randint(1, d.longest + 1, (), generator=generator)) if d.ragged else d.longest
        x = 2 * torch.randn(length, d.features, generator=generator)
        labels = torch.randint(d.classes, (length,), generator=generator)
        labels[0] = labels[0].clamp(min=1)  # so that a loss which ignores 0 has something to count
        return None if d.drops and i % d.bs and torch.rand((), generator=generator) < 0.3 else hold((x, labels))

    def dropping(samples):
        return (collate or default_collate)([each for each in samples if each is not None])

    return [[sample(i) for i in range(n)] for n in d.sizes], dropping if d.drops else collate


def make_task(d):
    def task(model, batch):
        scores, labels, rows = LAYOUTS[d.layout][2](model, batch)
        output = LOSSES[d.loss](scores, labels, rows)
        output = output if isinstance(output, Output) else Output(output)
        return Output(output.loss, scores, None if d.layout in ("tuple", "dict") else labels, output.weight)

    return task


class Inside(nn.Module):
    "A model that computes the loss itself."

    def __init__(self, model, task):
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch):
        return self.task(self.model, batch)


def length(sample):
    return sample and len(next(leaf for leaf in sample if torch.is_tensor(leaf)))


def by_hand(d, model, sets, collate):
    "The weights after two epochs of plain SGD, the validation loss, and the metric."

    def batches(samples, bs=d.bs):
        for at in range(0, len(samples), bs):
            yield LAYOUTS[d.layout][2](model, (collate or default_collate)(samples[at : at + bs]))

    def loss_of(batch, name=d.loss):
        output = LOSSES[name](*batch)
        loss = output.loss if isinstance(output, Output) else output
        return sum(loss.values()) if isinstance(loss, dict) else loss.mean()

    def averaged(f, weight=lambda scores, labels, rows: len(rows)):
        return sum(f(batch) * weight(*batch) for batch in val) / sum(weight(*batch) for batch in val)

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for batch in batches(sets[0]):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
    with torch.no_grad():
        val, (everything,) = list(batches(sets[1])), batches(sets[1], len(sets[1]))
    if d.loss in ("parts", "a little"):
        loss = loss_of(everything, "tokens") + averaged(lambda batch: loss_of(batch) - loss_of(batch, "tokens"))
    elif d.loss == "with padding":
        loss = averaged(loss_of, lambda scores, labels, rows: labels.numel())
    else:
        loss = averaged(loss_of) if d.loss in BY_BATCH else loss_of(everything)
    scores, labels = map(torch.cat, zip(*(real(*batch[:2]) for batch in val)))
    if d.loss == "ignoring" and d.metric in ("accuracy", "in a lambda"):
        labels = labels.masked_fill(labels == 0, -100)
    return model.weight.detach(), loss, METRICS[d.metric][1](scores, labels).flatten()


def by_trainlib(d, model, sets, collate, folder):
    run = train(
        folder,
        Inside(model, make_task(d)) if d.inside else model,
        DataLoader(sets[0], d.bs),
        Stream(sets[1]) if d.streams else sets[1],
        lr=0.1,
        epochs=2,
        weight_decay=0,
        warmup_steps=0,
        run_valid_every_iters=1000,
        chkpt_every_iters=1000,
        device="cpu",
        optimizer=lambda groups: torch.optim.SGD(groups),
        lr_schedule="constant",
        task=(lambda model, batch: model(batch)) if d.inside else make_task(d),
        metrics={"m": METRICS[d.metric][0](d.classes)},
        collate_fn=collate,
        micro_bs=d.micro_bs,
        lengths=(lambda sample: length(sample) or 0) if d.sorts else None,
        seed=0,
        quiet=True,
    )
    row = run.history.iloc[-1]
    return model.weight.detach(), torch.tensor(row.val_loss), torch.tensor(row.filter(like="val_m").tolist())


def outcome(seed, folder):
    'Returns "equal" or "refused". A wrong value, a late or needless refusal, or a warning fails an assertion.'
    d = draw(seed)
    torch.manual_seed(seed)
    model, (sets, collate) = nn.Linear(d.features, d.classes), make_data(d)
    expected, start = by_hand(d, copy.deepcopy(model), sets, collate), model.weight.detach().clone()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            got = by_trainlib(d, model, sets, collate, folder)
        except ValueError as error:
            assert torch.equal(model.weight, start), f"refused after a step: {error}"
            is_hidden = "cannot be split" in str(error) and d.loss in NO_MEANS
            is_hidden &= d.inside or "whose rows are the samples" in str(error)  # as where all have one token
            assert is_hidden or "could be the target" in str(error) or "could have their classes" in str(error), error
            return "refused"
    if int(os.environ.get("RANK", 0)):
        return "not the main process"
    said = [str(each.message) for each in caught if "torchmetrics" not in each.filename]
    assert all(text.startswith("lengths= is not used") and d.loss in NO_MEANS for text in said), said
    for what, a, b in zip(("weights", "loss", "metric"), got, expected):
        assert a.shape == b.shape and torch.allclose(a.float(), b, rtol=1e-4, atol=2e-5), (what, (a - b).abs().max())
    return "equal"


@undrawn
def tried(seeds, folder):
    "How often each outcome came, with the failures under their messages."
    counts = Counter()
    for seed in seeds:
        try:
            counts[outcome(seed, f"{folder}/{seed}")] += 1
        except Exception as error:
            counts[f"{draw(seed)}: {error!r}"] += 1
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    folder = f"{tempfile.gettempdir()}/trainlib-differential-{os.getppid() if 'RANK' in os.environ else os.getpid()}"
    counts = tried(range(first, first + count), folder)
    if not int(os.environ.get("RANK", 0)):
        shutil.rmtree(folder)
        print(*(f"{n} {what}" for what, n in counts.most_common()), sep="\n")
        sys.exit(bool(counts.keys() - {"equal", "refused"}))
