"Stops two processes under FSDP and resumes them. It uses the part of torch that changes most between releases."

import shutil
import tempfile
import warnings
from unittest import TestCase

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from trainlib import train


def mend_cpu():
    "torch 2.6 has FSDP for GPUs only. This makes the CPU act as a GPU does there, so that it can stand in."
    if hasattr(torch.cpu.Stream, "record_event"):  # not 2.6, or mended already
        return
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    split, reduce_scatter = torch.split_with_sizes_copy, dist.reduce_scatter_tensor

    def split_without_marking_a_change(*args, out, **more):
        split(*args, out=[tensor.data for tensor in out], **more)

    def average(output, input, op, group=None):
        reduce_scatter(output, input, group=group)
        output /= dist.get_world_size(group) if op == dist.ReduceOp.AVG else 1

    torch.split_with_sizes_copy, dist.reduce_scatter_tensor = split_without_marking_a_change, average


class Net(nn.Sequential):
    def __setstate__(self, state):
        mend_cpu()  # in each process that the model is sent to
        super().__setstate__(state)


def fit(path, **more):
    torch.manual_seed(0)
    model, x = Net(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 1)), torch.randn(64, 8)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    run = train(path, model, data, data, lr=0.01, epochs=3, loss_fn=nn.MSELoss(), device="cpu", quiet=True, **more)
    return run.status, model.state_dict()


warnings.filterwarnings("ignore", "the run goes on from the same sample")
with tempfile.TemporaryDirectory() as folder:
    two = dict(devices=2, strategy="fsdp")
    if torch.__version__ < "2.7":
        with TestCase().assertRaisesRegex(ValueError, "wrong gradients"):
            train(folder, nn.Linear(1, 1), [(torch.ones(1),) * 2], None, loss_fn=nn.MSELoss(), device="cpu", **two)
    _, expected = fit(f"{folder}/whole", **two)
    assert fit(f"{folder}/stopped", stop_at=5, **two)[0] == "stopped"
    for name, resuming, tolerance in [("by two", two, 0), ("by one", {}, 1e-5)]:
        status, weights = fit(shutil.copytree(f"{folder}/stopped", f"{folder}/{name}"), resume=True, **resuming)
        assert status == "finished"
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
print(f"An FSDP run stops and resumes on torch {torch.__version__}.")
