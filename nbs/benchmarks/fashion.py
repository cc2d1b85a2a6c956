"""Fashion-MNIST from shards to 90% test accuracy with one small CNN: wall time for three ways to train it.

All read the same tars in the training process, with the same recipe, and stop at the first epoch that reaches 90%.
"""

import statistics
import tempfile
import time
from pathlib import Path

import peers
import torch
import torch.nn.functional as F
import webdataset as wds
from shards import fashion_shards
from torch import nn

from trainlib import Callback, Shards, train
from trainlib.bench.workloads import Workload
from trainlib.metrics import accuracy

TARGET, BS, EPOCHS, ROUNDS = 0.9, 100, 3, 3


class CNN(nn.Sequential):
    def __init__(self):
        def block(a, b):
            return nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()

        super().__init__(
            *block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def forward(self, x, y):
        logits = super().forward(torch.as_tensor(x).view(-1, 1, 28, 28) / 255)
        return logits, F.cross_entropy(logits, torch.as_tensor(y))


class StopAtTarget(Callback):
    def on_validation(self, state):
        if state.metrics["val_acc"] >= TARGET:
            state.stop()


def ours(work, folder):
    with tempfile.TemporaryDirectory() as scratch:  # a new cache, so that indexing is timed too
        sets = [Shards(tars(folder, name), ("npy", "cls"), cache_dir=scratch) for name in ("train", "test")]
        options = {"metrics": {"acc": accuracy}, "run_valid_every_iters": 60_000, "callbacks": [StopAtTarget()]}
        run = train(scratch, work.new_model(), *sets, bs=BS, lr=work.lr, epochs=EPOCHS, **options)
        return run.step // 600, run.history.val_acc.iloc[-1]


def tars(folder, name):
    return sorted(str(path) for path in Path(folder).rglob(f"*{name}*.tar"))


def pipelines(folder):
    shuffled = wds.WebDataset(tars(folder, "train"), shardshuffle=100).shuffle(1000)
    stored = wds.WebDataset(tars(folder, "test"), shardshuffle=False)
    return [wds.WebLoader(p.decode().to_tuple("npy", "cls").batched(BS), batch_size=None) for p in (shuffled, stored)]


def by_hand(work, folder):
    model, (data, test) = work.new_model(), pipelines(folder)
    optimizer, schedule = peers.recipe(model, work)
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for batch in data:
            optimizer.zero_grad()
            model(*batch)[1].backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            score = torch.cat([accuracy(model.eval()(x, y)[0], y) for x, y in test]).mean().item()
        if score >= TARGET or epoch == EPOCHS:
            return epoch, score


def with_lightning(work, folder):
    from lightning.pytorch.callbacks import Callback as LightningCallback

    scores = []

    class Stop(LightningCallback):
        def on_validation_end(self, trainer, _):
            if not trainer.sanity_checking:
                scores.append(trainer.callback_metrics["val_acc"].item())
                trainer.should_stop = scores[-1] >= TARGET

    peers.lightning(work, pipelines(folder), [Stop()])
    return len(scores), scores[-1]


def measure():
    import lightning  # noqa: F401  (not part of the time)

    torch.set_num_threads(1)
    runners = {
        "webdataset and a hand loop": by_hand,
        "trainlib and Shards": ours,
        "webdataset and Lightning": with_lightning,
    }
    results = {name: [] for name in runners}
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(CNN, *fashion_shards(folder), BS, EPOCHS, lr=5e-3)
        for _ in range(ROUNDS):
            for name, runner in runners.items():
                began = time.perf_counter()
                results[name].append((*runner(work, folder), time.perf_counter() - began))
    lines, base = [], statistics.median(result[2] for result in results["webdataset and a hand loop"])
    for name, rounds in results.items():
        epochs, scores, seconds = zip(*rounds)
        reached = ", ".join(f"{score:.1%} at epoch {epoch}" for epoch, score in zip(epochs, scores))
        lines.append(
            f"{name:<28}{statistics.median(seconds):6.1f} s  {statistics.median(seconds) / base:.2f}x  {reached}"
        )
    return lines


if __name__ == "__main__":
    from in_kernel import in_kernel

    in_kernel("fashion", "measure()")
