"""SpikeGuard's false alarms on the healthy runs of forecast.py, and its hits on spikes that are planted in them.

    python nbs/benchmarks/spikes.py [held_out|tuning] [RUNS OF EACH TASK]

The forecast's stored curves have only validations, so the same runs are trained again. The detector's constants were
chosen on the first runs of the tuning set. No task is in both sets.

Half-way through each run, two forks get a fault: 40 batches with other samples' targets, and two such batches whose
loss is also 100 times too large. The second is said to last if, without the guard, the loss 10 to 40 steps later is
1.5 times that of the healthy run.
"""

import sys
import tempfile
from collections import Counter

import torch
from forecast import HELD_OUT, TUNING, drawn

from trainlib import Callback, SpikeGuard, train

AFTER = 45  # the steps that a fork takes


class Fault(Callback):
    def __init__(self, loss_fn, steps, scale=1):
        self.loss_fn, self.steps, self.scale = loss_fn, steps, scale

    def on_start(self, state):
        self.state = state

    def loss(self, preds, target):
        state = getattr(self, "state", None)
        if state and state.model.training and state.step + 1 in self.steps:
            return self.scale * self.loss_fn(preds, target.roll(1, 0))
        return self.loss_fn(preds, target)


def went_back(run):
    return bool((run.changes["name"] == "skip").any())


def trial(task, number):
    width, settings = drawn(task, number)
    torch.manual_seed(number)
    model, data, val, scoring = task(width)
    half = settings["steps"] // 2
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"seed": number, "drop_last": True, "quiet": True, "device": "cpu", **scoring}
        run = train(folder, model, data, val, stop_at=half, callbacks=[SpikeGuard()], **settings)

        def planted(count, scale, *guard):
            fault = Fault(scoring["loss_fn"], range(half + 3, half + 3 + count), scale)
            return run.fork(half, loss_fn=fault.loss, callbacks=[fault, *guard], stop_at=half + AFTER)

        mislabelled, huge, unguarded = planted(40, 1, SpikeGuard()), planted(2, 100, SpikeGuard()), planted(2, 100)
        run = run.resume()
        later, usual = (each.losses.loss[half + 12 : half + 42].median() for each in (unguarded, run))
        kind = "passing jolts" if later <= 1.5 * usual else "lasting jolts"
        return {
            "healthy runs": 1,
            "healthy steps": run.step,
            "healthy runs: the guard went back": went_back(run),
            "healthy runs: run.spikes lists any": not run.spikes.empty,
            "mislabelled stretches": 1,
            "mislabelled stretches: the guard went back": went_back(mislabelled),
            kind: 1,
            f"{kind}: the guard went back": went_back(huge),
            f"{kind}: run.spikes lists it": bool(unguarded.spikes.last_step.ge(half + 3).any()),
        }


def main(name="held_out", most=None):
    totals = Counter()
    for task, count in {"held_out": HELD_OUT, "tuning": TUNING}[name].items():
        counts = Counter()
        for number in range(int(most or count)):
            counts.update({what: int(n) for what, n in trial(task, number).items()})
        print(task.__name__, dict(counts), flush=True)
        totals.update(counts)
    for what in sorted(totals):
        print(f"{what:50}{totals[what]:8,}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
