"""Does the checkout compute what a commit does, bit for bit? For a change that should move no number.

Usage: python same_bits.py COMMIT [WORD ...]. With words, only the cases whose names hold one of them are run.
Both sides run the checkout's calls, so these and the modules that they come from use only the public API.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path

CHECKOUT = Path(__file__).absolute().parents[2]


def alone():
    "The cases for one process: each takes a new folder."
    import stored_runs
    import tokens_kit
    import torch
    import torch.nn.functional as F
    from kit import At, Augmented, Net, fit, tensors
    from two_processes import in_parts, noisy, plain, poisoned, stopping, tokens

    import trainlib

    def resumed(call, path):
        with suppress(KeyboardInterrupt):  # some press stop
            call(path, stops=True)
        return call(path, stops=False)

    def text(path, **options):
        data, task = tokens_kit.sequences, trainlib.NextToken(0.1)
        return fit(path, tokens_kit.Lm(dropout=0.1), data(), data(seed=1), task=task, **options)

    def music(path):
        data, task = tokens_kit.compounds, trainlib.CompoundTokens(list(tokens_kit.FEATURES), pad=0)
        return fit(path, tokens_kit.Heads(), data(), data(seed=1), task=task, micro_bs=3)

    def padded(path):
        data = [(x[None, :7], x[None, 1:]) for x, _ in tensors()]
        model = tokens_kit.seeded(lambda: torch.nn.Conv1d(1, 1, 3, padding=1))
        return fit(path, model, data, data[:9], task=trainlib.Padded(4, F.mse_loss))

    def with_loss_fn(path):
        model, loss = tokens_kit.seeded(lambda: torch.nn.Linear(8, 3)), torch.nn.CrossEntropyLoss(torch.arange(1.0, 4))
        return fit(path, model, list(tensors()), {"a": tensors(9, 1), "b": Augmented(20)}, loss_fn=loss, micro_bs=3)

    def groups(path):
        model = Net()
        model.head.lr_scale, model.body[1].no_weight_decay = 0.3, True
        return fit(path, model, freeze="body.0.bias", drop_last=True)

    def breaks(state):
        if not broken:
            broken.append(state.model.head.bias.data.fill_(math.inf))

    def range_test(path, **options):
        found = trainlib.lr_find(Net(), Augmented(), steps=30, bs=8, seed=0, device="cpu", **options)
        return {"rates": found.rates.tolist(), "losses": found.losses.tolist(), "lr": found.lr}

    def scores(path, **options):
        metrics = {"acc": trainlib.metrics.accuracy}
        return trainlib.evaluate(Net(), Augmented(), device="cpu", metrics=metrics, **options)

    broken, optim = [], torch.optim
    watchers = [trainlib.WorstCases(2), trainlib.GradientHealth()]
    return {
        **{f"resumed {c.__name__}": partial(resumed, c) for c in stored_runs.CALLS if c is not stored_runs.fsdp},
        "tensors": fit,
        "batch norm, dropout and EMA": noisy,
        "stopped twice": lambda path: noisy(path, stop_at=7).resume(stop_at=13).resume(),
        "extended": lambda path: noisy(path).resume(epochs=3),
        "steps": partial(noisy, steps=17),
        "workers": partial(noisy, dl_workers=1),
        "displayed": partial(fit, quiet=False, callbacks=watchers),
        "torchmetrics": partial(plain, monitor="val_auc", maximize=True),
        "early stopping": stopping,
        "loss_fn and two sets": with_loss_fn,
        "groups and freezing": groups,
        "no validation": partial(fit, val=None),
        "clipped": partial(noisy, clip_gradient_norm=0.1),
        "micro_bs": partial(noisy, micro_bs=4),
        "bf16": partial(noisy, precision="bf16"),
        "fp16, clipped": partial(noisy, precision="fp16", clip_gradient_norm=0.3, micro_bs=4),
        "weighted tokens": tokens,
        "loss in parts": partial(tokens, task=in_parts, micro_bs=2),
        "NextToken": partial(text, micro_bs=2, callbacks=[trainlib.Generate(new_tokens=3)]),
        "NextToken by loss": partial(text, curriculum=trainlib.Curriculum("hybrid", "loss"), epochs=4),
        "CompoundTokens": music,
        "Padded": padded,
        "RMSprop, clipped": partial(noisy, optimizer=optim.RMSprop, clip_gradient_norm=0.3),
        "LBFGS": partial(fit, optimizer=partial(optim.LBFGS, max_iter=3), steps=6),
        **{name: partial(fit, lr_schedule=name) for name in ("cosine", "wsd")},
        "own schedule": partial(fit, lr_schedule=lambda progress: 1 - progress / 2),
        "NaNs and a skipped error": poisoned,
        "weights that break": partial(fit, callbacks=[At(14, breaks)]),
        "evaluate": scores,
        "evaluate in bf16 pieces": partial(scores, precision="bf16", micro_bs=5),
        "validate": lambda path: {"loss": trainlib.validate(Net(), tensors(), device="cpu")},
        "lr_find": range_test,
        "lr_find with SGD": partial(range_test, optimizer=optim.SGD, clip_gradient_norm=1, micro_bs=4),
    }


def paired():
    "The cases that two processes run together."
    import stored_runs
    from two_processes import in_parts, noisy, poisoned, tokens

    def resumed(path, **options):
        return noisy(path, stop_at=7, **options).resume()

    def nans(path, **options):
        return stored_runs.fit(path, None, stored_runs.in_order(nans=(13, 14, 15)), epochs=1, **options)

    def stream(path, **options):
        return stored_runs.fit(path, None, stored_runs.Stream(), **options)

    calls = {"resumed": resumed, "uneven tokens": partial(tokens, task=in_parts, micro_bs=2), "rollback": nans}
    calls["fp16"] = partial(noisy, precision="fp16", clip_gradient_norm=0.3)
    cases = {f"{how} {name}": partial(call, strategy=how) for how in ("ddp", "fsdp") for name, call in calls.items()}
    return cases | {"ddp skipped error": poisoned, "ddp stream": stream}


def values(result):
    "A result as lists by name. JSON holds every float exactly."
    import torch

    if isinstance(result, dict):
        return {name: value if isinstance(value, list) else [value] for name, value in result.items()}
    found = {"status": [result.status, result.step], "best": [(result.best or {}).get("step")]}
    for name, frame in {"losses": result.losses, "history": result.history.drop(columns="seconds")}.items():
        found |= {f"{name}.{column}": frame[column].tolist() for column in frame}
    states = {file.name: torch.load(file, weights_only=True) for file in sorted(result.path.glob("*.pt"))}
    states |= {"model": result.model.state_dict()} if hasattr(result, "model") else {}
    return found | {f"{file} {key}": t.flatten().tolist() for file, state in states.items() for key, t in state.items()}


def work(package, rank, *words):
    "One of a side's two processes. It runs half of the cases for one process, and then those for two."
    import torch.distributed as dist
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    import trainlib

    def run(cases):
        for name, case in cases:
            if not words or any(word in name for word in words):
                try:
                    found = values(case(Path(name)))
                    results[name] = {key + ", rank 1" * (rank and dist.is_initialized()): found[key] for key in found}
                except Exception:
                    results[name] = {"raised": [traceback.format_exc()]}

    assert Path(trainlib.__file__).is_relative_to(package), trainlib.__file__
    FigureCanvasAgg.draw = FigureCanvasAgg.get_renderer  # pictures are not compared, and would take most of the time
    rank, results = int(rank), {}
    run(list(alone().items())[rank::2])
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    run(paired().items())
    dist.destroy_process_group()
    Path(f"results{rank}.json").write_text(json.dumps(results))


def results_under(package, folder, words):
    folder.mkdir()
    env = {**os.environ, "PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with open(log := folder / "output.txt", "w") as output:
        command = [sys.executable, Path(__file__).absolute(), "--work", package]
        options = dict(cwd=folder, env=env, stdout=output, stderr=output)
        processes = [subprocess.Popen([*command, rank, *words], **options) for rank in "01"]
    try:
        with suppress(subprocess.TimeoutExpired):
            if not any(process.wait(timeout=600) for process in processes):
                first, second = (json.loads((folder / f"results{rank}.json").read_text()) for rank in "01")
                return second | {name: second.get(name, {}) | found for name, found in first.items()}
        sys.exit(f"{log.read_text()[-4000:]}\nA process failed or hung under {package}.")
    finally:
        for process in processes:
            process.kill()


def differences(old, new):
    for side, found in {"the commit": old, "the checkout": new}.items():
        if raised := found.get("raised"):
            return [f"{side} raised:\n{raised[0]}"]
    lines = []
    for name in {**old, **new}:
        pairs = enumerate(zip_longest(old.get(name, ()), new.get(name, ()), fillvalue="nothing"))
        lines += [f"{name}[{i}] was {a} and is {b}" for i, (a, b) in pairs if repr(a) != repr(b)][:1]
    return lines


def main(commit, *words):
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        archive = subprocess.run(
            ["git", "archive", commit, "trainlib"], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        folders = Path(scratch, "old"), Path(scratch, "new")
        old, new = pool.map(results_under, (scratch, CHECKOUT), folders, (words, words))
    unequal = {name: lines for name in old if (lines := differences(old[name], new[name]))}
    for name, lines in unequal.items():
        print(f"{name}:", *lines[:4], *[f"and {len(lines) - 4} more"] * (len(lines) > 4), sep="\n  ")
    print(f"{len(old) - len(unequal)} of {len(old)} cases have the bits of {commit}.")
    sys.exit(bool(unequal) or not old)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    work(*sys.argv[2:]) if sys.argv[1] == "--work" else main(*sys.argv[1:])
