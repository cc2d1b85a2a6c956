"""Losses that compare samples or are no mean, and a plain loop on whole batches to compare a split run with.

Usage: torchrun ... losses_kit.py FOLDER
"""

import copy
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from kit import Notes, fit, quickly, raises, same, same_run, silent, tmp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SGD = dict(optimizer=torch.optim.SGD, lr=0.1, lr_schedule="constant", warmup_steps=0, weight_decay=0, epochs=1, bs=16)


def batches(*sizes):
    "Each sample is two views, and a target that holds a class, a time and whether that was an event's."
    generator, n = torch.Generator().manual_seed(0), sum(sizes)
    x = torch.randn(n, 1, 6, generator=generator) + torch.randn(n, 2, 6, generator=generator) / 2
    target = torch.stack([torch.arange(n) % 3, torch.rand(n, generator=generator), torch.arange(n) % 4 > 0], 1)
    return DataLoader(TensorDataset(x, target), batch_sampler=[each.tolist() for each in torch.arange(n).split(sizes)])


def encoder(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


def cosines(a, b):
    return F.normalize(a) @ F.normalize(b).T


def diagonal(scores):
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def info_nce(z, target=None):
    return diagonal(cosines(z[:, 0], z[:, 1]) / 0.5)


class Clip(nn.Module):
    "Its temperature is trained."

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, z, target):
        scores = cosines(z[:, 0], z[:, 1]) * self.log_scale.exp()
        return (diagonal(scores) + diagonal(scores.T)) / 2


def batch_hard_triplet(z, target):
    distances, alike = (z[:, None, 0] - z[None, :, 1]).norm(dim=2), target[:, None, 0] == target[:, 0]
    return F.relu((distances * alike).amax(1) - (distances + 100 * alike).amin(1) + 0.2).mean()


def sup_con(z, target):
    z, labels = z.flatten(0, 1), target[:, 0].repeat_interleave(2)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    positive = (labels[:, None] == labels) & ~itself
    log_shares = (cosines(z, z) / 0.5).masked_fill(itself, -1e4).log_softmax(1)
    return -((log_shares * positive).sum(1) / positive.sum(1)).mean()


def barlow_twins(z, target):
    a, b = ((z - z.mean(0)) / z.std(0)).unbind(1)
    errors = (a.T @ b / len(a) - torch.eye(4, device=z.device)).square()
    return 0.9 * errors.trace() + 0.1 * errors.sum()


def vic_reg(z, target):
    covariances = [torch.cov(view.T) for view in z.unbind(1)]
    spread = F.relu(1 - (z.var(0) + 1e-4).sqrt()).mean()
    return F.mse_loss(z[:, 0], z[:, 1]) + spread + sum(each.triu(1).square().sum() for each in covariances)


def cox(z, target):
    latest_first = target[:, 1].argsort(descending=True)
    risk, event = z[latest_first, 0, 0], target[latest_first, 2]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum()


def batch_dice(z, target):
    found = z[:, 0, :3].sigmoid()
    return 1 - (2 * (found * (target > 0.5)).sum() + 1) / (found.sum() + (target > 0.5).sum() + 1)


def rmse(z, target):
    return F.mse_loss(z[:, 0, :3], target).sqrt()


def correlation(z, target):
    return 1 - torch.corrcoef(torch.stack([z[:, 0, 0], target[:, 1]]))[0, 1]


LOSSES = [info_nce, Clip(), batch_hard_triplet, sup_con, barlow_twins, vic_reg, cox, batch_dice, rmse, correlation]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.passage = encoder(), encoder(seed=1)

    def forward(self, x):
        return self.query(x)

    def encode(self, x):
        return self.passage(x)


def twice(model, batch):
    return diagonal(cosines(model(batch[0][:, 0]), model(batch[0][:, 1])))


def by_parts(model, batch):
    return diagonal(cosines(model.query(batch[0][:, 0]), model.encode(batch[0][:, 1])))


def with_negatives(model, batch):
    "The second call has twice the rows, and the third as many as the data say."
    x, target = batch
    candidates = [model(torch.cat([x[:, 1], -x[:, 0]])), model(x[target[:, 0] == 0, 1].flip(1))]
    return diagonal(cosines(model(x[:, 0]), torch.cat(candidates)))


def with_teacher(model, batch):
    "One call has no gradient, one takes another's output, and one is not used."
    with torch.no_grad():
        goal = model(batch[0][:, 1])
    model(batch[0][:, 1])
    return diagonal(cosines(model(F.pad(model(batch[0][:, 0]), (0, 2))), goal))


def with_penalty(model, batch):
    "It takes the gradient of a call's input, as a WGAN does."
    with torch.enable_grad():
        z = model(x := batch[0][:, 0].clone().requires_grad_())
        (slope,) = torch.autograd.grad(z.square().sum(), x, create_graph=True)
    return diagonal(cosines(z, model(batch[0][:, 1]))) + slope.norm()


