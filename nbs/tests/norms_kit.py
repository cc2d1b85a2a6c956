"""BatchNorm in several processes against a plain loop in one. Each process makes every comparison.

Usage: torchrun ... norms_kit.py FOLDER
"""

import copy
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from kit import At, fit, quickly, raises, same, same_run, warns
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainlib import Output, Phases
from trainlib.errors import PeerError

SGD = dict(optimizer=torch.optim.SGD, lr=0.05, lr_schedule="constant", warmup_steps=0, weight_decay=0, epochs=1, bs=16)


def batches(*sizes):
    "Pictures that grow brighter, so that no part of a batch has the statistics of the whole."
    generator, n = torch.Generator().manual_seed(0), sum(sizes)
    x = torch.randn(n, 2, 3, 3, generator=generator) + torch.arange(n).view(-1, 1, 1, 1) / 4
    cuts = [each.tolist() for each in torch.arange(n).split(sizes)]
    return DataLoader(TensorDataset(x, torch.randn(n, 1, generator=generator)), batch_sampler=cuts)


class NormAct(nn.BatchNorm2d):
    "As timm's, it calls `F.batch_norm` itself."

    def forward(self, x):
        stats = self.running_mean, self.running_var
        return F.batch_norm(x, *stats, self.weight, self.bias, self.training, self.momentum, self.eps).relu_()


class SyncAct(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant) if self.training else super().forward(x)


class Reentrant(Checkpointed):
    reentrant = True


def net(*norms, block=nn.Sequential, last=()):
    torch.manual_seed(0)
    blocks = [block(nn.Conv2d(4, 4, 1), norm, nn.Tanh()) for norm in norms or [nn.BatchNorm2d(4)]]
    return nn.Sequential(nn.Conv2d(2, 4, 1), *blocks, nn.Flatten(), nn.Linear(36, 4), *last, nn.Linear(4, 1))


def every_kind():
    kinds = [nn.BatchNorm2d(4, momentum=None), nn.BatchNorm2d(4, affine=False), NormAct(4)]
    kinds += [nn.BatchNorm2d(4, track_running_stats=False), nn.InstanceNorm2d(4, track_running_stats=True)]
    return net(*kinds, nn.BatchNorm2d(4).eval())


