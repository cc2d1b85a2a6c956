"""Injects faults at any hook or write of a run, and checks what its folder then says and how it ends.

Usage: python faults.py DRAWS [SEED]. A draw is a recipe and up to three faults, one for each call. Each of those
calls is a fork of this process, so that a kill is a real one.
"""

import copy
import errno
import io
import mmap
import os
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr
from functools import cache
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from kit import Augmented, Net, fit, same, same_run, tensors, tmp, weights

from trainlib import EMA, Callback, EarlyStopping, GradientHealth, Run, WorstCases, validate

KINDS = "exception", "stop", "second interrupt", "full disk", "one failed write", "kill"
# Where a fault can strike, and about how often a whole run passes there.
HOOKS = dict(on_start=1, on_step=12, on_validation=6, on_epoch=3, on_end=1, validation_weights=6, state_dict=7)
CODE = dict(forward=18, update=12, sample=64)
WRITES = {"open": 60, "os.fsync": 50, "os.rename": 30, "os.remove": 30}
PLACES = HOOKS | CODE | WRITES
VAL = tensors(8, seed=1)


class Injected(Exception):
    pass


class Fault:
    "Strikes at the `nth` pass of `place`. What it has seen is in memory that outlives its process."

    def __init__(self, kind=None, place=None, nth=0, room=0):
        self.kind, self.place, self.left, self.room = kind, place, nth, room
        self.shared = memoryview(mmap.mmap(-1, 8)).cast("i")
        self.shared[0] = -1  # the step that the call began at, and whether the fault has struck

    def passes(self, place):
        self.left -= place == self.place
        if self.left < 0 and not self.shared[1]:
            self.shared[1] = 1
            self.strike()

    def strike(self):
        if self.kind == "exception":
            raise Injected
        if self.kind == "one failed write":
            raise OSError(errno.ENOSPC, "No space left on device")
        if self.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, self.room))
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range({"stop": 1, "second interrupt": 2}.get(self.kind, 0)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)

    def watch_writes(self, path):
        def audit(event, arguments):
            if event in WRITES and str(arguments[0]).startswith(str(path)):
                if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    self.passes(event)

        sys.addaudithook(audit)
        os.fsync = lambda descriptor: self.passes("os.fsync")


class Hooked(Callback):
    def __init__(self, fault):
        self.fault, self.states = fault, {}

    def on_start(self, state):
        self.fault.shared[0] = state.step
        self.states[state.step] = copy.deepcopy(state.model.state_dict())
        state.optimizer.register_step_post_hook(lambda *_: self.fault.passes("update"))
        self.fault.passes("on_start")

    def on_step(self, state):
        self.states[state.step] = copy.deepcopy(state.model.state_dict())
        self.fault.passes("on_step")

    def on_end(self, state):
        self.fault.passes("on_end")

    def validation_weights(self, state):
        self.fault.passes("validation_weights")

    def state_dict(self):
        self.fault.passes("state_dict")
        return {}


class Reviewing(Hooked):
    def on_validation(self, state):
        self.fault.passes("on_validation")
        state.record(size=state.model.head.weight.norm())

    def on_epoch(self, state):
        self.fault.passes("on_epoch")


class Samples(Augmented):
    def __getitem__(self, i):
        self.passes("sample")
        return super().__getitem__(i)


RECIPES = {
    "plain": lambda fault: dict(callbacks=[Hooked(fault)]),
    "reviewed": lambda fault: dict(callbacks=[Reviewing(fault)], lr_schedule={"name": "plateau", "patience": 1}),
    "EMA": lambda fault: dict(callbacks=[Reviewing(fault), EMA(0.9)], precision="bf16"),
    "watched": lambda fault: dict(callbacks=[WorstCases(1, preview=False), Hooked(fault), GradientHealth(), EMA(0.5)]),
    "early stop": lambda fault: dict(callbacks=[EarlyStopping(2, restore_best=True), Reviewing(fault)]),
}


