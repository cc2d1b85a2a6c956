"""Kills a run at an S3 URL at seeded moments, wipes its disk, resumes it, and checks that it ends on the same bits.

Usage: python s3_killing.py KILLS [SEED]. Each attempt is a fork of this process, which saves importing torch again.
"""

import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback
import urllib.request
import warnings
from unittest import mock

import torch
from kit import HERE, Net, tmp
from mirror_kit import ballasted, go, machine, mirrored, same_remote_run

from trainlib import Callback, Run

SECRET = "dummy-secret-of-the-tests"


class Server:
    "An S3 server with the bucket `runs`. In the block, s3fs knows of no other, and has dummy keys."

    def __enter__(self):
        self.changes, self.cut, self.resumed, nowhere = tmp(), tmp(), tmp(), str(tmp())
        for file in (self.changes, self.cut, self.resumed):
            file.touch()
        command = [sys.executable, HERE / "s3_server.py", self.changes, self.cut]
        keys = dict(AWS_ACCESS_KEY_ID="dummy-key", AWS_SECRET_ACCESS_KEY=SECRET, AWS_EC2_METADATA_DISABLED="true")
        keys |= dict(AWS_CONFIG_FILE=nowhere, AWS_SHARED_CREDENTIALS_FILE=nowhere, BOTO_CONFIG=nowhere)
        others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=others | keys
        )
        address = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.variables = keys | dict(AWS_ENDPOINT_URL=address, AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
        self.patch = mock.patch.dict(os.environ, others | self.variables, clear=True)
        self.patch.start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{address}/runs", method="PUT")).close()
        return self

    def __exit__(self, *_):
        self.patch.stop()
        self.process.kill()
        self.process.communicate()

    def go(self, where):
        print(where, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def uploads_cut(self):
        return len(self.cut.read_text().splitlines())


def large():
    "Each of its files is more than a socket's buffers hold, so a kill can cut an upload short."
    model = Net()
    model.register_buffer("ballast", torch.zeros(1_500_000))
    return model


KINDS = {
    "whole": (large, {"keep": 1}),
    "frozen": (lambda: ballasted(1_500_000), {"save": "trainable"}),
}


class Paced(Callback):
    "Counts the resumes, and waits for the mirror at some steps, so that it has some snapshots on any machine."

    def __init__(self, server, steps=()):
        self.server, self.steps = server, steps

    def on_start(self, state):
        with open(self.server.resumed, "a") as file:
            file.write("x" * bool(state.step))

    def on_step(self, state):
        if state.step in self.steps:
            mirrored(state)


def attempt(path, kind, *callbacks):
    model, settings = KINDS[kind]
    return go(path, model(), callbacks, resume=True, **settings)


def scratch():
    "A new path, also in a fork."
    return tmp().with_suffix(f".{os.getpid()}")


def forked(f):
    if pid := os.fork():
        return pid
    try:
        warnings.simplefilter("error", UserWarning)
        f()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kill_one(server, url, kind, rng):
    "Kill at one of the run's changes to the store, or at the next large upload. Returns whether it had not ended."
    paced = Paced(server, [step for step in range(1, 24, 4) if rng.random() < 0.7])
    start = len(server.changes.read_text()) + rng.randrange(2, 45)
    awaited = "L" if kind == "whole" and rng.random() < 0.7 else ""
    with machine(scratch(), beat=0.3) as disk:
        pid = forked(lambda: attempt(url, kind, paced))
    try:
        while not (later := server.changes.read_text()[start:]) or awaited not in later:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                assert ended[1] == 0, "a resume failed"
                return False
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    finally:
        shutil.rmtree(disk, ignore_errors=True)


def ends_alike(server, url, kind, reference):
    "Finish the run on one new machine, and read it on another."
    with machine(scratch(), beat=0.3):
        run = attempt(url, kind, Paced(server))
    with machine(scratch()):
        same_remote_run(Run(url), reference, numbered=False)
    assert run.path.name == "run-001"


def warm_up():
    "Import here what each fork would, and keep the collector from copying this process's memory into it."
    import s3fs

    s3fs.S3FileSystem(skip_instance_cache=True).ls("runs")
    gc.freeze()


def main(server, wanted, seed=0):
    rng, references = random.Random(seed), {}
    with machine():
        references = {kind: attempt(scratch(), kind) for kind in KINDS}
    warm_up()
    kills = runs = identical = 0
    for kind in itertools.cycle(KINDS):
        if kills >= wanted and server.uploads_cut() and server.resumed.read_text() and runs >= len(KINDS):
            break
        url, runs = f"s3://runs/killed-{seed}-{runs}", runs + 1
        here = sum(kill_one(server, url, kind, rng) for _ in range(max(1, min(3, wanted // 2, wanted - kills))))
        kills += here
        if os.waitpid(forked(lambda: ends_alike(server, url, kind, references[kind])), 0)[1] == 0:  # noqa: B023
            identical += here
        elif not here:
            return True
    print(
        f"{identical} of {kills} kills ended bit-identical ({server.uploads_cut()} cut an upload short; "
        f"{len(server.resumed.read_text())} resumes were from a step after 0; {runs} runs)."
    )
    sys.stdout.flush()
    return identical != kills


if __name__ == "__main__":
    with Server() as server:
        sys.exit(main(server, *map(int, sys.argv[1:])))
