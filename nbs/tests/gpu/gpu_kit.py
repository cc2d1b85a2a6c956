"What the tests of the GPU suite share."

import contextlib
import math
import warnings
from unittest import mock

import kit
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainlib import Callback

SIMULATED = torch.cuda.get_device_name() == "simulated"


def fit(*args, **settings):
    "`kit.fit` on the device that `train()` chooses, and with workers only where a test asks for them."
    return kit.fit(*args, **{"device": None, "dl_workers": 0, **settings})


def net():
    "BatchNorm, and dropout where the device shares the CPU's generator."
    model = kit.Net()
    model.body[2].p *= SIMULATED
    model.body[0].bias = None  # BatchNorm cancels it, so its gradient is rounding noise, which Adam blows up
    return model


def in_order(*poisoned, steps=30):
    "Batches of 8, read in order. Those of the given steps hold a NaN."
    x, y = kit.tensors(steps * 8).tensors
    for step in poisoned:
        x[(step - 1) * 8, 0] = math.nan
    return DataLoader(TensorDataset(x, y), batch_size=8)


@contextlib.contextmanager
def no_tf32():
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def as_on_cpu(call, rounding=0.0):
    """Assert that `call(device=..., precision="fp32")` ends on the device as on the CPU, and return its run there.

    The simulated device uses the CPU's kernels, so the bits are the same unless `rounding` allows otherwise.
    """
    with no_tf32():
        cpu, gpu = (call(device=device, precision="fp32") for device in ("cpu", "cuda"))
    atol = rounding if SIMULATED else 2e-3
    assert next(gpu.model.parameters()).is_cuda and gpu.status == cpu.status
    assert gpu.losses.outcome.tolist() == cpu.losses.outcome.tolist()
    kit.same(kit.weights(gpu), kit.weights(cpu), atol)
    np.testing.assert_allclose(gpu.losses.loss, cpu.losses.loss, atol=atol + 1e-6)
    histories = [run.history.drop(columns="seconds") for run in (gpu, cpu)]
    assert list(histories[0]) == list(histories[1])
    losses = [history.filter(like="loss") for history in histories]
    np.testing.assert_allclose(*(histories if SIMULATED else losses), atol=atol + 1e-5, rtol=1e-5)
    return gpu


class CountWaits(Callback):
    "Notes where the host waits for the device in steps 4 to 8. `events` counts waits for an earlier step's result."

    def on_start(self, state):
        self.stack = contextlib.ExitStack()

    def on_step(self, state):
        if state.step == 3:
            self.caught = self.stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always")
            event = torch.cuda.Event
            self.event = self.stack.enter_context(
                mock.patch.object(event, "synchronize", autospec=True, side_effect=event.synchronize)
            )
            self.device = self.stack.enter_context(mock.patch("torch.cuda.synchronize", wraps=torch.cuda.synchronize))
            torch.cuda.set_sync_debug_mode("warn")
            self.stack.callback(torch.cuda.set_sync_debug_mode, "default")
        elif state.step == 8:
            self.stack.close()

    def on_end(self, state):
        self.stack.close()

    def per_step(self):
        "The waits for an event, which is the step before, and for all that is queued, with where those were."
        places = [f"{w.filename}:{w.lineno}" for w in self.caught if "called a synchronizing" in str(w.message)]
        return self.event.call_count / 5, (len(places) + self.device.call_count) / 5, sorted(set(places))