TASKS = [twice, by_parts, with_negatives, with_teacher]


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, x, target):
        return (z := self.encoder(x)), info_nce(z)


def go(model, data, val=None, **more):
    return quickly(fit, folder(), model, data, val, **SGD | more)


def folder(numbers=itertools.count()):  # noqa: B008
    "The same in every process."
    return Path(sys.argv[1]) / f"loss-{next(numbers)}" if "RANK" in os.environ else tmp()


def of_set(loss_of, data, loss_fn):
    "The mean of the batches' losses by their samples. Cox's is a mean over events."
    counts = [target[:, 2].sum() if loss_fn is cox else len(target) for _, target in data]
    return sum(loss_of(batch) * count for batch, count in zip(data, counts)) / sum(counts)


def is_whole(model, loss_fn=None, task=None, sizes=(11, 10, 5), **split):
    "Assert that the weights, each step's loss and the validation loss are those of a plain loop on whole batches."
    right, own_loss, data = copy.deepcopy(model), copy.deepcopy(loss_fn), batches(*sizes)
    trained = nn.ModuleList([right, *[own_loss] * isinstance(loss_fn, nn.Module)])
    optimizer, losses = torch.optim.SGD(trained.parameters(), SGD["lr"]), []

    def loss_of(batch):
        return task(right, batch) if task else own_loss(right(batch[0]), batch[1])

    for batch in data:
        optimizer.zero_grad()
        losses.append(loss_of(batch))
        losses[-1].backward()
        optimizer.step()
    right.eval()
    losses.append(of_set(loss_of, data, loss_fn))
    with silent():
        run = go(model, data, data, loss_fn=(loss_fn := copy.deepcopy(loss_fn)), task=task, **split)
    same(model.cpu(), right, 1e-5)
    if isinstance(loss_fn, nn.Module):
        same(loss_fn.cpu(), own_loss, 1e-5)
    found = [*run.losses.loss, run.history.val_loss.iloc[-1]]
    torch.testing.assert_close(found, [loss.item() for loss in losses], atol=1e-5, rtol=0)


def resumes(loss_fn, **split):
    "With dropout, and from a model and a loss that are made anew."

    def call(path, **more):
        settings = SGD | split | more | {"loss_fn": copy.deepcopy(loss_fn)}
        return quickly(fit, path, encoder(nn.Dropout(0.2)), batches(11, 10, 5), batches(7), **settings)

    call(path := folder(), stop_at=1)
    same_run(call(path, resume=True), call(folder()))


class Masks(nn.Linear):
    "Its output shows what dropout kept, and so does its gradient."

    def __init__(self):
        super().__init__(1, 64, bias=False)
        nn.init.ones_(self.weight)

    def forward(self, x):
        return F.dropout(super().forward(torch.ones_like(x[:, :1])), 0.5, self.training)


def replays_dropout(atol=1e-6, **split):
    "Assert that the gradient goes through the masks that the loss saw, and that no two rows or calls share one."

    def loss_of(a, b):
        return diagonal(a @ b.T / 64)

    def task(model, batch):
        views = [model(view) for view in batch[0].unbind(1)]
        seen["masks"] = torch.stack(views).detach().cpu()
        return loss_of(*views)

    seen, model, weight = Notes(), Masks(), torch.ones(64, requires_grad=True)
    go(model, batches(11), task=task, **split)
    loss_of(*seen["masks"] * weight).backward()
    assert len(seen["masks"].flatten(0, 1).unique(dim=0)) == 22
    same({"weight": model.weight.cpu().flatten()}, {"weight": 1 - SGD["lr"] * weight.grad}, atol)


def refuses_hidden_loss(**split):
    model, path = Hidden(), folder()
    with raises(ValueError, "inside the model.*loss_fn="):
        fit(path, model, batches(11, 10), None, **SGD | split)
    same(model, Hidden())
    assert not path.exists()


def main():
    for loss_fn in LOSSES:
        is_whole(encoder(), loss_fn)
        resumes(loss_fn)
    for split in [{}, {"micro_bs": 2}, {"strategy": "fsdp"}, {"strategy": "fsdp", "micro_bs": 2}]:
        is_whole(encoder(), Clip(), sizes=(11, 1, 5), **split)  # one process has no sample
        for task in TASKS:
            is_whole(Towers(), task=task, **split)
        replays_dropout(**split)
        refuses_hidden_loss(**split)
    for strategy in ("ddp", "fsdp"):
        is_whole(encoder(nn.BatchNorm1d(8)), task=twice, strategy=strategy)
    for split in ({}, {"micro_bs": 2}):
        is_whole(Towers(), task=with_penalty, **split)
    resumes(info_nce, micro_bs=2)


if __name__ == "__main__":
    main()
