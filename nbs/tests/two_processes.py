"""What each of two processes runs in the distributed tests. One launch covers many cases, since launches are slow.

Usage: torchrun ... two_processes.py FOLDER. The single-process answers are computed by distributed.ipynb.
"""

import math
import os
import sys
from pathlib import Path
from unittest import mock

import lengths_kit
import spikes_kit
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
import webdataset as wds
from batches_kit import CASES, Bag, pad, texts
from kit import (
    At,
    Augmented,
    Net,
    Spy,
    Stream,
    by_rank,
    fit,
    jitter,
    no_picture_files,
    quickly,
    raises,
    same,
    same_run,
    tensors,
    warns,
)
from steering_kit import Hand, based, same_course
from tokens_kit import Attending, speeches
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, SubsetRandomSampler

from trainlib import EMA, Callback, EarlyStopping, NextToken, Output, Packed, Run, Shards
from trainlib.errors import PeerError
from trainlib.metrics import accuracy, whole_set


class Tokens(nn.Module):
    "Tied weights, groups, blocks, and a parameter that is never used."

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.embed, self.head, self.unused = nn.Embedding(11, 8), nn.Linear(8, 11), nn.Linear(3, 3)
            self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head.weight, self.head.bias.lr_scale, self.blocks.no_weight_decay = self.embed.weight, 0.5, True

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x)


def token_data(n):
    "Samples with 0 to 6 tokens that count."
    tokens = torch.randint(11, (n, 6), generator=torch.Generator().manual_seed(n))
    return [(row, (torch.arange(6) < i * i % 7).float()) for i, row in enumerate(tokens)]


def masked(model, batch):
    tokens, mask = batch
    losses = F.cross_entropy(model(tokens).transpose(1, 2), tokens.roll(1, 1), reduction="none")
    return Output((losses * mask).sum() / mask.sum(), weight=mask.sum())


def in_parts(model, batch):
    output = masked(model, batch)
    return Output({"tokens": output.loss, "size": model(batch[0]).square().mean()}, weight={"tokens": output.weight})


def tokens(path, model=None, **more):
    "22 samples at bs 7: shares of 4 and 3, and a last batch of one."
    options = dict(task=masked, bs=7, epochs=3, lr=0.003, clip_gradient_norm=0.5, run_valid_every_iters=22)
    return fit(path, model or Tokens(), token_data(22), token_data(15), **{**options, **more})


def packed(path, **more):
    "The model is asked how to keep sequences apart. After a resume with no validation, that is within a step."
    return fit(path, Attending(), Packed(speeches(), 12), None, task=NextToken(), bs=5, lr=0.003, **more)


def plain(path, **more):
    metrics = {"acc": accuracy, "auc": torchmetrics.AUROC("multiclass", num_classes=3)}
    return fit(path, Net(noisy=False), Augmented(), metrics=metrics, callbacks=[EMA(0.9)], **more)


def noisy(path, **more):
    return fit(path, Net(), Augmented(), metrics={"acc": accuracy}, callbacks=[EMA(0.9)], **more)


def streamed(path, urls, **more):
    pipeline = wds.WebDataset(urls, shardshuffle=5).shuffle(20).decode().to_tuple("npy", "cls").map(jitter)
    pipeline.total_samples = 80
    return fit(
        path,
        Net(noisy=False),
        pipeline,
        wds.WebDataset(urls, shardshuffle=False).decode().to_tuple("npy", "cls"),
        **more,
    )


def poisoned(path, **more):
    "Three NaN batches in a row and a bad label, all in the second process's share."
    data = tensors(160)
    data.tensors[0][[103, 111, 119], 0], data.tensors[1][23] = math.nan, 7
    return fit(path, Net(noisy=False), DataLoader(data, batch_size=8), epochs=1, on_error="skip", **more)


def stopping(path, **more):
    callbacks = [EarlyStopping(2, min_delta=10, restore_best=True)]
    return fit(path, Net(noisy=False), callbacks=callbacks, run_valid_every_iters=16, **more)