def call(path, recipe, fault):
    model, data, options = Net(), Samples(16), RECIPES[recipe](fault)
    model.register_forward_pre_hook(lambda *_: fault.passes("forward"))
    data.passes = fault.passes
    cadence = dict(bs=4, epochs=3, run_valid_every_iters=8, chkpt_every_iters=20)
    run = fit(path, model, data, VAL, lr=0.2, resume=True, **cadence, **options)
    run.states = next(each.states for each in options["callbacks"] if isinstance(each, Hooked))
    return run


@cache
def undisturbed(recipe):
    return call(tmp(), recipe, Fault())


def is_injected(error):
    return isinstance(error, Injected | KeyboardInterrupt) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EFBIG)


def call_in_a_fork(path, recipe, fault):
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status == (-signal.SIGKILL if fault.kind == "kill" and fault.shared[1] else 0), status
        return
    try:
        signal.alarm(60)  # a hang is a failure
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fault.watch_writes(path)
        call(path, recipe, fault)
    except BaseException as error:
        if not is_injected(error) and not is_injected(error.__cause__):
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
    finally:
        os._exit(0)


def check_folder(path, recipe):
    "Returns the step that the run reports."
    if not list(path.glob("*/run.json")):
        return 0
    run, whole = Run(path), undisturbed(recipe)
    assert run.status != "running" and (run.best is not None) == (run.path / "best.pt").exists()
    if run.best:
        options = dict(bs=4, device="cpu", precision=whole.settings["precision"])
        assert validate(run.load(Net(), "best"), VAL, **options) == run.best["value"] == run.best["val_loss"]
    if saved := [int(file.stem[5:]) for file in run.path.glob("state/*.pt")]:
        loaded, newest = run.load(Net()), whole.states[max(saved)]
        has_restored = run.step == whole.step and loaded.head.bias.equal(whole.model.head.bias)
        same(loaded, whole.model if has_restored or run.status == whole.status else newest)
    return run.step


def check(recipe, faults, counts):
    path, reported, whole = tmp(), 0, undisturbed(recipe)
    for kind, place, share, room in faults:
        passes = PLACES[place] * (whole.step + 1 - reported) // (whole.step + 1)
        call_in_a_fork(path, recipe, fault := Fault(kind, place, passes * share // 100, room))
        assert fault.shared[0] in (-1, reported), f"step {reported} was reported, and {fault.shared[0]} resumed"
        reported = check_folder(path, recipe)
        counts[kind] += fault.shared[1]
    run = call(path, recipe, fault := Fault())
    assert fault.shared[0] in (-1, reported), f"step {reported} was reported, and {fault.shared[0]} resumed"
    same_run(run, whole)
    same(run.model, whole.model)
    for file in whole.path.glob("*.pt"):
        same(weights(run, file.stem), weights(whole, file.stem))
    shutil.rmtree(path)


def main(draws, first_seed=0):
    counts = Counter()
    warnings.simplefilter("error", UserWarning)
    places = st.sampled_from(list(HOOKS | CODE)) | st.sampled_from(list(WRITES))
    room = st.sampled_from([0, 200, 400, 4000, 8000])  # bytes a file may have: too few for a row, or for a snapshot
    fault = st.tuples(st.sampled_from(KINDS), places, st.sampled_from(range(100)), room)

    @seed(first_seed)
    @settings(
        max_examples=draws,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(list(RECIPES)), st.lists(fault, min_size=1, max_size=3))
    def holds(recipe, faults):
        counts["draws"] += 1
        check(recipe, faults, counts)

    # Pictures and syncs would take most of the time, and neither matters short of a power cut.
    with patch("trainlib.views.live.Live.close"), patch("os.fsync"), redirect_stderr(io.StringIO()):
        holds()
    print(f"{counts.pop('draws')} draws held. {counts.total()} faults struck: {dict(counts)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
