"Models, data and helpers that the test notebooks share."

import atexit
import contextlib
import functools
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from trainlib import Callback, train
from trainlib.step.evaluation import Evaluator

HERE = Path(__file__).parent
ENV = {**os.environ, "PYTHONPATH": f"{HERE}{os.pathsep}{HERE.parent.parent}", "OMP_NUM_THREADS": "1"}
_root, _numbers = Path(tempfile.gettempdir()) / f"trainlib-tests-{os.getpid()}", itertools.count()
shutil.rmtree(_root, ignore_errors=True)  # of an earlier process with this id: nbdev's workers end without atexit
torch.set_num_threads(1)


def tmp():
    "A new path, removed when the process ends."
    if not _root.exists():
        _root.mkdir()
        atexit.register(shutil.rmtree, _root, ignore_errors=True)
    return _root / str(next(_numbers))


def tensors(n=100, seed=0):
    x = torch.randn(n, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


def jitter(sample):
    "An augmentation that draws from all three global generators."
    x, y = sample
    return torch.as_tensor(x) + 0.1 * (torch.randn(8) + np.random.randn() + random.random()), y


class Augmented:
    def __init__(self, n=100):
        self.data, self.loaded = tensors(n), []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, i):
        self.loaded.append(i)
        return jitter(self.data[i])


class Stream(IterableDataset):
    def __init__(self, items, **attributes):
        self.items = items
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.items() if callable(self.items) else self.items)


class Net(nn.Module):
    "Returns (predictions, loss). A `noisy` one has BatchNorm and dropout."

    stats_per_piece = True

    def __init__(self, noisy=True, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.body = nn.Sequential(nn.Linear(8, 16), *[nn.BatchNorm1d(16), nn.Dropout(0.2)] * noisy, nn.Tanh())
            self.head = nn.Linear(16, 3)

    def forward(self, x, y):
        logits = self.head(self.body(x))
        return logits, F.cross_entropy(logits, y)


class Notes(dict):
    "A container of its own class is no part of a model's state, so no validation or rollback takes anything out."


class Spy(nn.Linear):
    "Notes the first field of each batch that it is given."

    def __init__(self):
        super().__init__(1, 1)
        self.seen = Notes({True: [], False: []})

    def forward(self, ids, *rest):
        self.seen[self.training].append(ids.flatten().tolist())
        return (ids.float().mean() + 0 * self.weight).sum()

    def trained_on(self):
        return [i for batch in self.seen[True] for i in batch]


class At(Callback):
    "Calls `f(state)` after a step."

    def __init__(self, step, f):
        self.step, self.f = step, f

    def on_step(self, state):
        if state.step == self.step:
            self.f(state)


def decay_groups(model):
    "A `Net`'s groups for a plain loop: biases and norms have no decay."
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.ndim > 1]},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0},
    ]


def by_rank(groups):
    "The groups' matrices, and the rest."
    matrices = [{**group, "params": [p for p in group["params"] if p.ndim == 2]} for group in groups]
    rest = [{**group, "params": [p for p in group["params"] if p.ndim != 2]} for group in groups]
    return matrices, rest


def muon_and_adamw(groups):
    matrices, rest = by_rank(groups)
    return [torch.optim.Muon(matrices), torch.optim.AdamW(rest)]


def fit_with_pictures(path=None, model=None, data=None, val=tensors(30, seed=1), **settings):  # noqa: B008
    "A short, quiet run on the CPU. The model is kept on the run, as `run.model`."
    model, data = Net() if model is None else model, tensors() if data is None else data
    defaults = dict(bs=8, lr=0.02, epochs=2, seed=0, quiet=True, device="cpu", run_valid_every_iters=80)
    run = train(path or tmp(), model, data, val, **{**defaults, **settings})
    run.model = model
    return run


@contextlib.contextmanager
def no_picture_files():
    "Runs in the block leave out `progress.png` and `curves/`, which take longer to draw than a short run to train."
    with (
        mock.patch("trainlib.views.live.Live._file", lambda *_: None),
        mock.patch("trainlib.views.charts.save_charts", lambda *_: None),
    ):
        yield


def fit(*args, **settings):
    "`fit_with_pictures`, without the pictures unless `quiet=False` asks for a display."
    with no_picture_files() if settings.get("quiet", True) else contextlib.nullcontext():
        return fit_with_pictures(*args, **settings)


