"""Time per step beside a hand loop and other trainers: whole calls, on one thread, in a Jupyter kernel.

Usage: python step.py [mlp] [dataset] [peers] [transformer] [bf16] [compile]
"""

import sys
import time
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest import mock

import torch

from trainlib.bench.workloads import by_hand, hand_steps, mlp, race, transformer, with_trainlib


class Plain(torch.utils.data.Dataset):
    "The same tensors, with no fast path."

    def __init__(self, tensors):
        self.x, self.y = tensors.tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


class TakeTurns:
    """Lets the hand loop take as many steps as trainlib just has, so that both meet the same state of the machine.

    It stands in the place of a profiler, since a callback would add costs of its own to each step.
    """

    def __init__(self, hand, every):
        self.hand, self.every, self.seconds, self.steps = hand, every, 0.0, 0

    def advance(self, steps):
        began = time.perf_counter()
        deque(islice(self.hand, steps), maxlen=0)
        self.seconds += time.perf_counter() - began

    def step(self):
        self.steps += 1
        if self.steps % self.every == 0:
            self.advance(self.every)


def paired(work, every, **options):
    "The seconds of the hand loop, and those of trainlib's whole call without them."
    turns, began = TakeTurns(hand_steps(work, **options), every), time.perf_counter()
    # The figure is drawn by the clock, which stands still in the hand loop's turns, or it would be drawn for both.
    with mock.patch("trainlib.views.live.perf_counter", lambda: time.perf_counter() - turns.seconds):
        with_trainlib(work, profiler=turns, **options)
    turns.advance(None)
    return turns.seconds, time.perf_counter() - began - turns.seconds


CASES = {  # the workload, the steps in a turn, the rounds and the options
    "mlp": (partial(mlp, 20_000), 500, 3, {}),
    "dataset": (partial(mlp, 20_000), 500, 3, {}),
    "transformer": (partial(transformer, 200), 2, 3, {}),
    "bf16": (partial(transformer, 160, bs=1), 2, 1, {"precision": "bf16"}),  # slow on most CPUs
    "compile": (partial(transformer, 200), 2, 1, {"compile": True}),
}


def measure(case):
    torch.set_num_threads(1)
    make, every, rounds, options = CASES[case]
    work = make()
    if case == "dataset":
        work = replace(work, train=Plain(work.train), val=Plain(work.val))
    paired(replace(work, train=work.val, epochs=4), 1, **options)  # imports and compiling are paid once in a kernel
    times = [paired(work, every, **options) for _ in range(rounds)]
    per_step = [(hand / work.steps * 1e3, ours / work.steps * 1e3) for hand, ours in times]
    each = [f"{ours:.3f} / {hand:.3f} ms = {ours / hand:.3f}x" for hand, ours in per_step]
    return [f"{case}, {work.steps:,} steps: {', '.join(each)}"]


def beside_peers():
    import peers

    torch.set_num_threads(1)
    work, runners = mlp(6000), {"hand loop": by_hand, "trainlib": with_trainlib, **peers.RUNNERS}
    for runner in runners.values():
        runner(replace(work, train=work.val, epochs=4))
    return ["peers", *race({name: partial(runner, work) for name, runner in runners.items()}, 3, work.steps)]


if __name__ == "__main__":
    from in_kernel import in_kernel

    for case in sys.argv[1:] or [*CASES, "peers"]:
        in_kernel("step", "beside_peers()" if case == "peers" else f"measure({case!r})")