def remote(path, url, cache):
    "Each process has a cache of its own, and its own address for the same server, which counts the bytes."
    data = Shards(f"{url}/s.json", ("npy", "cls"), cache_dir=cache)
    return fit(path, Net(noisy=False), data, None, bs=64, epochs=1, run_valid_every_iters=10**6)


class Checkpointed(Tokens):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True).tanh()
        return self.head(x)


def listed(path, **more):
    return fit(path, Net(noisy=False), optimizer=two_optimizers, clip_gradient_norm=0.5, **more)


def two_optimizers(groups):
    matrices, rest = by_rank(groups)
    return [torch.optim.SGD(matrices, momentum=0.9), torch.optim.AdamW(rest)]


def with_muon(path, **more):
    "Matrices that are tall and wide, and one with fewer rows than there are processes."
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 19), nn.Tanh(), nn.Linear(19, 5), nn.Linear(5, 1), nn.Linear(1, 3))
    return fit(path, model, loss_fn=F.cross_entropy, optimizer="muon", lr=0.003, epochs=1, **more)


class MainOnly(Callback):
    def on_validation(self, state):
        if state.is_main:
            state.record(score=-abs(state.step - 4))


def recorded(path, **more):
    options = dict(monitor="score", maximize=True, run_valid_every_iters=16)
    return fit(path, Net(noisy=False), callbacks=[EarlyStopping(2), MainOnly()], **options, **more)


def cut(path, name, **more):
    "Steps that the data cuts, some of them smaller than the number of processes. The metric depends on the order."
    metrics = {"placed": whole_set(lambda preds, target: (target * torch.arange(len(target))).float().mean())}
    options = dict(collate_fn=pad, val_metrics=metrics, run_valid_every_iters=1000)
    options["bs"] = 16 if name in ("sampler", "tokens") else 8
    return quickly(fit, path, Bag(), CASES[name](), CASES[name](), **options, **more)


def by_length(path, **more):
    "The processes cut their shares into different numbers of pieces."
    in_order = whole_set(lambda preds, target: (preds[:, 0] * torch.arange(len(preds))).mean() / 10)
    return quickly(lengths_kit.fit, path, val_metrics={"order": in_order}, **more)


def annealed(model, batch, state):
    logits, loss = model(*batch)
    return Output(loss + state.progress * logits.square().mean(), logits)


def from_table(path, **more):
    x, y = (t.numpy() for t in tensors().tensors)
    schedule = {"torch": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)}
    return quickly(fit, path, Net(noisy=False), (x.astype(float), y), task=annealed, lr_schedule=schedule, **more)


def check_a_callback_fails_in_one(path, rank, **more):
    "Both processes save, so the resume loses nothing."
    with raises(ZeroDivisionError if rank else PeerError):
        fit(path, Net(), callbacks=[At(7, lambda state: rank and 1 / 0), EMA(0.9)], **more)
    assert Run(path).step == 7
    resumed = fit(path, Net(), callbacks=[EMA(0.9)], resume=True, **more)
    same_run(resumed, fit(path.with_name("unfailed"), Net(), callbacks=[EMA(0.9)], **more))


def check_steering(path, rank, **more):
    "By hand, in one process's callback and through a fork, with frozen weights that only one process sees change."

    def change(state):
        if rank:
            weight = state.model.body[4].weight
            (weight.to_local() if hasattr(weight, "to_local") else weight[:0]).data.neg_()

    def call(name, *callbacks, seed=0, **options):
        options |= dict(epochs=1, save="trainable", chkpt_every_iters=80, callbacks=[At(2, change), *callbacks])
        return quickly(fit, path / name, based(seed), **options, **more)

    sets = [At(3, lambda s: s.set(lr=0.05)), At(5, lambda s: s.set(weight_decay=0.5)), At(7, lambda s: s.set(lr=0.01))]
    scripted = call("scripted", *sets)
    run = call("by_hand", Hand(3, lr=0.05), At(5, lambda s: rank and s.set(weight_decay=0.5)), stop_at=9)
    with warns("replay differs", times=0):
        made = call("by_hand", fork_from=run.at(7), lr=0.01, seed=1)
    same_course(made, scripted)
    same(made.load(based(2)), scripted.model)
    assert sum(file.stat().st_size for file in made.path.glob("state/**/*")) < 10**6


