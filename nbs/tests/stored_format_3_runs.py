"""The calls behind `fixtures/format-3`: what version 3 adds to a run's folder.

They follow the rules of `stored_runs.py`.
To write the fixture: PYTHONPATH=RELEASE python stored_format_3_runs.py RELEASE FOLDER
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
import stored_format_2_runs as second
import torch
import torch.nn.functional as F
from PIL import Image
from stored_format_2_runs import SAMPLES, fit
from torch import nn

from trainlib import DPO, Images, Table


def started(*layers):
    "The same weights on every CPU."
    model = nn.Sequential(*layers)
    for i, p in enumerate(model.parameters()):
        p.data = torch.arange(p.numel()).mul(i + 1.7).cos().view_as(p) / 2
    return model


FRAME = pd.DataFrame({"size": [i % 7 or None for i in range(100)], "town": list("abcde") * 20})
FRAME["left"] = ["yes" if i % 7 > 3 else "no" for i in range(100)]


def mlp():
    return started(nn.Linear(7, 4), nn.Tanh(), nn.Linear(4, 2))


def table(folder, stops):
    "With a found rate, a held-out share, and a part that thaws after the stop."
    options = dict(loss_fn=F.cross_entropy, lr=None, epochs=8, freeze={"0": 4}, run_valid_every_iters="epoch")
    return fit(folder, stops and 25, Table(FRAME, "left"), mlp(), 0.2, **options)


def pictures():
    folder = Path(tempfile.mkdtemp())
    for i, (x, y) in enumerate(SAMPLES[:40]):
        (folder / f"class {y}").mkdir(exist_ok=True)
        Image.fromarray(((x + 0.75) * 128).byte().view(2, 4).numpy()).save(folder / f"class {y}" / f"{i}.png")
    return Images(folder, (2, 4), transform=False)


def images(folder, stops):
    return fit(folder, stops and 5, pictures(), started(nn.Flatten(), nn.Linear(24, 3)), 0.2, loss_fn=F.cross_entropy)


def in_batch_negatives(model, batch):
    scores = model(batch[0]) @ model(batch[0].flip(1)).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def spread(folder, stops):
    "A loss that compares samples, in pieces."
    return fit(folder, stops and 15, model=started(nn.Linear(8, 4)), task=in_batch_negatives, micro_bs=3)


def preferences(folder, stops):
    "The reference's log-probabilities are in the snapshot."
    ids = torch.arange(40)[:, None] * torch.arange(1, 6) % 11
    names = "input_ids", "labels", "rejected_ids", "rejected_labels"
    pairs = [dict(zip(names, (row, row, (row + 3) % 11, (row + 3) % 11))) for row in ids]
    return fit(folder, stops and 7, pairs[:32], started(nn.Embedding(11, 11)), pairs[32:], task=DPO())


CALLS = [table, images, spread, preferences]

if __name__ == "__main__":
    second.main(CALLS, [table], *sys.argv[1:])
