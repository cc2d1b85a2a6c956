"""What GradientHealth adds to a step, on a 3M-parameter transformer and on a small MLP.

    python nbs/benchmarks/gradient_health.py [rounds]

Runs with and without it alternate. A run's time per step is that from its first step to its last, so it includes the
work at the end of an epoch. The callback's own time, by the run's clock, is the steadier figure. Its picture is given
apart: that is drawn at the first validation and at the end, and between them for 0.3% of the time at most.
"""

import statistics
import sys
import tempfile
import time

import torch

from trainlib import Callback, GradientHealth, train
from trainlib.bench.workloads import mlp, transformer


class Timer(Callback):
    def on_step(self, state):
        self.last = time.perf_counter()
        self.first = self.last if state.step == 1 else self.first


def measure(work, callbacks):
    "Seconds per step, the callbacks' own seconds per step, and the seconds of drawing."
    with tempfile.TemporaryDirectory() as folder:
        options = dict(bs=work.bs, epochs=2, run_valid_every_iters=10**9, chkpt_every_iters=10**9, seed=0, quiet=True)
        run = train(folder, work.new_model(), work.train, None, callbacks=[*callbacks, t := Timer()], **options)
        spent = run._record.info.seconds
        return (t.last - t.first) / (run.step - 1), spent["callbacks"] / run.step, spent["drawing"]


def main(rounds=3):
    torch.set_num_threads(1)
    work = {"transformer": transformer(300), "MLP": mlp(20_000)}
    print(
        f"{'':12} {'step, ms':>9} {'with / without':>15} {'own time, ms':>13} {'of a step':>10} {'a picture, ms':>14}"
    )
    for name, job in work.items():
        pairs = [(measure(job, []), measure(job, [GradientHealth()])) for _ in range(rounds)]
        step, ratio, own, picture = (
            statistics.median(column)
            for column in zip(*((off[0], on[0] / off[0], on[1] - off[1], on[2] - off[2]) for off, on in pairs))
        )
        print(f"{name:12} {step * 1e3:9.2f} {ratio:15.3f} {own * 1e3:13.3f} {own / step:10.2%} {picture * 1e3:14.0f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