class Stated(Spy):
    "Its weight needs no comparison after the one before the first step."

    def forward(self, ids):
        return Output(super().forward(ids), weight=len(ids))


class Forgets(Callback):
    def on_start(self, state):
        state.model.seen[True].clear()


def check_spikes(path):
    "Both processes go back together, and a step's samples are those of both."
    run = quickly(spikes_kit.guarded(path / "guarded", stop_at=66).resume)
    assert spikes_kit.skipped(run) == spikes_kit.SKIPPED
    for data in (torch.arange(21), DataLoader(torch.arange(21), 8, sampler=SubsetRandomSampler(range(2, 21)))):
        run = quickly(fit, path / "spied", Stated(), data, None, epochs=1)
        dist.all_gather_object(seen := [None, None], run.model.seen[True][-3:])
        assert [run.at(step).indices for step in (1, 2, 3)] == [ours + theirs for ours, theirs in zip(*seen)]


def check_no_objects_in_a_step(path, **more):
    "Once the split check has ended, which takes three batches here."
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        counts = []
        note = [At(step, lambda state: counts.append(gather.call_count)) for step in (5, 8)]
        tokens(path, callbacks=note, chkpt_every_iters=1000, **more)
    assert counts[0] == counts[1] > 0, counts


def check_16_bit_weights(path, **more):
    "Twelve steps of 0.0005, none of which could move a bf16 weight of 0.5."
    for dtype in (torch.bfloat16, torch.float16):
        model, data = nn.Linear(8, 3, bias=False).to(dtype), torch.ones(96, 8, dtype=dtype)
        model.weight.data.fill_(0.5)
        options = dict(lr=5e-4, steps=12, lr_schedule="constant", warmup_steps=0, weight_decay=0, micro_bs=2, **more)
        run = quickly(fit, path, model, data, None, task=lambda m, x: m(x).float().mean() / 1e4, stop_at=5, **options)
        quickly(run.resume)
        same(model, {"weight": torch.full((3, 8), 0.494, dtype=dtype)}, atol=3e-4)


def check_fsdp_keeps_no_half_weights(path):
    "Of the fp16 weights that a backward pass needs, none holds memory once the forward pass is over."

    def task(model, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        if model.training:
            held.append([t.untyped_storage().nbytes() for t in saved if t.shape == (16, 16) and t.dtype == torch.half])
        return Output(loss, weight=len(batch[0]))

    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.BatchNorm1d(16)) for _ in range(3)]
    held, model = [], nn.Sequential(nn.Linear(8, 16), *blocks, nn.Linear(16, 3))
    fit(
        path,
        model,
        task=task,
        strategy="fsdp",
        precision="fp16",
        steps=3,
        callbacks=[At(1, lambda state: held.clear())],
    )
    assert held == [[0, 0, 0]] * 2, held


