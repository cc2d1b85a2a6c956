"Tables, pictures that thaw a backbone, preferences and generated text."

import pytest
import torch.nn.functional as F
from chats_kit import adapted, llama, pairs, usual
from gpu_kit import as_on_cpu, fit
from jobs_kit import cnn, colours, customers, mlp
from kit import same_run

from trainlib import DPO, Chats, Images, Table
from trainlib.metrics import generated, mae


def test_a_quantity_comes_back_in_its_units():
    frame = customers(60)
    table = Table(frame, "spent")

    def call(**more):
        return fit(None, mlp(table.n_inputs, 1), table, 0.2, loss_fn=F.mse_loss, metrics=[mae], **more)

    run = as_on_cpu(call, rounding=1e-3)
    assert abs(run.predict(mlp(table.n_inputs, 1), frame, quiet=True).preds.mean() - frame.spent.mean()) < 50


def test_a_backbone_thaws_in_fp16():
    pets = Images(colours(), 8)

    def call(**more):
        options = dict(loss_fn=F.cross_entropy, freeze={"backbone": 1}, dl_workers=0, deterministic=True)
        return fit(None, cnn(), pets, 0.2, **options, **more)

    whole, part = call(), call(stop_at=3)
    assert part.model.backbone[0].weight.cpu().equal(cnn().backbone[0].weight)
    same_run(part.resume(), whole)
    assert not whole.model.backbone[0].weight.cpu().equal(cnn().backbone[0].weight)


@pytest.mark.parametrize("make", [llama, adapted])
def test_preferences_and_generated_text(make):
    data = Chats(pairs(10), usual())

    def call(**more):
        options = dict(task=DPO(), lr=1e-3, bs=4, epochs=1, metrics=[generated("wer", usual(), max_new_tokens=2)])
        return fit(None, make(), data, 0.2, dl_workers=0, **options, **more)

    exact = call(device="cpu")
    for precision in ("fp32", "fp16"):
        assert abs(call(precision=precision).history.val_loss.iloc[-1] - exact.history.val_loss.iloc[-1]) < 0.01
