"""Kills training with SIGKILL at seeded random moments, and checks that it still ends on the same bits.

Usage: python killing.py KILLS [SEED]. Each attempt is a fork of this process, which saves importing torch again.
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import time
import traceback

import torch
from kit import Augmented, Net, fit_with_pictures, same_run, shuffled_pipeline, tmp, write_tars

from trainlib import EMA, Run, write_shards

PARTIAL = ".trainlib-partial"  # how the name of a file ends while it is written


def attempt(path, data, seed, workers):
    model = Net(seed=0)
    model.register_buffer("ballast", torch.zeros(300_000))  # so that a write lasts long enough to be hit
    if seed and list(path.glob("*/state/*.pt")):  # a resume must not need the model's first weights
        model.head.weight.data.normal_()
    return fit_with_pictures(path, model, data, epochs=3, resume=True, dl_workers=workers, callbacks=[EMA(0.9)])


def start(*arguments):
    if pid := os.fork():
        return pid
    try:
        attempt(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def writing(path, ignored=frozenset()):
    with contextlib.suppress(OSError):
        return {*path.glob(f"*/.*{PARTIAL}"), *path.glob(f"*/state/.*{PARTIAL}")} - ignored
    return set()


def kill_one(path, data, rng, seconds):
    "Returns whether the kill came before the end, and whether it cut a write short."
    before = writing(path)
    pid, deadline = start(path, data, 1, rng.choice([0, 0, 2])), time.monotonic() + rng.uniform(0, seconds)
    in_write = rng.random() < 0.5
    while time.monotonic() < deadline or (in_write and not writing(path, before)):
        if (ended := os.waitpid(pid, os.WNOHANG))[0]:
            assert ended[1] == 0, "a resume failed"
            return False, False
        time.sleep(0.0005)
    os.kill(pid, signal.SIGKILL)
    killed = os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    if list(path.glob("*/run.json")):
        assert Run(path).status != "running"
    return killed, killed and bool(writing(path, before))


def main(wanted, seed=0):
    rng = random.Random(seed)
    sets = {
        "map-style": Augmented(200),
        "webdataset": shuffled_pipeline(write_tars([90, 70, 40]), 200),
        "Shards": write_shards(Augmented(200).data, f"{tmp()}/s-%02d.tar", ("npy", "cls"), maxcount=60),
    }
    references, seconds = {}, {}
    for name, data in [*sets.items()][:1] + [*sets.items()]:  # the first run also pays for imports
        began = time.monotonic()
        references[name] = attempt(tmp(), data, 0, 0)
        seconds[name] = time.monotonic() - began
    kills = writes = runs = identical = 0
    for name in itertools.cycle(sets):
        if kills >= wanted and writes and runs >= len(sets):
            break
        path, here = tmp(), 0
        for _ in range(4):
            killed, in_write = kill_one(path, sets[name], rng, seconds[name] / 2)
            here, writes = here + killed, writes + in_write
        kills, runs = kills + here, runs + 1
        try:
            same_run(attempt(path, sets[name], 1, 0), references[name])
            identical += here
        except AssertionError:
            traceback.print_exc()
    print(f"{identical} of {kills} kills ended bit-identical ({writes} cut a write short; {runs} runs).")
    return identical != kills


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
