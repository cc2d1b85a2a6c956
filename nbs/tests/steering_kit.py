"""Steers runs by hand, and checks random sequences of stop, kill, set, extend and fork against a plain script.

Usage: python steering_kit.py SEQUENCES [FIRST_SEED]. A kill is a SIGKILL to a fork of this process.
"""

import os
import random
import signal
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field

import torch
from kit import At, Augmented, Net, fit, quickly, same, tmp, until, weights
from pandas.testing import assert_frame_equal
from torch import nn

from trainlib import EMA, Callback, Run


class Hand(Callback):
    "Calls `Run(path).set` from another thread, and holds the run up so that the change falls after `step`."

    def __init__(self, step, **values):
        self.step, self.values, self.thread = step, values, None

    def on_step(self, state):
        if state.step == self.step and state.is_main and not self.thread:
            self.thread = threading.Thread(target=Run(state.path).set, kwargs=self.values)
            self.thread.start()
            until(lambda: list(state.path.glob(".set-*")))
            time.sleep(0.25)  # a run looks for requests four times a second


def based(seed=0):
    "A frozen body of 2 MB, with tied weights and a BatchNorm, under a small head."
    model = Net(seed=seed)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model.body.extend([nn.Linear(16, 700), nn.Linear(700, 700), nn.Linear(700, 700), nn.Linear(700, 16)])
    model.body[6].weight = model.body[5].weight
    model.body.requires_grad_(False)
    return model


def same_course(a, b):
    "Assert the same weights, losses and history, to the bit. A fork's best.pt may be another."
    same(weights(a), weights(b))
    assert_frame_equal(a.losses, b.losses, check_exact=True)
    assert_frame_equal(a.history.drop(columns="seconds"), b.history.drop(columns="seconds"), check_exact=True)


@dataclass
class Script:
    "The changes that should be in force, kept apart from trainlib's own list."

    total: int
    values: list = field(default_factory=list)  # of (step, name, value)
    lengths: dict = field(default_factory=dict)  # after a step, the new length
    skip: set = field(default_factory=set)

    def set(self, step, values):
        self.values = [each for each in self.values if each[0] <= step or each[1] not in values]
        self.values += [(step, name, value) for name, value in values.items()]

    def extend(self, step, more):
        length = self.length() + more
        self.lengths = {at: each for at, each in self.lengths.items() if at < step} | {step: length}

    def length(self):
        return max(self.lengths.values(), default=self.total)

    def run(self, options):
        "One run that is never killed, forked or steered by hand. It pauses only to be extended."
        sets = [At(step, lambda state, v={name: value}: state.set(**v)) for step, name, value in self.values]  # noqa: B006
        pauses, length = [*self.lengths, None], self.total
        skipped = {step for step in self.skip if step <= length}
        run = fit(None, Net(), Augmented(), callbacks=[EMA(0.9), *sets], stop_at=pauses[0], skip=skipped, **options)
        for longer, pause in zip(self.lengths.values(), pauses[1:]):
            skipped = {step for step in self.skip if step <= longer}
            run, length = run.resume(more_steps=longer - length, stop_at=pause, skip=skipped), longer
        return run


def some_values(rng):
    ranges = {"lr": (0.001, 0.05), "weight_decay": (0, 0.5), "clip_gradient_norm": (0.1, 1)}
    return {name: rng.uniform(*ranges[name]) for name in rng.sample(sorted(ranges), rng.randint(1, 2))}


def killed_at(step, go_on):
    if not (pid := os.fork()):
        try:
            go_on(At(step, lambda state: os.kill(os.getpid(), signal.SIGKILL)))
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def check_sequence(seed):
    "Returns what was done."
    rng, root, done = random.Random(seed), tmp(), []
    options = dict(steps=rng.randint(20, 40), lr_schedule=rng.choice(["onecycle", "wsd", "plateau"]), warmup_steps=4)
    options |= dict(run_valid_every_iters=rng.choice([None, 56, "auto"]), keep=rng.choice([None, 1, 3]))
    script = Script(options["steps"])

    def cell(*callbacks, **more):
        "The original cell, in a new kernel."
        model = Net(seed=rng.randrange(100) if done else 0)
        return fit(root, model, Augmented(), callbacks=[EMA(0.9), *callbacks], **options, **more)

    run = cell(stop_at=rng.randint(1, 8))
    for _ in range(rng.randint(3, 7)):
        step, values = run.step, some_values(rng)
        has_room = step + 2 < script.length()
        kind = rng.choice(["extend", "fork", *["stop", "resume", "set", "kill", "set and kill"] * has_room])
        later = rng.randint(step + 1, script.length() - 2) if has_room else step
        end = rng.choice([later + 1, later + 1, None])
        done.append((kind, step, later, end))
        if kind == "stop":
            run = cell(resume=run.path, stop_at=end)
        elif kind == "resume":
            script.set(step, values)
            run = run.resume(**values, stop_at=end, callbacks=[EMA(0.9)])
        elif kind == "set":
            script.set(later, values)
            run = cell(hand := Hand(later, **values), resume=run.path, stop_at=end)
            hand.thread.join()
        elif kind in ("kill", "set and kill"):
            hands = [Hand(later, **values)] * (kind != "kill")
            script.set(later, values if hands else {})
            killed_at(later + 1, lambda kill: cell(*hands, kill, resume=run.path))  # noqa: B023
            run = cell(resume=run.path, stop_at=Run(run.path).step)
        elif kind == "extend":
            script.extend(step, more := rng.randint(3, 12))
            run = run.resume(more_steps=more, stop_at=end, callbacks=[EMA(0.9)])
        else:
            first = (run._record.info.parent or {}).get("step", 1)
            at, changes = rng.randint(first, step), rng.choice([{}, values])
            done.append(("at", at, changes))
            script.set(at, changes)
            if at < script.length() and rng.random() < 0.3:
                script.skip.add(skipped := rng.randint(at + 1, script.length()))
                changes = changes | {"skip": [skipped]}
            if rng.random() < 0.3:
                script.extend(at, more := rng.randint(3, 12))
                run = run.fork(at, **changes, more_steps=more, stop_at=at + 2, callbacks=[EMA(0.9)])
            elif rng.random() < 0.5:
                run = run.fork(at, **changes, stop_at=at + 2, callbacks=[EMA(0.9)])
            else:
                run = cell(fork_from=Run(run.path).at(at), **changes, stop_at=at + 2)
    run = cell(resume=run.path)
    try:
        same_course(run, scripted := script.run(options))
        same(weights(run, "ema"), weights(scripted, "ema"))
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {options}, {done}, {script}") from error
    return [each[0] for each in done]


if __name__ == "__main__":
    warnings.filterwarnings("error", "the replay differs")
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    kinds = {kind for seed in range(first, first + count) for kind in quickly(check_sequence, seed)} - {"at"}
    print(f"{count} sequences ended bit-identical, with {', '.join(sorted(kinds))}.")
