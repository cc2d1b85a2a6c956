"How long a snapshot of 600 MB holds training up, beside a synchronous, synced save, and the memory that it takes."

import os
import statistics
import tempfile
import time

import psutil
import torch
from torch import nn

from trainlib import Callback, train
from trainlib.loop.trainer import Trainer

held, plain, memory, staged = [], [], [], []


class Compare(Callback):
    "Between snapshots, once the last is written, saves the same state as a hand loop would."

    def on_step(self, state):
        state._snapshots.writer.wait()
        memory.append(psutil.Process().memory_info().rss)
        staged.append(sum(t.nbytes for kind in state._snapshots.stage.buffers.values() for t in kind))
        if state.step % 2:
            began = time.perf_counter()
            with open(state.path / "plain", "wb") as file:
                torch.save({"model": state.model.state_dict(), "optimizer": state.optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            plain.append(time.perf_counter() - began)


def timed_save(self, save=Trainer.save, **files):
    "All that the loop does at a snapshot, the check of the weights included."
    began = time.perf_counter()
    save(self, **files)
    if self.progress.step % 2 == 0:
        held.append(time.perf_counter() - began)


if __name__ == "__main__":
    Trainer.save = timed_save
    model = nn.Sequential(*(nn.Linear(2500, 2500) for _ in range(8)))
    size = 3 * sum(p.nbytes for p in model.parameters())
    data = [(torch.randn(2500), torch.randn(2500))] * 4
    with tempfile.TemporaryDirectory() as folder:
        options = {"run_valid_every_iters": 10**6, "chkpt_every_iters": 2, "callbacks": [Compare()], "quiet": True}
        train(folder, model, data, None, bs=1, steps=13, loss_fn=nn.MSELoss(), **options)
    sync = statistics.median(plain)
    print(f"{size / 1e6:.0f} MB of state. A synchronous, synced save: {sync:.2f} s")
    for name, seconds in {"the first": held[0], "later ones": statistics.median(held[1:])}.items():
        print(f"  snapshot, {name}: {seconds:.3f} s ({seconds / sync:.1%})")
    # At step 1, the initial snapshot already holds a copy of the weights, which are a third of the state.
    grown = max(memory) - memory[0] + size / 3
    print(f"  extra memory: {max(staged) / size:.2f} copies in buffers, {grown / size:.2f} in resident size")
