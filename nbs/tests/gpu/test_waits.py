"In each step the host waits once, for the result of the step before, while this step's work is still queued."

from functools import partial

import pytest
import torch
from gpu_kit import CountWaits, as_on_cpu, fit, in_order, net
from kit import At, by_rank, muon_and_adamw, same, same_run, tensors, weights
from test_features import TASKS, plain
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from trainlib import EMA, GradientHealth
from trainlib.metrics import accuracy


def waits(model=None, data=None, callbacks=(), **settings):
    counter = CountWaits()
    far = dict(run_valid_every_iters=10**6, chkpt_every_iters=10**6)
    data = list(data or tensors()) * 3  # so that no epoch ends meanwhile
    fit(None, model, data, None, steps=10, callbacks=[*callbacks, counter], **far, **settings)
    return counter.per_step()


ONLY_FOR_THE_STEP_BEFORE = (1, 0, [])


def test_the_count_sees_a_wait():
    assert waits(callbacks=[At(5, lambda state: state.model.head.bias.sum().item())])[:2] == (1, 0.2)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_default(precision):
    options = dict(clip_gradient_norm=1.0, metrics={"acc": accuracy}, callbacks=[EMA(), GradientHealth()])
    assert waits(precision=precision, **options) == ONLY_FOR_THE_STEP_BEFORE


@pytest.mark.parametrize("micro_bs", [None, 2])
@pytest.mark.parametrize("name", ["own loss", "loss_fn", "class weights", "NextToken", "CompoundTokens", "Padded"])
def test_tasks(name, micro_bs):
    model, data, settings = TASKS[name]()
    assert waits(model, data, micro_bs=micro_bs, **settings) == ONLY_FOR_THE_STEP_BEFORE


FUSABLE = [AdamW, Adam, partial(Adam, amsgrad=True), SGD, partial(SGD, momentum=0.9, nesterov=True)]


@pytest.mark.parametrize("optimizer", [*FUSABLE, partial(SGD, momentum=0.9, fused=True)])
def test_optimizers_with_a_fused_form(optimizer):
    assert waits(optimizer=optimizer) == ONLY_FOR_THE_STEP_BEFORE


@pytest.mark.parametrize("optimizer", [RMSprop, partial(AdamW, fused=False), partial(SGD, momentum=0.9, dampening=0.5)])
def test_other_optimizers_wait_once_for_their_own_step(optimizer):
    assert sum(waits(optimizer=optimizer)[:2]) == 1


@pytest.mark.parametrize("optimizer", [*FUSABLE, partial(SGD, momentum=0.9, dampening=0.5), RMSprop])
@pytest.mark.parametrize("poisoned", [(), (0, 8)])
def test_optimizers_give_the_cpus_weights(optimizer, poisoned):
    "Also when the first steps are skipped, as they often are in fp16, and a fused SGD has no momentum yet."
    data = tensors()
    data.tensors[0][list(poisoned)] = torch.nan
    loader = torch.utils.data.DataLoader(data, 8)
    options = dict(loss_fn=nn.CrossEntropyLoss(), optimizer=optimizer, epochs=1)
    as_on_cpu(lambda **more: fit(None, plain(), loader, **options, **more), rounding=1e-5)


def test_a_fused_optimizer_resumes_to_the_bit():
    call = partial(fit, optimizer=partial(SGD, momentum=0.9), deterministic=True)
    same(weights(call(None, net(), stop_at=9).resume()), weights(call(None, net())))


def two_fusable(groups):
    matrices, rest = by_rank(groups)
    return [SGD(matrices, momentum=0.9), AdamW(rest)]


@pytest.mark.parametrize("optimizer", [two_fusable, muon_and_adamw])
def test_a_list_of_optimizers(optimizer):
    assert sum(waits(optimizer=optimizer)[:2]) == 1

    def call(**more):
        return fit(None, net(), in_order(1, 7), epochs=1, optimizer=optimizer, clip_gradient_norm=0.5, **more)

    as_on_cpu(call, rounding=1e-3 if optimizer is muon_and_adamw else 1e-5)  # Muon rounds to bf16
    same_run(call(deterministic=True, stop_at=9).resume(), call(deterministic=True))


def test_muon():
    assert waits(optimizer="muon") == ONLY_FOR_THE_STEP_BEFORE

    def call(**more):
        return fit(None, net(), in_order(1, 7), epochs=1, optimizer="muon", clip_gradient_norm=0.5, **more)

    exact = as_on_cpu(call, rounding=1e-4)
    half = call(deterministic=True)  # in fp16, with Muon's products in bf16
    assert abs(half.history.val_loss.iloc[-1] - exact.history.val_loss.iloc[-1]) < 0.05
    same_run(call(deterministic=True, stop_at=9).resume(), half)


@pytest.mark.real
def test_sparse_gradients_are_not_fused():
    class Lookup(nn.Linear):
        def forward(self, ids):
            return nn.functional.embedding(ids, self.weight, sparse=True).square().mean()

    run = fit(None, Lookup(4, 9, bias=False), torch.arange(9), None, optimizer=SGD, weight_decay=0, precision="fp32")
    assert run.status == "finished" and not run.losses.skipped.any()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(1, 8, 2, dropout=0.3, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.head(self.lstm(x[..., None])[0][:, -1]), y)


@pytest.mark.real
def test_lstm_dropout():
    assert waits(Recurrent()) == ONLY_FOR_THE_STEP_BEFORE
    same(fit(None, Recurrent()).model, fit(None, Recurrent()).model, atol=1e-5)
    exact = partial(fit, deterministic=True)
    same(exact(None, Recurrent(), stop_at=7).resume().load(Recurrent()), exact(None, Recurrent()).model.cpu())