def quickly(f, *args, **kwargs):
    "`f(...)`, whose runs draw no pictures and do not wait for the disk. Those take most of a short run's time."
    with (
        mock.patch("trainlib.api.live", lambda *_: contextlib.nullcontext(lambda pauses: False)),
        mock.patch("os.fsync", bool),
    ):
        return f(*args, **kwargs)


def write_tars(counts, data=None):
    "Shards of those sizes, written by webdataset. Returns their brace pattern."
    import webdataset as wds

    (folder := tmp()).mkdir()
    data, ids = data or tensors(sum(counts)), itertools.count()
    for shard, count in enumerate(counts):
        with wds.TarWriter(f"{folder}/{shard:02d}.tar") as tar:
            for i in itertools.islice(ids, count):
                tar.write({"__key__": f"{i:05d}", "npy": data[i][0].numpy(), "cls": int(data[i][1]), "id": i})
    return f"{folder}/{{00..{len(counts) - 1:02d}}}.tar" if len(counts) > 1 else f"{folder}/00.tar"


def shuffled_pipeline(urls, n):
    import webdataset as wds

    pipeline = wds.WebDataset(urls, shardshuffle=10).shuffle(50).decode().to_tuple("npy", "cls").map(jitter)
    pipeline.total_samples = n
    return pipeline


def same(a, b, atol=0.0):
    "Assert that two models or state dicts are equal: to the bit, unless `atol` is given."
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=atol)


def weights(run, name="last"):
    return torch.load(run.path / f"{name}.pt", weights_only=True)


def same_run(a, b):
    "Assert that two runs have the same weights, losses and history, to the bit."
    from pandas.testing import assert_frame_equal

    assert a.status == b.status, (a, b)
    same(weights(a), weights(b))
    if a.best or b.best:
        same(weights(a, "best"), weights(b, "best"))
    assert_frame_equal(a.losses, b.losses, check_exact=True)
    assert_frame_equal(a.history.drop(columns="seconds"), b.history.drop(columns="seconds"), check_exact=True)


@contextlib.contextmanager
def raises(kind, pattern=""):
    "The block must raise `kind`, with `pattern` in its message or notes."
    try:
        yield
    except kind as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        assert re.search(pattern, text, re.DOTALL), text
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def warns(pattern, times=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(w.message) for w in caught if w.category is not ResourceWarning]  # webdataset closes no tar
    assert sum(bool(re.search(pattern, text)) for text in texts) == times, texts


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def python(code, *args, **popen):
    "Start a script, in a process group of its own."
    (script := tmp().with_suffix(".py")).write_text(code)
    options = dict(env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    return subprocess.Popen([sys.executable, script, *map(str, args)], **{**options, **popen})


class Kernel:
    "A real Jupyter kernel."

    def __enter__(self):
        from jupyter_client.manager import start_new_kernel

        self.manager, self.client = start_new_kernel(startup_timeout=180, env=ENV, stderr=subprocess.DEVNULL)
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, each=lambda message: None, may_fail=False):
        "Run a cell. Returns its outputs as they stand at the end, and keeps all its `messages`."
        request, outputs, self.messages = self.client.execute(code), {}, []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "status" and content["execution_state"] == "idle":
                return list(outputs.values())
            assert may_fail or kind != "error", "\n".join(content["traceback"])
            assert kind != "clear_output"
            if kind in ("display_data", "update_display_data", "execute_result", "stream", "error"):
                key = content.get("transient", {}).get("display_id", len(self.messages))
                outputs[key] = content.get("data") or {"text/plain": content.get("text") or content.get("ename", "")}
                self.messages.append(message)
                each(outputs[key])

    def text(self, code, **options):
        return "".join(output.get("text/plain", "") for output in self.run(code, **options))


@contextlib.contextmanager
def silent():
    "The block must give no warning."
    with warns(".", times=0):
        yield


def undrawn(f):
    "`quickly` as a decorator."
    return functools.partial(quickly, f)


def with_released_noise():
    "In the block, validations draw as those of a stored run of formats 1 and 2 do: by its seed, and batch by batch."
    begin = Evaluator.__init__

    def by_own_seed(self, *args, seed=None, **kwargs):
        begin(self, *args, seed=None, **kwargs)

    return mock.patch.object(Evaluator, "__init__", by_own_seed)
