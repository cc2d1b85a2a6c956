"""What trainlib costs besides its steps: importing, starting, drawing, and a million steps in one cell.

Usage: python footprint.py [start] [drawing] [million]
"""

import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import torch
from torch.utils.data import TensorDataset

from trainlib import Callback, train
from trainlib.bench.workloads import mlp, with_trainlib
from trainlib.views.boards import NotebookBoard
from trainlib.views.live import Live


class Marks(Callback):
    def __init__(self, every):
        self.every, self.times, self.cpu, self.memory = every, [], [], []

    def on_step(self, state):
        if state.step == 1 or state.step % self.every == 0:
            self.times.append(time.perf_counter())
            self.cpu.append(time.thread_time())
            self.memory.append(psutil.Process().memory_info().rss / 1e6)


def importing():
    code = "import time, torch; began = time.perf_counter(); import trainlib; print(time.perf_counter() - began)"
    seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"import trainlib, after torch: {seconds:.3f} s")


def start():
    work, delays = mlp(200), []
    for _ in range(4):
        began = time.perf_counter()
        with_trainlib(work, callbacks=[marks := Marks(10**9)])
        delays.append(marks.times[0] - began)
    return [f"to the first step: {delays[0]:.2f} s in a new kernel, {statistics.median(delays[1:]):.2f} s after that"]


def optimizer_import():
    began = time.perf_counter()
    torch.optim.AdamW([torch.zeros(1)])
    return [f"a new kernel's first torch.optim.AdamW(...), with no trainlib call: {time.perf_counter() - began:.2f} s"]


def drawing():
    "Everything that the view does is timed from outside: opening, each update, and the last pictures."
    torch.set_num_threads(1)
    spent = [0.0]

    def timed(method):
        def wrapper(*args, **kwargs):
            began = time.perf_counter()
            result = method(*args, **kwargs)
            spent[0] += time.perf_counter() - began
            return result

        return wrapper

    for name in ("__init__", "update", "close"):
        setattr(Live, name, timed(getattr(Live, name)))
    shown, picture = [], NotebookBoard.picture
    NotebookBoard.picture = lambda *args: (picture(*args), shown.append(time.perf_counter()))
    lines, work, steps = [], mlp(20_000), 65_000
    for which in ("a kernel's first run", "its second"):
        spent[0], began = 0.0, time.perf_counter()
        shown.clear()
        with_trainlib(work, steps=steps, run_valid_every_iters=steps * 64 // 20)
        total = time.perf_counter() - began
        lines.append(f"drawing, {which}: {spent[0]:.2f} s of {total:.0f} s ({spent[0] / total:.1%}), {steps:,} points")
        lines[-1] += f", {len(shown)} pictures, at most {np.diff(shown).max():.2f} s apart"
        steps = round(steps * 60 / total)
    return lines


def million():
    torch.set_num_threads(1)
    x, marks = torch.randn(100_000, 4), Marks(100_000)
    data, options = TensorDataset(x, x.sum(1, keepdim=True)), {"bs": 8, "lr": 1e-4, "loss_fn": torch.nn.MSELoss()}
    with tempfile.TemporaryDirectory() as folder:
        val = TensorDataset(*data[:64])
        run = train(
            folder, torch.nn.Linear(4, 1), data, val, steps=10**6, stop_at=10**6 - 10, callbacks=[marks], **options
        )
        memory = psutil.Process().memory_info().rss / 1e6 - marks.memory[0]
        early = train(folder, torch.nn.Linear(4, 1), data, val, steps=10**6, stop_at=10, quiet=True, **options)
        delays = []
        for each in (early, run):
            began = time.perf_counter()
            each.resume(stop_at=each.step + 1, callbacks=[resumed := Marks(1)], quiet=True)
            delays.append(resumed.times[0] - began)
    tenths = np.diff(marks.cpu) / 100_000 * 1e6
    return [
        f"a million steps: {' '.join(f'{us:.0f}' for us in tenths)} CPU µs a step, by tenths; grew {memory:.0f} MB",
        f"resuming to the next step: {delays[0]:.2f} s at step 10, {delays[1]:.2f} s at step 999,990",
    ]


if __name__ == "__main__":
    from in_kernel import in_kernel

    for case in sys.argv[1:] or ["start", "drawing", "million"]:
        if case == "start":
            importing()
            in_kernel("footprint", "optimizer_import()")
        saved = in_kernel("footprint", f"{case}()")
        if case == "million":
            print(f"its cell's saved outputs: {saved / 1e3:.0f} kB")
