"""Runs at an S3 URL: killed, terminated, cut off, refused, in two processes and in the background.

Usage: python s3_cases.py [CASE ...]. Each case is a fork of this process, as is each of its trainers.
"""

import os
import signal
import sys
import threading
import time

import s3_killing
from fsspec.config import conf
from kit import At, Net, raises, same, silent, tmp, until
from mirror_kit import Each, ballasted, go, hooked, is_closing, machine, mirrored, printed, same_files, same_remote_run
from s3_killing import SECRET, Server, forked, scratch, warm_up

from trainlib import Run
from trainlib.errors import RunError, StoreError
from trainlib.store.folder import folder_at


def downloaded(url):
    "The run's folder, as another tool fetches it."
    import s3fs

    s3fs.S3FileSystem(skip_instance_cache=True).get(f"{url}/", str(folder := scratch()), recursive=True)
    return folder


def code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kills(server, reference):
    assert not s3_killing.main(server, 2)


def refusals(server, reference):
    never = [At(1, lambda state: 1 / 0)]
    with machine(scratch()):
        with raises(StoreError, "s3://no-such/runs cannot be written to.*bucket does not exist"):
            go("s3://no-such/runs", callbacks=never, resume=True)
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        for resume in (False, True):
            with raises(StoreError, "s3://runs/refused.*Unable to locate credentials"):
                go("s3://runs/refused", callbacks=never, resume=resume)


def outage(server, reference):
    "The server refuses connections from step 9 to step 18, and the mirror has noticed by then."

    def cut(state):
        if state.step == 9:
            mirrored(state)
            server.go("down")
        if state.step == 18:
            assert "Mirrored to step 8" in until(lambda: "has failed" in (text := repr(Run(state.path))) and text)
            server.go("up")
            until(lambda: "works again" in (state.path / "log.txt").read_text())

    conf["s3"] = {"config_kwargs": {"retries": {"max_attempts": 0}}}  # or botocore would try for ten seconds
    with machine(scratch(), beat=0.3) as disk, silent():
        text = printed(go, "s3://runs/outage", callbacks=[Each(cut)])
        run = Run("s3://runs/outage")
    assert "The mirror is failing" in text and "The mirror works again" in text, text
    same_files(run, folder := downloaded("s3://runs/outage/run-001"))
    same_remote_run(Run(folder), reference)
    assert not [
        p for top in (disk, folder) for p in top.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()
    ]


def terminated(server, reference):
    "A spot machine's SIGTERM: the step that it came at is in the store before the process dies."
    with machine(scratch()):
        reclaim = At(11, lambda state: os.kill(os.getpid(), signal.SIGTERM))
        assert code(forked(lambda: printed(go, "s3://runs/spot", callbacks=[reclaim]))) == -signal.SIGTERM
    with machine(scratch()):
        assert ((run := Run("s3://runs/spot")).status, run.step) == ("stopped", 11)
        same(run.load(Net()), go(scratch(), callbacks=[At(11, lambda state: state.stop())]).model)

    def slow(what, path):
        "No file goes until the signal has come."
        if threading.current_thread().name.endswith("files"):
            until(is_closing)
        if what == "arrive":
            with open(order, "a") as file:
                print(path.rpartition("/")[2], file=file)

    with machine(scratch()), hooked(before=slow):
        url, order = f"shelf://host{scratch()}", scratch()
        assert code(forked(lambda: printed(go, url, callbacks=[reclaim]))) == -signal.SIGTERM
    arrivals = order.read_text().split()
    assert arrivals.index("step-000000011.pt") < arrivals.index("00000064.pt"), arrivals


def pair(f, disks=None):
    "The exit codes of `f()` in two processes, as torchrun would start them."
    store, disks = scratch().as_uri(), disks or [scratch()] * 2

    def start(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", TRAINLIB_STORE=store)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        with machine(disks[rank], beat=0.3):
            f()

    return [code(pid) for pid in [forked(lambda rank=rank: start(rank)) for rank in range(2)]]


def two_processes(strategy, resume):
    "Both are killed, and go on from an empty disk."

    def die(state):
        mirrored(state)
        state.gather(None)
        os.kill(os.getpid(), signal.SIGKILL)

    def train(path, *callbacks, **more):
        return go(path, ballasted(300_000), callbacks, strategy=strategy, resume=True, steps=9, keep=1, **more)

    url, local = f"s3://runs/{strategy}", scratch()
    assert pair(lambda: [train(local), train(url, At(5, die))]) == [-signal.SIGKILL] * 2
    resume(lambda **more: train(url, **more))
    with machine(scratch()):
        same_remote_run(run := Run(url), Run(local))
        assert "Resumed at step 4" in (run.path / "log.txt").read_text()
    return url


def ddp(server, reference):
    "The resume is `devices=2` from a kernel, whose keys are in fsspec's configuration alone."

    def launch(train):
        conf["s3"] = {"key": os.environ.pop("AWS_ACCESS_KEY_ID"), "secret": os.environ.pop("AWS_SECRET_ACCESS_KEY")}
        with machine(scratch()):
            run = train(devices=2)
        same(run.model, run.load(ballasted(300_000)))

    two_processes("ddp", launch)

    def apart():
        with raises(RunError, "not every process sees .* Set TRAINLIB_CACHE"):
            go("s3://runs/apart")

    assert pair(apart, [scratch(), scratch()]) == [0, 0]


def fsdp(server, reference):
    "The store keeps the shards of its snapshots, and of no others."
    from trainlib.store.snapshots import read_snapshot

    def in_a_pair(train):
        assert pair(train) == [0, 0]

    url = two_processes("fsdp", in_a_pair)
    snapshots = [*(folder := downloaded(f"{url}/run-001")).glob("*/step-*.pt")]
    assert sorted(read_snapshot(path)["step"] for path in snapshots) == [0, 9]
    assert len([*folder.glob("state/step-*-*")]) == 2


def background(server, reference):
    "Another machine watches it and stops it."
    with machine(scratch()):
        run = go("s3://runs/behind", background=True, epochs=10**4, callbacks=[Each(lambda state: time.sleep(0.05))])
    try:
        with machine(scratch(), beat=0.3):
            assert (other := Run("s3://runs/behind")).status == "running"
            until(lambda: other.step)
            folder_at(other.path).ask(".stop")  # as `stop` does, which then waits
            assert "s3://runs/behind/run-001 stopped at step" in printed(other.watch)
            same(other.load(Net()), run.wait().load(Net()))
    finally:
        run.stop()


CASES = [kills, refusals, outage, terminated, ddp, fsdp, background]


def main(*names):
    import torch._dynamo  # noqa: F401
    import torch.distributed.checkpoint  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401

    with Server() as server:
        with machine():
            reference = go(tmp())
        warm_up()
        for case in (case for case in CASES if case.__name__ in names or not names):
            began = time.monotonic()
            assert code(forked(lambda: case(server, reference))) == 0, case.__name__  # noqa: B023
            print(f"passed: {case.__name__}, in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
