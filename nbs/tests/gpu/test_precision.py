"The default precision on CUDA is not the user's choice, so it must not break their call."

import pytest
import torch
import torch.nn.functional as F
from gpu_kit import CountWaits, fit, in_order, net
from kit import decay_groups, raises, same, same_run, tensors, tmp, warns
from tokens_kit import seeded
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainlib import GradientHealth, Run, evaluate, lr_find
from trainlib.errors import DivergedError


def log(run):
    return (run.path / "log.txt").read_text()


def mlp(outputs=1, *more):
    return seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs), *more))


def test_bf16_weights_train_in_bf16():
    run = fit(None, mlp(3).bfloat16(), loss_fn=F.cross_entropy, stop_at=5).resume()
    assert "in bf16" in log(run) and not run.losses.skipped.any()
    full = fit(None, mlp(3), loss_fn=F.cross_entropy, precision="fp32")
    assert run.history.val_loss.iloc[-1] == pytest.approx(full.history.val_loss.iloc[-1], abs=0.05)
    assert evaluate(run.load(mlp(3).bfloat16()), tensors(30, 1), bs=8, loss_fn=F.cross_entropy)[
        "loss"
    ] == pytest.approx(run.history.val_loss.iloc[-1])
    assert lr_find(mlp(3).bfloat16(), tensors(400), loss_fn=F.cross_entropy, seed=0).lr


@pytest.mark.parametrize("dtype, precision", [(torch.bfloat16, None), (torch.half, None), (torch.bfloat16, "fp16")])
def test_small_updates_of_16_bit_weights_add_up(dtype, precision):
    def call(dtype, **more):
        model = nn.Linear(8, 1, bias=False).to(dtype)
        model.weight.data.fill_(0.5)
        options = dict(lr=1e-4, steps=100, lr_schedule="constant", warmup_steps=0, weight_decay=0, micro_bs=4)
        data = TensorDataset(torch.ones(800, 8))
        return fit(None, model, data, None, task=lambda m, b: 1e-4 * m(b[0]).float().mean(), **options, **more)

    run = call(dtype, precision=precision)
    assert run.model.weight.dtype == dtype and run.model.weight.flatten().tolist() == pytest.approx(
        [0.49] * 8, abs=1e-3
    )
    assert call(dtype, precision=precision, stop_at=45).resume().losses.equals(run.losses)


def test_16_bit_weights_add_no_wait():
    far = dict(run_valid_every_iters=10**6, chkpt_every_iters=10**6)
    fit(None, mlp(3).bfloat16(), val=None, loss_fn=F.cross_entropy, steps=10, callbacks=[waits := CountWaits()], **far)
    assert waits.per_step() == (1, 0, [])


def test_gradients_pass_through_a_frozen_rnn_that_has_no_dropout():
    def task(model, batch):
        return model[1](model[0](batch[0]))[0].float().square().mean()

    def call(dropout):
        model = seeded(lambda: nn.ModuleList([nn.Linear(8, 4), nn.RNN(4, 4, 2, dropout=dropout)]))
        return fit(None, model, task=task, freeze="1", steps=4, precision="fp32").model

    same(model := call(0.5), call(0.0), atol=1e-4)
    assert model[1].dropout == 0.5 and model[1].training


def test_a_frozen_bf16_base_trains_in_bf16_unless_its_run_began_in_fp16():
    def adapted():
        model = mlp(3)
        model[0].bfloat16().requires_grad_(False)
        return model

    assert "in bf16" in log(fit(None, adapted(), loss_fn=F.cross_entropy))
    fit(path := tmp(), adapted(), loss_fn=F.cross_entropy, precision="fp16", stop_at=5)
    assert "in bf16" not in log(fit(path, adapted(), loss_fn=F.cross_entropy, resume=True))


def test_complex_weights_train_in_fp32():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8, dtype=torch.complex64))

        def forward(self, x, y):
            return (self.weight * x).abs().mean()

    run = fit(None, Spectral())
    assert "in fp32" in log(run) and not run.losses.skipped.any()


def yes_or_no(n=100):
    x = tensors(n).tensors[0]
    return TensorDataset(x, (x[:, :1] > 0).float())


