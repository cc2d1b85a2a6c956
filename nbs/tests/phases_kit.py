"Small adversarial models, for the tests of `Phases` on every device."

import torch
import torch.nn.functional as F
from kit import fit, undrawn
from torch import nn
from torch.utils.data import DataLoader

from trainlib import Output, Phases

_generator = torch.Generator().manual_seed(0)
# A real sample, the generator's noise and a point between the two: a plain loop then needs no seeds.
DATA = [(torch.randn(4, generator=_generator) + 2, torch.randn(3, generator=_generator), i % 5 / 4) for i in range(48)]


def pair(norm=nn.Identity):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        g = nn.Sequential(nn.Linear(3, 8), norm(8), nn.Tanh(), nn.Linear(8, 4))
        return nn.ModuleDict({"g": g, "d": nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))})


def d_loss(model, batch):
    return F.softplus(-model.d(batch[0])).mean() + F.softplus(model.d(model.g(batch[1]))).mean()


def g_loss(model, batch):
    fake = model.g(batch[1])
    return Output(F.softplus(-model.d(fake)).mean(), fake, batch[0])


def critic_loss(model, batch):
    real, fake = batch[0], model.g(batch[1]).detach().float()
    between = real.lerp(fake, batch[2].float()[:, None]).requires_grad_()
    (slope,) = torch.autograd.grad(model.d(between).sum(), between, create_graph=True)
    return Output({"gap": (model.d(fake) - model.d(real)).mean(), "penalty": (slope.norm(dim=1) - 1).square().mean()})


def gan():
    return Phases({"d": d_loss, "g": g_loss})


def wgan():
    return Phases({"d": critic_loss, "g": g_loss}, every={"g": 5})


@undrawn
def go(task, model=None, data=DATA, **settings):
    defaults = dict(val=DATA[:16], lr=0.01, lr_schedule="constant", warmup_steps=0, weight_decay=0, epochs=3)
    return fit(model=model or pair(), data=DataLoader(data, 8), task=task, **defaults | settings)