def plain(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def of_bright(model, batch):
    "Only the brightest samples count, so the first process may have a loss of 0/0."
    counts = (batch[0].mean((1, 2, 3)) > 1).float()
    return Output(((model(batch[0]) - batch[1]).square().flatten() * counts).sum() / counts.sum(), weight=counts.sum())


def penalised(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return Output(slope.square().mean(), weight=len(x))


class Heads(nn.Module):
    "The second head has a loss on bright samples alone."

    def __init__(self):
        super().__init__()
        self.first, self.second = net(), net()

    def forward(self, x, y):
        bright, second = x.mean((1, 2, 3)) > 1, self.second(x)
        loss = F.mse_loss(self.first(x), y)
        return Output(loss + second[bright].square().sum() / len(x) if bright.any() else loss, weight=len(x))


def loss_of(output):
    return output.loss if isinstance(output, Output) else output


def by_hand(model, data, task=plain):
    model, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for batch in data:
        optimizer.zero_grad()
        losses.append(loss := loss_of(task(model, batch)))
        loss.backward()
        optimizer.step()
    return model, [loss.item() for loss in losses]


def go(model, data, val=None, task=plain, **more):
    path = Path(sys.argv[1]) / str(next(_numbers)) if "RANK" in os.environ else None
    return quickly(fit, path, model, data, val, task=task, **SGD | more)


_numbers = itertools.count()


def check(model, data, task=plain, twin=None, atol=1e-5, validates=False, **more):
    "`twin` is the same model for one process."
    right, losses = by_hand(twin or model, data, task)
    kinds = [type(module) for module in model.modules()]
    with warns("^(?!`torch.jit)", times=0):  # torch.compile warns of that
        run = go(model, data, data if validates else None, task, **more)
    same(model, right, atol)
    torch.testing.assert_close(run.losses.loss.tolist(), losses, atol=atol, rtol=0)
    assert [type(module) for module in model.modules()] == kinds
    assert not any("forward" in vars(module) for module in model.modules())
    if validates:
        total = sum(loss_of(task(right.eval(), batch)).item() * len(batch[0]) for batch in data)
        assert abs(run.history.val_loss.iloc[-1] - total / len(data.dataset)) < atol


def check_phases():
    def task(model, batch):
        return Output(plain(lambda x: model["a"](x) + model["b"](x), batch), weight=len(batch[0]))

    model, data = nn.ModuleDict({"a": net(), "b": net()}), batches(5, 1)
    right = copy.deepcopy(model)
    for batch, (name, other) in itertools.product(data, ["ab", "ba"]):
        before = copy.deepcopy(right[other].state_dict())
        right.zero_grad()
        task(right, batch).loss.backward()
        torch.optim.SGD(right[name].parameters(), SGD["lr"]).step()
        right[other].load_state_dict(before)
    go(model, data, task=Phases({"a": task, "b": task}))
    same(model, right, 1e-5)


def check_errors(rank):
    "The last process fails before the norms, between them or after them, in the second step."
    data, last = batches(4, 4, 4), rank == int(os.environ["WORLD_SIZE"]) - 1
    for place in (0, 2, 5):
        model = net(nn.BatchNorm2d(4), nn.BatchNorm2d(4))
        right, _ = by_hand(model, list(data)[::2])
        hooks = []

        def arm(state, layer=model[place], hooks=hooks):
            hooks.append(layer.register_forward_pre_hook(lambda *_: 1 / 0 if last else None))

        go(model, data, on_error="skip", callbacks=[At(1, arm), At(2, lambda state, hooks=hooks: hooks[0].remove())])
        same(model, right, 1e-5)
    with raises(ZeroDivisionError if last else PeerError):
        go(model, data, callbacks=[At(1, lambda state: arm(state, model[2]))])
    with raises(ValueError, "different BatchNorms.*stats_per_piece"):
        go(net(), data, callbacks=[At(1, lambda state: last and state.model[1][1].eval())])


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


def main(rank):
    data = batches(5, 1, 2, 3)  # uneven shares, a process with no sample, and one sample each
    for strategy in ("ddp", "fsdp"):
        check(every_kind(), data, strategy=strategy, validates=True)
        check(net(last=[nn.BatchNorm1d(4, eps=0.1)]), batches(3, 2), strategy=strategy)
        check(net(block=Checkpointed), data, strategy=strategy)
        check(net(), batches(7, 1), of_bright, strategy=strategy)
        check(net(), data, precision="bf16", atol=0.05, strategy=strategy)
        with raises(ValueError, "single sample"):
            go(net(last=[nn.BatchNorm1d(4)]), data, strategy=strategy)
        whole, part = (go(net(last=[nn.Dropout()]), data, data, strategy=strategy, stop_at=at) for at in (None, 2))
        same_run(whole, quickly(part.resume))
    twin = net(nn.BatchNorm2d(4), nn.Sequential(nn.BatchNorm2d(4), nn.Tanh()))
    model = net(nn.SyncBatchNorm(4), nn.Sequential(SyncAct(4)))
    check(model, data, twin=twin)
    check(net(block=Reentrant), batches(7, 1), of_bright)
    check(net(), data, penalised)
    check(Heads(), batches(7, 1), lambda model, batch: model(*batch))
    with torch.compiler.set_stance(force_backend="eager"):
        check(net(), batches(5, 5), compile={"fullgraph": True})
    check_phases()
    check_errors(rank)
    with raises(ValueError, "BatchNorm 1.1 does not call F.batch_norm"):
        go(net(ByHand(4)), data)

    marked, (x, y) = net(), next(iter(data))
    marked.stats_per_piece = True
    shares = zip(*(each.tensor_split(int(os.environ["WORLD_SIZE"])) for each in (x, y)))
    apart = sum(plain(net(), share).item() * len(share[0]) for share in shares) / len(x)
    assert abs(go(marked, data).losses.loss.iloc[0] - apart) < 1e-5


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