def bce_in_forward(model, batch):
    return F.binary_cross_entropy(model[:-1](batch[0]).sigmoid().view(-1), batch[1].view(-1))


@pytest.mark.parametrize("loss", [{"loss_fn": nn.BCELoss()}, {"task": bce_in_forward}])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_binary_cross_entropy(loss, precision):
    def call(**more):
        return fit(None, mlp(1, nn.Sigmoid()), yes_or_no(), None, deterministic=True, **loss, **more)

    run, full = call(precision=precision), call(precision="fp32")
    assert f"in {precision or 'fp16'}" in log(run)
    assert 0 < abs(run.history.train_loss.iloc[-1] - full.history.train_loss.iloc[-1]) < 0.05
    same_run(call(precision=precision, stop_at=7).resume(), run)


def test_binary_cross_entropy_that_begins_after_the_trial():
    def task(model, batch, state):
        return bce_in_forward(model, batch) if state.step >= 3 else F.mse_loss(model(batch[0]), batch[1])

    def call(**more):
        return fit(None, mlp(1, nn.Sigmoid()), yes_or_no(), None, task=task, deterministic=True, **more)

    run = call()
    assert run.status == "finished"
    same_run(call(stop_at=7).resume(), run)


def test_a_confident_sigmoid_is_not_rounded_to_one():
    model, data = mlp(1, nn.Sigmoid()), TensorDataset(torch.zeros(4, 8), torch.zeros(4, 1))
    model[2].weight.data.zero_()
    model[2].bias.data.fill_(10)
    assert evaluate(model, data, loss_fn=nn.BCELoss())["loss"] == pytest.approx(10, abs=0.01)


def test_large_targets_lower_the_scale_as_a_hand_loop_does():
    x = tensors(512).tensors[0]
    loader = DataLoader(TensorDataset(x, 200_000 + 1000 * x[:, :1]), 8)
    model, scaler, applied = mlp().cuda(), torch.amp.GradScaler(), []
    optimizer = torch.optim.AdamW(decay_groups(model), 1e-4, (0.9, 0.95), weight_decay=0.1)
    for inputs, target in loader:
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.mse_loss(model(inputs.cuda()), target.cuda())
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        applied.append(scaler.get_scale() >= scale)
    options = dict(loss_fn=F.mse_loss, epochs=1, lr=1e-4, lr_schedule="constant", warmup_steps=0)
    run = fit(None, mlp(), loader, None, **options)
    assert scaler.get_scale() < 1 and sum(applied) > 40
    assert run.losses.outcome.tolist() == ["applied" if yes else "overflow" for yes in applied]


def test_fp16_is_named_when_it_is_the_cause():
    x, y = tensors().tensors
    data = TensorDataset(x + 100_000, y)
    with raises(DivergedError, 'finite in fp32.*precision="bf16"'):
        fit(path := tmp(), mlp(3), data, loss_fn=F.cross_entropy)
    assert 'precision="bf16"' in next(line for line in log(Run(path)).splitlines() if "Skipped step 1" in line)
    with warns('fp16.*precision="bf16"'):
        evaluate(mlp(3), data, loss_fn=F.cross_entropy)
    assert fit(None, mlp(3), data, loss_fn=F.cross_entropy, precision="bf16").status == "finished"


def test_fp16_is_not_blamed_for_a_nan_in_the_data():
    with pytest.raises(DivergedError) as raised:
        fit(path := tmp(), net(), in_order(*range(4, 31)), epochs=1)
    assert "precision" not in str(raised.value) + log(Run(path))


def test_overflows_are_not_unhealthy_gradients():
    options = dict(task=lambda model, batch: model(*batch)[1] * 100, callbacks=[GradientHealth(high=1e6)])
    run = fit(None, net(), **options, stop_at=3).resume()
    assert run.losses.outcome[:2].eq("overflow").all() and "not finite" not in log(run)
    assert run.gradients.groupby("epoch").steps.max().sum() == (~run.losses.skipped).sum()
    run = fit(None, net(), in_order(12, 13, 20, 21), **options, epochs=1)
    assert "not finite in every layer" in log(run)
