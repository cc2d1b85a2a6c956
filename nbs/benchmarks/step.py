"""Time per step beside a hand loop and other trainers: whole calls, on one thread, in a Jupyter kernel.

Usage: python step.py [mlp] [dataset] [peers] [transformer] [bf16] [compile]
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from trainlib.bench.workloads import by_hand, mlp, race, transformer, with_trainlib


class Plain(torch.utils.data.Dataset):
    "The same tensors, with no fast path."

    def __init__(self, tensors):
        self.x, self.y = tensors.tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


def measure(case):
    torch.set_num_threads(1)
    small = case in ("mlp", "dataset", "peers")
    steps = {"mlp": 20_000, "dataset": 12_000, "peers": 6000, "transformer": 160, "bf16": 40, "compile": 120}[case]
    work = mlp(steps) if small else transformer(steps)
    if case == "dataset":
        work = replace(work, train=Plain(work.train), val=Plain(work.val))
    options = {"bf16": {"precision": "bf16"}, "compile": {"compile": True}}.get(case, {})
    runners = {"hand loop": partial(by_hand, **options), "trainlib": partial(with_trainlib, **options)}
    if case == "peers":
        import peers

        runners |= peers.RUNNERS
    for runner in runners.values():  # imports and compiling are paid once in a kernel, by either side
        runner(replace(work, train=work.val, epochs=4))
    timed = {name: partial(runner, work) for name, runner in runners.items()}
    return [f"{case}: {work.steps:,} steps", *race(timed, 3, work.steps)]


if __name__ == "__main__":
    from in_kernel import in_kernel

    for case in sys.argv[1:] or ["mlp", "dataset", "peers", "transformer", "bf16", "compile"]:
        in_kernel("step", f"measure({case!r})")
