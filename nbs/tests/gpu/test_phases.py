"Several updates a step, on the device."

import numpy as np
import pytest
import torch
from gpu_kit import as_on_cpu
from kit import same, same_run
from phases_kit import d_loss, g_loss, gan, go, wgan

from trainlib import Phases


@pytest.mark.parametrize("task", [gan, wgan])
def test_phases(task):
    exact = as_on_cpu(lambda **how: go(task(), **how), rounding=1e-5)
    options = dict(device="cuda", deterministic=True)
    half = go(task(), **options)
    np.testing.assert_allclose(half.losses.loss[0], exact.losses.loss[0], rtol=1e-2)
    same_run(half, go(task(), path=go(task(), stop_at=7, **options).path.parent, resume=True, **options))


def test_a_nan_in_one_phase_is_not_applied():
    def unlucky(model, batch, state):
        return g_loss(model, batch).loss * (torch.nan if state.step == 2 else 1)

    task = Phases({"d": d_loss, "g": unlucky})
    before, after = (go(task, stop_at=step, val=None, device="cuda", precision="fp32") for step in (2, 3))
    assert after.losses.outcome.tolist() == ["applied", "applied", "not_finite"]
    same(after.model.g, before.model.g, 1e-6)
