"A run with a planted spike, for the tests on one process, on two and on a GPU."

import kit
from torch.utils.data import DataLoader, TensorDataset

from trainlib import SpikeGuard

SKIPPED = list(range(59, 69))  # by `guarded`


def mislabelled(*stretches, steps=90):
    "Batches of 16, read in order. The steps of the `stretches` have wrong labels."
    x, y = kit.tensors(steps * 16).tensors
    for step in (step for stretch in stretches for step in stretch):
        y[(step - 1) * 16 : step * 16] = (y[(step - 1) * 16 : step * 16] + 1) % 3
    return DataLoader(TensorDataset(x, y), batch_size=16)


def planted(path=None, data=None, **more):
    options = dict(bs=16, epochs=1, lr=0.03, lr_schedule="constant", warmup_steps=0, run_valid_every_iters=480)
    data = mislabelled(range(61, 69)) if data is None else data
    return kit.quickly(kit.fit, path, kit.Net(noisy=False), data, **options | more)


def guarded(path=None, *callbacks, **more):
    return planted(path, callbacks=[*callbacks, SpikeGuard(patience=8)], **more)


def skipped(run):
    return run.losses.step[run.losses.skipped].tolist()
