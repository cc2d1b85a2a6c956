"A loss that compares samples, in pieces."

import pytest
from gpu_kit import no_tf32
from losses_kit import LOSSES, Clip, Towers, encoder, is_whole, replays_dropout, resumes, twice

ON_DEVICE = dict(device="cuda", dl_workers=0, micro_bs=4)


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_loss_is_the_whole_batch_s(loss_fn):
    with no_tf32():
        is_whole(encoder(), loss_fn, precision="fp32", **ON_DEVICE)


def test_two_calls():
    with no_tf32():
        is_whole(Towers(), task=twice, precision="fp32", **ON_DEVICE)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_dropout_is_replayed(precision):
    replays_dropout(atol=1e-6 if precision == "fp32" else 2e-4, precision=precision, **ON_DEVICE)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resume(precision):
    resumes(Clip(), precision=precision, deterministic=True, **ON_DEVICE)
