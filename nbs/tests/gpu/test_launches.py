"A small model's step takes as long as its kernels take to launch, so it has hardly more of them than a tuned loop's."

from itertools import islice

import pytest
import torch
from gpu_kit import as_on_cpu, fit
from kit import tmp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainlib import train
from trainlib.bench.workloads import hand_steps, mlp

NO_KERNEL = {"empty", "empty_like", "empty_strided", "record_stream"}


class Launches(TorchDispatchMode):
    "Notes the operations that the device runs, and apart from them the copies between it and the host."

    def __init__(self):
        super().__init__()
        self.kernels, self.copies, self.steps = [], 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        places = {each.device.type for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)}
        if name in ("_to_copy", "copy_") and len(places) == 2:
            self.copies += 1
        elif "cuda" in places and not op.is_view and name not in NO_KERNEL:
            self.kernels.append(name)
        return result

    def step(self):
        "As a run's `profiler`, it notes step 6."
        self.steps += 1
        if self.steps == 5:
            self.__enter__()
        elif self.steps == 6:
            self.__exit__(None, None, None)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_the_mlp_launches_two_more_than_a_tuned_loop_at_most(precision):
    work, ours = mlp(400), Launches()
    list(islice(steps := hand_steps(work, "cuda", precision, tuned=True), 5))
    with Launches() as theirs:
        next(steps)
    far = dict(run_valid_every_iters=10**6, chkpt_every_iters=10**6)
    options = dict(bs=work.bs, lr=work.lr, steps=8, precision=precision, quiet=True, **far)
    train(tmp(), work.new_model(), work.train, work.val, profiler=ours, **options)
    assert ours.kernels.count("addmm") == theirs.kernels.count("addmm") == 3
    assert len(ours.kernels) <= len(theirs.kernels) + 2, (ours.kernels, theirs.kernels)
    assert (ours.copies, theirs.copies) == (3, 2)  # the batch, and trainlib's record of the step


def test_a_hook_that_writes_to_the_gradient_of_the_loss():
    def halved(preds, target):
        loss = torch.nn.functional.cross_entropy(preds, target)
        if loss.requires_grad:
            loss.register_hook(lambda grad: grad.mul_(0.5))
        return loss

    def call(**more):
        torch.manual_seed(0)
        return fit(None, torch.nn.Linear(8, 3), loss_fn=halved, optimizer=torch.optim.SGD, epochs=1, **more)

    as_on_cpu(call, rounding=1e-6)
