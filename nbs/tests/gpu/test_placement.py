"What works on a CPU because everything is on one device, and torch's flags."

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu_kit import as_on_cpu, fit
from kit import At, Net, tensors
from sklearn.metrics import mean_absolute_error
from test_features import pictures, plain, small_unet
from tokens_kit import seeded
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from trainlib import Output, Padded


def test_a_metric_that_needs_numpy():
    metrics = {"mae": lambda preds, target: mean_absolute_error(target, preds[:, 0])}
    run = as_on_cpu(lambda **more: fit(None, plain(), loss_fn=F.cross_entropy, metrics=metrics, **more))
    assert run.history.val_mae.notna().all()


def test_a_packed_sequence():
    class Pooled(nn.Linear):
        def forward(self, packed, y):
            assert packed.batch_sizes.is_cpu and packed.data.device == y.device
            padded, _ = pad_packed_sequence(packed, batch_first=True)
            return F.cross_entropy(super().forward(padded.sum(1)), y)

    def collate(samples):
        return pack_sequence([x for x, _ in samples], enforce_sorted=False), torch.stack([y for _, y in samples])

    data = [(x.view(4, 2)[: 1 + i % 4], y) for i, (x, y) in enumerate(tensors())]
    as_on_cpu(lambda **more: fit(None, seeded(lambda: Pooled(2, 3)), data, data, collate_fn=collate, **more))


@pytest.mark.parametrize("micro_bs", [None, 3])
@pytest.mark.parametrize("on_host", ["weight", "loss"])
def test_an_output_on_the_host(on_host, micro_bs):
    def task(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return Output(loss.cpu() if on_host == "loss" else loss, weight=torch.tensor(len(batch[1])))

    call = partial(fit, task=task, micro_bs=micro_bs)
    full, half = as_on_cpu(lambda **more: call(None, plain(), **more)), call(None, plain())
    assert half.history.val_loss.iloc[-1] == pytest.approx(full.history.val_loss.iloc[-1], abs=0.05)


def test_tensors_in_a_partial():
    loss_fn = partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 3]))
    as_on_cpu(lambda **more: fit(None, plain(), loss_fn=loss_fn, micro_bs=3, **more))
    task = Padded(2, partial(F.binary_cross_entropy_with_logits, pos_weight=torch.ones(1)))
    as_on_cpu(lambda **more: fit(None, small_unet(), pictures(), None, task=task, **more))
    assert loss_fn.keywords["weight"].is_cpu


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_keeps_its_layout(workers):
    def collate(samples):
        return torch.stack(samples).contiguous(memory_format=torch.channels_last), torch.ones(1).expand(len(samples))

    def task(model, batch):
        assert batch[0].is_contiguous(memory_format=torch.channels_last) and batch[1].sum() == 8
        return model(batch[0]).square().mean()

    data = list(torch.randn(16, 3, 5, 5))
    run = fit(None, nn.Conv2d(3, 2, 3), data, None, task=task, collate_fn=collate, dl_workers=workers)
    assert run.status == "finished"


def autotuning(widths):
    "Whether cuDNN's autotuning is on in each step of a run whose batches have those widths."

    def task(model, batch):
        seen.append(torch.backends.cudnn.benchmark)
        return model(batch).square().mean()

    seen, data = [], [torch.ones(1, width) for width in widths]
    fit(None, nn.Conv1d(1, 1, 3), data, None, task=task, bs=1, epochs=1)
    return seen[-len(widths) :]


def test_autotuning_ends_when_shapes_keep_changing():
    assert all(autotuning([10] * 19 + [11]))
    assert sum(autotuning(range(10, 30))) <= 4
    assert not torch.backends.cudnn.benchmark
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert all(autotuning(range(10, 16)))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs fp32_precision")
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul])
def test_a_choice_of_ieee_stands(owner):
    matmul, seen = torch.backends.cuda.matmul, []
    call = partial(fit, callbacks=[At(1, lambda state: seen.append(matmul.fp32_precision))], steps=2)
    call()
    owner.fp32_precision = "ieee"
    try:
        call()
        assert matmul.fp32_precision == "ieee"
    finally:
        owner.fp32_precision = "none"
    assert seen == ["tf32", "ieee"] and matmul.fp32_precision == "none"


def test_the_kernel_is_left_as_it_was():
    def state():
        flags = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
        return flags, dict(os.environ), torch.cuda.get_rng_state().tolist()

    model, before = Net(), state()
    fit(None, model, deterministic=True)
    fit(None, model)
    assert state() == before
