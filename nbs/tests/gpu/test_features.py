"Every task and callback, resuming, bad steps and the tools: in fp32 as on the CPU, and in fp16 too."

import math
import random
from functools import partial

import batches_kit
import combinations_kit
import lengths_kit
import numpy as np
import pytest
import spikes_kit
import torch
import torch.nn.functional as F
import torchmetrics
from gpu_kit import SIMULATED, as_on_cpu, fit, in_order, net, no_tf32
from kit import At, Augmented, quickly, raises, same, same_run, tensors, tmp, weights
from steering_kit import based, same_course
from tokens_kit import FEATURES, Attending, Heads, Lm, compounds, seeded, sequences, speeches
from torch import nn
from torch.utils.data import TensorDataset

import trainlib
from trainlib import CompoundTokens, NextToken, Output, Packed, Padded, evaluate, lr_find, predict
from trainlib.metrics import accuracy, dice


def masked(model, batch):
    tokens, mask = batch
    counted = mask[:, 1:].float()
    losses = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")
    return Output((losses * counted).sum() / counted.sum(), weight=counted.sum())


def in_parts(model, batch):
    output = masked(model, batch)
    return Output({"tokens": output.loss, "size": model(batch[0]).square().mean()}, weight={"tokens": output.weight})


def partly_labelled():
    "Whole pieces of some steps have no label."
    x, y = tensors().tensors
    return TensorDataset(x, y.masked_fill(torch.arange(100) % 3 > 0, -100))


def pictures():
    x = torch.randn(24, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, (x > 0).float())


def plain():
    return seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))


def small_unet():
    return seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 2, 2), nn.Tanh(), nn.ConvTranspose2d(4, 1, 2, 2)))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = dict(vocab_size=12, n_positions=9, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = seeded(lambda: GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)))
    model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)  # the keys' bias has a gradient of rounding noise
    return model


def labelled_tokens():
    return [{"input_ids": ids, "labels": ids.masked_fill(~mask, -100)} for ids, mask in sequences()]


TASKS = {
    "own loss": lambda: (net(), Augmented(96), {"metrics": {"acc": accuracy}}),
    "loss_fn": lambda: (plain(), partly_labelled(), {"loss_fn": nn.CrossEntropyLoss(label_smoothing=0.1)}),
    "class weights": lambda: (plain(), tensors(), {"loss_fn": nn.CrossEntropyLoss(torch.tensor([1.0, 0, 3]))}),
    "masked": lambda: (Lm(), sequences(), {"task": masked}),
    "parts": lambda: (Lm(), sequences(), {"task": in_parts}),
    "NextToken": lambda: (Lm(), sequences(), {"task": NextToken(0.1, groups={"low": range(5)})}),
    "CompoundTokens": lambda: (Heads(), compounds(), {"task": CompoundTokens(list(FEATURES), pad=0)}),
    "Padded": lambda: (small_unet(), pictures(), {"task": Padded(2, nn.BCEWithLogitsLoss()), "metrics": {"d": dice}}),
    "Hugging Face": lambda: (gpt2(), labelled_tokens(), {}),
    "Packed": lambda: (gpt2(), Packed(speeches(60), 9), {}),
    "Packed, with a mask": lambda: (Attending(), Packed(speeches(60), 9), {"task": NextToken()}),
}


@pytest.mark.parametrize("micro_bs", [None, 2])
@pytest.mark.parametrize("name", TASKS)
def test_task(name, micro_bs):
    def call(**more):
        model, data, settings = TASKS[name]()
        return fit(None, model, data, data, lr=0.005, micro_bs=micro_bs, **settings, **more)

    attends = name.startswith(("Hugging Face", "Packed"))  # attention has a kernel for each device
    full = as_on_cpu(call, rounding=1e-6 if attends else 0)
    half = call()
    assert "not_finite" not in {*half.losses.outcome, *full.losses.outcome}
    assert 0 < abs(half.history.val_loss.iloc[-1] - full.history.val_loss.iloc[-1]) < 0.1


@pytest.mark.parametrize("side", ["packed", "left"])
def test_padding_is_not_seen(side):
    ids, mask = sequences().tensors
    data = Packed(speeches(60), 9) if side == "packed" else TensorDataset(ids.flip(1), mask.flip(1))
    as_on_cpu(lambda **more: fit(None, Lm(), data, data, task=NextToken(), lr=0.005, micro_bs=2, **more))


