"""What steering and past snapshots add to the step benchmark's MLP.

Whole calls differ by more than that from one round to the next. So the code itself is timed too, in every thread.
"""

import statistics
import time
from contextlib import ExitStack
from unittest import mock

import torch
from step import TakeTurns

from trainlib.bench.workloads import hand_steps, mlp, with_trainlib
from trainlib.data.plan import Plan
from trainlib.loop.steering import Steering
from trainlib.store import snapshots
from trainlib.store.change_log import request

STEPS, TURN, ROUNDS = 20_000, 500, 3
ADDED = [(Steering, "follow"), (Steering, "look"), (Steering, "agree"), (Plan, "at"), (snapshots, "prune_snapshots")]


def paired(work, steered):
    "trainlib's seconds, and the hand loop's. A steered run gets a request at about every tenth look for one."
    turns, looks, look = TakeTurns(hand_steps(work), TURN), [], Steering.look

    def asked(self):
        looks.append(self.record.path)
        if steered and len(looks) % 10 == 0:
            request(self.record.path, {"lr": self.begun.lr * (1 - len(looks) / 1000)})
        look(self)

    with mock.patch.object(Steering, "look", asked):
        began = time.perf_counter()
        with_trainlib(work, profiler=turns, keep=None if steered else 0)
    turns.advance(None)
    return time.perf_counter() - began - turns.seconds, turns.seconds


def own_share(work):
    spent = [0.0]

    def timed(f):
        def wrapper(*args):
            began = time.perf_counter()
            try:
                return f(*args)
            finally:
                spent[0] += time.perf_counter() - began

        return wrapper

    with ExitStack() as stack:
        for owner, name in ADDED:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        ours, _ = paired(work, steered=True)
    return spent[0] / ours


def measure():
    torch.set_num_threads(1)
    paired(mlp(1000), steered=True)
    work, ratios = mlp(STEPS), []
    for _ in range(ROUNDS):
        (steered, hand), (bare, other_hand) = paired(work, steered=True), paired(work, steered=False)
        ratios.append(steered / hand / (bare / other_hand))
    each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
    return [
        f"steered, with past snapshots, over neither: {statistics.median(ratios):.3f}x ({each})",
        f"the added code's own time: {own_share(work):.2%} of the call",
    ]


if __name__ == "__main__":
    from in_kernel import in_kernel

    in_kernel("steering", "measure()")
