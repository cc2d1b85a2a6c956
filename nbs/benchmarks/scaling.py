"""The transformer in two processes of one thread each: beside one such process, and beside a hand-written DDP loop.

trainlib and the hand loop take a step each in turn, after a warm-up. The last validation and save are not timed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from trainlib import Callback, train
from trainlib.bench.workloads import transformer

WARM, STEPS, BS, ROUNDS = 3, 23, 32, 5


class Watch(Callback):
    "Times trainlib's steps, and after each a step of `hand`."

    def __init__(self, hand=()):
        self.hand, self.seconds, self.hand_seconds = iter(hand), 0.0, 0.0

    def on_step(self, state):
        ended = time.perf_counter()
        next(self.hand, None)
        if state.step > WARM:
            self.seconds += ended - self.began
            self.hand_seconds += time.perf_counter() - ended
        moments = [t for each in state.optimizer.state.values() for t in each.values()]
        self.bytes = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in moments)
        self.began = time.perf_counter()


def ours(work, strategy="ddp", hand=()):
    with tempfile.TemporaryDirectory() as folder:
        options = {"run_valid_every_iters": 10**9, "chkpt_every_iters": 10**9, "quiet": True, "strategy": strategy}
        watch = Watch(hand)
        train(folder, work.new_model(), work.train, work.val, bs=BS, steps=STEPS, callbacks=[watch], **options)
    return watch.seconds, watch.bytes, watch.hand_seconds


def by_hand(work):
    model = torch.nn.parallel.DistributedDataParallel(work.new_model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, STEPS, final_div_factor=25)
    for batch in DataLoader(work.train, BS // 2, sampler=DistributedSampler(work.train)):
        optimizer.zero_grad()
        model(*batch)[1].backward()
        optimizer.step()
        schedule.step()
        yield


def child():
    torch.manual_seed(0)
    work = transformer(STEPS * 20, BS)
    if "RANK" not in os.environ:
        return print(*ours(work)[:2])
    dist.init_process_group("gloo")
    results = [*ours(work, hand=by_hand(work)), *(ours(work, "fsdp") if sys.argv[2:] else ())]
    if dist.get_rank() == 0:
        print(*results)
    dist.destroy_process_group()


def main():
    def numbers(*command):
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        return [float(n) for n in subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).split()]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    speedups, ratios = [], []
    for i in range(ROUNDS):
        one, whole = numbers(sys.executable, __file__, "child")
        two, _, hand, *fsdp = numbers(*torchrun, __file__, "child", *["fsdp"] * (i == ROUNDS - 1))
        speedups.append(one / two)
        ratios.append(hand / two)
    print("speed of 2 processes")
    for name, values in {"one process": speedups, "a hand-written DDP loop": ratios}.items():
        print(f"  over {name}: {statistics.median(values):.2f}x ({min(values):.2f} to {max(values):.2f})")
    print(f"FSDP: {one / fsdp[0]:.2f}x one process; optimizer {fsdp[1] / 1e6:.1f} MB each, of {whole / 1e6:.1f} MB")


if __name__ == "__main__":
    child() if sys.argv[1:] else main()