@pytest.mark.parametrize("name", ["tokens", "kept", "blend"])
def test_own_batches(name):
    def call(**more):
        make = batches_kit.CASES[name]
        options = dict(collate_fn=batches_kit.pad, micro_bs=6, epochs=1, run_valid_every_iters=1000)
        options["bs"] = 16 if name == "tokens" else 8
        return quickly(fit, None, batches_kit.Bag(), make(), make(), **options, **more)

    run = as_on_cpu(call)
    found = trainlib.predict(run.model, batches_kit.CASES[name](), collate_fn=batches_kit.pad, precision="fp32")
    expected = run.model.cpu()(*batches_kit.pad(batches_kit.texts()))[0]
    torch.testing.assert_close(found.preds, expected, atol=2e-3, rtol=0)
    same_run(quickly(call(stop_at=5, deterministic=True).resume), call(deterministic=True))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_callbacks(precision):
    def call(**more):
        callbacks = [trainlib.EMA(0.9), trainlib.EarlyStopping(2, min_delta=1, restore_best=True)]
        callbacks += [trainlib.Generate(new_tokens=3, temperature=0), trainlib.WorstCases(2), trainlib.GradientHealth()]
        callbacks += [trainlib.TensorBoard(every=2), trainlib.Notify(lambda status, _: heard.append(status))]
        return fit(
            None, Lm(), sequences(), sequences(12, seed=1), task=NextToken(), epochs=9, callbacks=callbacks, **more
        )

    heard = []
    run = as_on_cpu(call) if precision == "fp32" else call()
    assert heard[-1] == run.status == "early_stopped" and "failed" not in (run.path / "log.txt").read_text()
    assert len(run.cases) == 12 and len(run.gradients) and "continuation 1" in run.report()._repr_html_()
    assert weights(run, "ema") and list(run.path.glob("tensorboard/events*"))