@no_picture_files()
def main(root, one_shard, three_shards, *servers):
    root, rank = Path(root), int(os.environ["RANK"])
    for strategy in ("ddp", "fsdp"):
        at = root / strategy
        run = tokens(at / "tokens", strategy=strategy)
        same(run.model, run.load(Tokens(seed=1)))  # in every process
        tokens(at / "micro", strategy=strategy, micro_bs=3)
        packed(at / "packed", strategy=strategy, micro_bs=2, stop_at=2)
        packed(at / "packed", strategy=strategy, micro_bs=2, resume=True)
        tokens(at / "parts", strategy=strategy, micro_bs=2, task=in_parts)
        plain(at / "plain", strategy=strategy, dl_workers=1)
        stopping(at / "stopping", strategy=strategy)
        tokens(at / "checkpointed", Checkpointed(), strategy=strategy, micro_bs=3, stop_at=5).resume()
        listed(at / "listed", strategy=strategy, stop_at=7).resume()
        recorded(at / "recorded", strategy=strategy)
        paused = with_muon(at / "muon", strategy=strategy, max_time=3600 if rank else 1e-9)  # one clock decides
        assert paused.step == 1
        same_run(paused.resume(), with_muon(at / "muon_whole", strategy=strategy))
        quickly(by_length(at / "by_length", strategy=strategy, stop_at=3).resume)
        quickly(from_table(at / "table", strategy=strategy, stop_at=7).resume)
        check_a_callback_fails_in_one(at / "failed", rank, strategy=strategy)
        check_steering(at / "steered", rank, strategy=strategy)
        check_16_bit_weights(at / "narrow", strategy=strategy)
        check_no_objects_in_a_step(at / "counted", strategy=strategy, micro_bs=2, task=in_parts)
        for precision in ("fp16", "bf16"):
            plain(at / precision, strategy=strategy, precision=precision)
        with torch.compiler.set_stance(force_backend="eager"):
            tokens(at / "compiled", strategy=strategy, compile=True)
        noisy(at / "whole", strategy=strategy)
        noisy(at / "resumed", strategy=strategy, stop_at=7).resume(stop_at=13).resume()
        plain(at / "for_one", strategy=strategy, stop_at=7)
        plain(at / "from_one", strategy=strategy, resume=True)
        plain(at / "switched", strategy=strategy, stop_at=7).resume(strategy="ddp" if strategy == "fsdp" else "fsdp")
        data = tensors(160)
        data.tensors[0][[103, 111, 119], 0] = math.nan
        fit(at / "nan", Net(noisy=False), DataLoader(data, batch_size=8), epochs=1, strategy=strategy)

    def count_moments(state):
        held = sum(each["exp_avg"].to_local().numel() for each in state.optimizer.state.values())
        assert 0.45 < held / sum(each["exp_avg"].numel() for each in state.optimizer.state.values()) < 0.55

    tokens(root / "halved", strategy="fsdp", callbacks=[At(2, count_moments)])
    check_fsdp_keeps_no_half_weights(root / "half")
    poisoned(root / "poisoned")
    check_spikes(root / "spikes")
    streamed(root / "one_shard", one_shard)
    streamed(root / "three_shards", three_shards, dl_workers=1)
    remote(root / "remote", servers[rank], root / f"cache-{rank}")
    for name in CASES:
        cut(root / "cut" / name, name, stop_at=4).resume(micro_bs=3)
    cut(root / "cut" / "fsdp", "sampler", strategy="fsdp", micro_bs=3)
    with raises(ValueError, "different batches.*remove the sampler's own split"):
        fit(root / "never", Bag(), DataLoader(texts(), batch_sampler=[[rank, 2]], collate_fn=pad), None)
    fit(root / "one_stops", callbacks=[At(5, lambda state: rank and state.stop())])

    fit(root / "one_listens", Net(noisy=False), callbacks=[] if rank else [At(5, lambda state: state.log("heard"))])

    options = dict(epochs=1, run_valid_every_iters=100, callbacks=[Forgets()])
    spy = fit(root / "spy", Stated(), torch.arange(21), torch.arange(13), **options).model
    torch.save(spy.trained_on(), root / f"seen-{rank}.pt")

    exchanges = []

    def count_exchanges(state):
        def hook(_, bucket):
            exchanges.append(bucket.index())
            work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        made.call_args.args[0].register_comm_hook(None, hook)

    ddp = nn.parallel.DistributedDataParallel
    with mock.patch.object(ddp, "__init__", autospec=True, side_effect=ddp.__init__) as made:
        fit(root / "exchanges", micro_bs=2, steps=4, callbacks=[At(1, count_exchanges)])
    assert exchanges == [0, 0, 0], exchanges  # once a step, not once a micro-batch

    samples = list(tensors())
    with raises(ValueError, "different samples.*remove the stream's own split"):
        fit(root / "never", data=Stream(lambda: samples[dist.get_rank() :: 2], total_samples=100))


if __name__ == "__main__":
    main(*sys.argv[1:])
    fit(Path(sys.argv[1]) / "shown", quiet=False)
