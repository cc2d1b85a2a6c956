"What trainlib finds out about a task and its metrics, it finds on the device too."

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_kit import CountWaits, as_on_cpu, fit
from kit import same_run, silent, tensors
from sklearn.metrics import f1_score
from tokens_kit import seeded
from torch import nn

from trainlib import evaluate
from trainlib.metrics import accuracy, whole_set

generator = torch.Generator().manual_seed(0)
RAGGED = [(torch.randn(1 + i * i % 5, 8, generator=generator), i % 3) for i in range(44)]
START = seeded(lambda: nn.Linear(8, 3))


def flatten(samples):
    return torch.cat([x for x, _ in samples]), torch.cat([torch.full((len(x),), y) for x, y in samples])


def f1(preds, target):
    return f1_score(target, preds.argmax(1), average="macro")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_pieces_are_combined_as_the_loss_needs(reduction):
    def call(micro_bs=3, **how):
        options = dict(collate_fn=flatten, loss_fn=lambda p, t: F.cross_entropy(p, t, reduction=reduction))
        return fit(model=copy.deepcopy(START), data=RAGGED, val=RAGGED, micro_bs=micro_bs, **options, **how)

    with silent():
        split = as_on_cpu(call, rounding=1e-5)
        np.testing.assert_allclose(split.losses.loss, call(None, precision="fp32").losses.loss, rtol=5e-3)
        np.testing.assert_allclose(call().losses.loss[0], split.losses.loss[0], rtol=5e-3)


def test_metrics_of_classes_and_of_the_whole_set():
    def shares(preds, target):
        return F.one_hot(target, 3).float().mean(0)

    def call(**how):
        return fit(model=copy.deepcopy(START), loss_fn=F.cross_entropy, metrics=metrics, **how)

    metrics = {"share": shares, "f1": whole_set(f1)}
    assert {"train_share_2", "val_share_2", "val_f1"} < set(as_on_cpu(call, rounding=1e-5).history)
    exact = dict(deterministic=True)
    same_run(call(**exact), call(path=call(stop_at=4, **exact).path.parent, resume=True, **exact))
    expected, metrics = call(**exact).history.val_f1.tolist(), {"f1": f1}
    with silent():
        assert call(**exact).history.val_f1.tolist() == expected
        assert "train_f1" in as_on_cpu(call, rounding=1e-5).history
    same_run(call(**exact), call(path=call(stop_at=4, **exact).path.parent, resume=True, **exact))


def test_a_metric_on_the_host_adds_no_wait():
    far = dict(run_valid_every_iters=10**6, chkpt_every_iters=10**6)
    metrics = {"f1": f1, "item": lambda preds, target: (preds.argmax(1) == target).float().mean().item()}
    fit(val=None, steps=10, metrics=metrics, callbacks=[waits := CountWaits()], **far)
    assert waits.per_step() == (1, 0, [])


def test_validation_noise_goes_by_the_sample():
    def task(model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn_like(batch[0])), batch[1])

    losses = [evaluate(copy.deepcopy(START), tensors(), task=task, half=False, bs=bs)["loss"] for bs in (7, 32)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_one_hot_targets_in_fp16():
    hot = [(x, F.one_hot(y, 3).float()) for x, y in tensors()]
    options = dict(loss_fn=F.cross_entropy, metrics={"acc": accuracy})
    with silent():
        run = fit(model=copy.deepcopy(START), data=hot, val=hot, **options)
    x, y = tensors().tensors
    assert abs(run.history.val_acc.iloc[-1] - (run.model.cpu()(x).argmax(1) == y).float().mean()) < 0.025