def test_wandb(monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = fit(callbacks=[trainlib.WandB("test", every=5)])
    assert list(run.path.rglob("*.wandb")) and "failed" not in (run.path / "log.txt").read_text()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_resume(precision):
    def call(path, **more):
        metrics = {"acc": accuracy, "f1": torchmetrics.F1Score("multiclass", num_classes=3)}
        options = dict(metrics=metrics, callbacks=[trainlib.EMA(0.9)], precision=precision, deterministic=True)
        return fit(path, data=Augmented(), **options, **more)

    call(path := tmp(), stop_at=7)
    same_run(call(path, resume=True, dl_workers=2, stop_at=17).resume(), call(tmp()))


@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_resume_on_another_device(first, then, optimizer):
    call = partial(fit, optimizer=optimizer, precision="fp32")
    with no_tf32():
        call(path := tmp(), net(), device=first, stop_at=7)
        moved = call(path, net(), device=then, resume=True)
    assert f"not to the bit. device: {first} in the run" in (moved.path / "log.txt").read_text()
    whole = call(None, net(), device="cpu")
    same(*(weights(run) for run in (moved, whole)), atol=0.05 if optimizer is torch.optim.AdamW else 2e-3)


@pytest.mark.parametrize("poisoned", [(23, 24), (1, 2), (10, 11, 30), (13, 14, 15), (9, 10, 11, 12)])
def test_nan_batches(poisoned):
    run = as_on_cpu(lambda **more: fit(None, net(), in_order(*poisoned), epochs=1, **more))
    assert run.losses.step[run.losses.skipped].tolist() == list(poisoned)
    bundle = torch.load(run.crashes[0], weights_only=True)
    before = fit(None, net(), in_order(), epochs=1, precision="fp32", stop_at=poisoned[0] - 1 or None)
    if poisoned[0] > 1:
        same(bundle["model"], weights(before), atol=0 if SIMULATED else 0.02)
    finding = run.replay(run.model)
    assert (finding.module, finding.bad_input) == ("body.0", True)


@pytest.mark.parametrize("step", [10, 14, 30])
def test_rollback_of_broken_weights(step):
    def call(**more):
        def damage(state):
            if not done:
                done.append(state.model.head.weight.data.fill_(math.inf))

        done = []
        return fit(None, net(), in_order(), epochs=1, callbacks=[At(step, damage)], **more)

    run = as_on_cpu(call)
    assert run.losses.step[run.losses.skipped].tolist() == [step] and "1 rollback" in repr(run)


def test_exception_in_a_step():
    def task(model, batch):
        if model.training and batch[0].isnan().any():
            raise KeyError("a bad batch")
        return model(*batch)

    call = partial(fit, data=in_order(5, 6), task=task, epochs=1)
    run = as_on_cpu(lambda **more: call(model=net(), on_error="skip", **more))
    assert run.losses.step[run.losses.outcome == "error"].tolist() == [5, 6]
    with raises(KeyError, "step 5"):
        call(path := tmp())
    assert trainlib.Run(path).step == 4


def test_a_callback_records_steers_and_fails():
    class Busy(trainlib.Callback):
        def __init__(self, fails=False):
            self.fails = fails

        def on_step(self, state):
            if self.fails and state.step == 7:
                raise KeyError("a typo")
            state.optimizer.param_groups[0]["peak_lr"] *= 0.99

        def on_validation(self, state):
            state.record(size_loss=state.model.head.weight.norm())

    def call(path=None, fails=False, **more):
        return fit(path, net(), callbacks=[Busy(fails), trainlib.EMA(0.9)], monitor="size_loss", **more)

    as_on_cpu(call)
    with raises(KeyError):
        call(path := tmp(), fails=True, deterministic=True)
    assert trainlib.Run(path).step == 7
    same_run(call(path, resume=True, deterministic=True), call(deterministic=True))


def test_parameters_of_the_loss_and_a_rate_from_a_callback():
    class Tempered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = torch.nn.Parameter(torch.ones(()))

        def forward(self, model, batch):
            return trainlib.Output(torch.nn.functional.cross_entropy(model(*batch)[0] * self.heat, batch[1]))

    class Slower(trainlib.Callback):
        def on_step(self, state):
            state.optimizer.param_groups[0]["lr"] = 0.02 / state.step

    def call(**more):
        run = fit(None, net(), task=(task := Tempered()), callbacks=[Slower()], clip_gradient_norm=0.5, **more)
        assert task.heat.item() != 1
        return run

    as_on_cpu(call, rounding=1e-5)  # the host takes the norm for clipping in float64
    same_run(call(deterministic=True, stop_at=7).resume(), call(deterministic=True))


def test_a_schedule_free_optimizer():
    call = partial(fit, optimizer=pytest.importorskip("schedulefree").AdamWScheduleFree, lr_schedule="constant")
    as_on_cpu(lambda **more: call(None, net(), **more), rounding=1e-5)
    same_run(call(deterministic=True, stop_at=7).resume(), call(deterministic=True))


def test_lr_find():
    model = net()
    with no_tf32():
        cpu, gpu = (lr_find(model, tensors(400), device=device, half=False, seed=0) for device in ("cpu", "cuda"))
    half = lr_find(model, tensors(400), seed=0)
    np.testing.assert_allclose(gpu.losses[:60], cpu.losses[:60], atol=1e-6 if SIMULATED else 1e-3)
    assert cpu.lr / 3 < half.lr < cpu.lr * 3 and cpu.lr / 3 < gpu.lr < cpu.lr * 3
    same(model, net())


def test_evaluate():
    cpu, gpu = (evaluate(net(), tensors(), device=device, metrics={"acc": accuracy}) for device in ("cpu", None))
    assert gpu == pytest.approx(cpu, abs=0.02) and gpu != cpu


def test_arrays_and_predictions():
    x, y = tensors().tensors
    schedule = {"torch": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)}
    run = as_on_cpu(lambda **more: fit(None, net(), (x.double().numpy(), y.numpy()), lr_schedule=schedule, **more))
    preds, target = predict(run.model, (x, y))
    torch.testing.assert_close((preds, target), (run.load(net()).eval()(x, y)[0].detach(), y), atol=0.02, rtol=0)
    same(
        pytest.importorskip("safetensors.torch").load_file(run.export(tmp(), "last") / "model.safetensors"),
        weights(run),
    )


def test_lengths():
    call = partial(quickly, lengths_kit.fit, longest=2000, dl_workers=0)
    with no_tf32():
        cut, padded = (call(device="cuda", precision="fp32", lengths=f) for f in (lengths_kit.length, None))
    same(weights(cut), weights(padded), atol=1e-4)
    assert len(padded.model.shapes) < len(cut.model.shapes) < len(call().model.shapes)
    same_run(call(device="cuda", deterministic=True, stop_at=3).resume(), call(device="cuda", deterministic=True))


@pytest.mark.parametrize("seed", range(combinations_kit.DRAWS))
def test_features_at_random(seed):
    options = dict(device="cuda", deterministic=True, dl_workers=0)
    if combinations_kit.check_resumes(seed, **options) and SIMULATED:
        choice = combinations_kit.choose(random.Random(seed))
        rounding = 1e-5 if choice["clip_gradient_norm"] else 0  # the host takes the norm in float64
        as_on_cpu(lambda **more: combinations_kit.go(choice, tmp(), net(), dl_workers=0, **more), rounding)


@pytest.mark.real
def test_profile():
    table = trainlib.profile(net(), tensors())
    assert table.device_ms.sum() > 0


@pytest.mark.real
@pytest.mark.parametrize("how, micro_bs", [(True, None), ("reduce-overhead", None), ("reduce-overhead", 4)])
def test_compile(how, micro_bs):
    eager, compiled = (fit(None, net(), compile=each, micro_bs=micro_bs, epochs=1) for each in (False, how))
    assert abs(eager.history.val_loss.iloc[-1] - compiled.history.val_loss.iloc[-1]) < 0.05


def test_cuda_graphs_leave_the_step_as_it_is():
    with torch.compiler.set_stance("force_eager"):
        run = fit(None, net(), compile="reduce-overhead", micro_bs=4, steps=4, deterministic=True)
    same_run(run, fit(None, net(), micro_bs=4, steps=4, deterministic=True))


def test_steering_and_a_fork_with_frozen_weights():
    "The loss is read a step late here, and the frozen weights are compared on the host."
    options = dict(epochs=1, save="trainable", deterministic=True, chkpt_every_iters=80)
    scripted = fit(
        model=based(), callbacks=[At(7, lambda state: state.set(lr=0.005, clip_gradient_norm=0.1))], **options
    )
    made = fit(model=based(), **options).fork(7, lr=0.005, clip_gradient_norm=0.1, model=based(1))
    same_course(made, scripted)
    same(made.load(based(2)), {name: value.cpu() for name, value in scripted.model.state_dict().items()})


def test_spike_guard():
    "A step's loss arrives late, and the guard still passes over the same steps, also after a stop at its verdict."
    options = dict(dl_workers=0, deterministic=True)
    whole = as_on_cpu(partial(spikes_kit.guarded, **options))
    assert spikes_kit.skipped(whole) == spikes_kit.SKIPPED
    same_run(spikes_kit.guarded(device="cuda", precision="fp32", stop_at=68, **options).resume(), whole)


def test_a_run_at_a_url_goes_on_from_an_empty_disk(monkeypatch):
    url, options = f"memory://{tmp()}", dict(epochs=1, deterministic=True)
    for stop_at in (5, None):
        monkeypatch.setenv("TRAINLIB_CACHE", str(tmp()))
        run = fit(url, net(), stop_at=stop_at, resume=True, **options)
    assert "Resumed at step 5" in (run.path / "log.txt").read_text()
    same_run(run, fit(None, net(), **options))


class Carrying(nn.Linear):
    "A tensor and a generator on the device, in plain attributes."

    carried = noise = None

    def forward(self, x, y):
        self.noise = self.noise or torch.Generator("cpu" if SIMULATED else x.device).manual_seed(0)
        noise = torch.rand(4, generator=self.noise, device=self.noise.device).to(x.device)
        logits = super().forward(x) + noise + (0 if self.carried is None else self.carried / 2)
        self.carried = logits.detach().mean(0)
        return logits, F.cross_entropy(logits, y)


def test_plain_attributes_resume_on_the_device():
    def model():
        torch.manual_seed(0)
        return Carrying(tensors()[0][0].numel(), 4)

    stopped = fit(None, model(), stop_at=5)
    resumed = fit(stopped.path.parent, model(), resume=True)
    same(resumed.model, fit(None, model()).model, atol=1e-6)
    assert resumed.model.carried.device == resumed.model.weight.device


def test_a_found_rate_leaves_no_trace():
    options = dict(steps=70, run_valid_every_iters=10**6)
    as_on_cpu(partial(fit, lr=None, **options))
    found = fit(lr=None, **options)
    same_run(found, fit(lr=found.settings["lr"], **options))
