"""Shards against webdataset and wids, on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

    python nbs/benchmarks/shards.py [speed] [photos] [growth] [mixing] [memory] [fetching]

With no argument it runs all. `speed`, `growth` and `mixing` need Debian's dataset-fashion-mnist, or the four idx files
in $FASHION_MNIST. `photos` reads crops of scikit-learn's two photographs instead, and also with LitData.
"""

import gzip
import io
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainlib import Shards, write_shards
from trainlib.data.feed import Fetch, Job, Loading
from trainlib.data.samplers import Order, share
from trainlib.shards.shuffle import ShardOrder

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BS, SIDE = 64, 160


def fashion_mnist(split):
    "The images (n, 28, 28), in uint8, and the labels of 'train' or 'test'."
    stem = {"train": "train", "test": "t10k"}[split]
    images = gzip.decompress((FASHION_MNIST / f"{stem}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_MNIST / f"{stem}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def fashion_shards(folder, extension="npy", maxcount=5000, **options):
    "Write Fashion-MNIST as folder/train-000.tar... and test-000.tar..., and return the two `Shards`."
    return tuple(
        write_shards(
            zip(*fashion_mnist(split)), f"{folder}/{split}-%03d.tar", (extension, "cls"), maxcount=maxcount, **options
        )
        for split in ("train", "test")
    )


def shards_epoch(data):
    "The batches of a shuffled epoch, loaded as train() loads them."
    order, fetch = data._order(0, BS), Fetch(data, Loading("train", BS, 0))
    for i in range(-(-len(data) // BS)):
        order.prefetch(0, i, 0, 1)
        yield fetch(Job(order.batch(0, i), 0, i * BS)).data
    order.close()


def webdataset_epoch(folder, extension):
    import webdataset as wds

    urls = sorted(map(str, Path(folder).glob("train-*.tar")))
    data = wds.WebDataset(urls, shardshuffle=100).shuffle(1000)
    return (data.decode("torchrgb8") if extension == "jpg" else data.decode()).to_tuple(extension, "cls").batched(BS)


def wids_epoch(folder, extension):
    import wids

    def pair(sample):
        x = sample[f".{extension}"]
        return torch.from_numpy(np.array(x.convert("RGB"))).permute(2, 0, 1) if extension == "jpg" else x, sample[
            ".cls"
        ]

    with warnings.catch_warnings(), redirect_stderr(None), redirect_stdout(None):
        warnings.simplefilter("ignore")
        data = wids.ShardListDataset(f"{folder}/train.json", localname=lambda url: url, lru_size=16).add_transform(pair)
    return DataLoader(data, BS, sampler=wids.ShardedSampler(data))


def rate(epoch):
    "Samples a second, from making the dataset to its last batch."
    start = time.perf_counter()
    return sum(len(labels) for _, labels in epoch()) / (time.perf_counter() - start)


def compare(title, contenders, repeats=3):
    "Interleaved runs; each ratio is to the first contender's run of the same round."
    rounds = [[rate(epoch) for epoch in contenders.values()] for _ in range(repeats)]
    print(f"\n{title:44} samples/s   ratio")
    for k, name in enumerate(contenders):
        speed, ratio = (statistics.median(r[k] / (r[0] if relative else 1) for r in rounds) for relative in (0, 1))
        print(f"{name:44} {speed:9,.0f} {ratio:7.2f}", flush=True)
    return [dict(zip(contenders, rates)) for rates in rounds]


def speed_of(folder, extension):
    fashion_shards(folder, extension)

    def ours(cache, transform=None):
        return Shards(f"{folder}/train-*.tar", (extension, "cls"), transform, cache_dir=cache)

    len(ours(folder))
    contenders = {
        "webdataset": lambda: webdataset_epoch(folder, extension),
        "wids": lambda: wids_epoch(folder, extension),
        "Shards, first epoch (indexing included)": lambda: shards_epoch(ours(tempfile.mkdtemp(dir=folder))),
        "Shards, index cached": lambda: shards_epoch(ours(folder)),
        "Shards, index cached, with a transform": lambda: shards_epoch(ours(folder, lambda sample: sample)),
    }
    compare(f"{extension} + cls, 60,000 samples in 12 shards", contenders)


def speed(folder):
    for extension in ("npy", "jpg"):
        speed_of(folder / extension, extension)


def jpegs(count):
    "Different crops of 500x375, at quality 90."
    from sklearn.datasets import load_sample_images

    pictures, generator = load_sample_images().images, np.random.default_rng(0)
    for i in range(count):
        top, left = generator.integers(427 - 375), generator.integers(640 - 500)
        crop = PIL.Image.fromarray(pictures[i % 2][top : top + 375, left : left + 500])
        crop.save(file := io.BytesIO(), "jpeg", quality=90)
        yield file.getvalue(), i % 2


def resized_by_pillow(sample, draft=False):
    image = PIL.Image.open(io.BytesIO(sample[0]))
    if draft:
        image.draft("RGB", (SIDE, SIDE))
    image = image.convert("RGB").resize((SIDE, SIDE), PIL.Image.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1), int(sample[1])


def resized_by_torch(sample):
    image = nn.functional.interpolate(sample[0][None], (SIDE, SIDE), mode="bilinear", antialias=True)
    return image[0], sample[1]


def decoded_for_torch(sample):
    pixels = np.array(PIL.Image.open(io.BytesIO(sample[0])))
    return resized_by_torch((torch.from_numpy(pixels).permute(2, 0, 1), int(sample[1])))


def photos(folder, count=2000, repeats=5):
    "The others decode with Pillow, and are timed with both ways to resize."
    import litdata
    import webdataset as wds
    from litdata.streaming.cache import Cache

    samples = list(jpegs(count))
    write_shards(samples, f"{folder}/photos-%03d.tar", ("jpg", "cls"), maxcount=250)
    urls = sorted(map(str, folder.glob("photos-*.tar")))
    (chunks := folder / "litdata").mkdir()
    writer = Cache(str(chunks), chunk_size=250)
    for i, sample in enumerate(samples):
        writer[i] = sample
    writer.done()
    writer.merge()

    def webdataset(prepare):
        return wds.WebDataset(urls, shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls").map(prepare).batched(BS)

    def lit(prepare):
        data = litdata.StreamingDataset(str(chunks), shuffle=True, transform=prepare)
        return litdata.StreamingDataLoader(data, batch_size=BS)

    def ours(**options):
        return shards_epoch(Shards(urls, ("jpg", "cls"), resized_by_torch, cache_dir=folder, **options))

    others = {
        f"{name}, resized by {by}": partial(reader, prepare)
        for name, reader in [("webdataset", webdataset), ("LitData", lit)]
        for by, prepare in [("Pillow", resized_by_pillow), ("torch", decoded_for_torch)]
    }
    drafted = f"Shards, draft_size={SIDE}"
    contenders = others | {
        "webdataset, calling Pillow's draft yourself": partial(webdataset, partial(resized_by_pillow, draft=True)),
        "Shards": ours,
        drafted: partial(ours, draft_size=SIDE),
    }
    for epoch in contenders.values():
        assert next(iter(epoch()))[0].shape == (BS, 3, SIDE, SIDE)
    rounds = compare(f"{count:,} JPEGs of 500x375 to {SIDE}x{SIDE}", contenders, repeats)
    print(f"\n{drafted} over the faster of webdataset and LitData, target 1.7x:")
    for by in ("Pillow", "torch"):
        ratios = [rates[drafted] / max(rates[name] for name in others if name.endswith(by)) for rates in rounds]
        print(f"{statistics.median(ratios):.2f}x when they resize by {by}")


def growth(folder):
    "With fewer shards than the window, a batch opens fewer files, so both sides of that are measured."
    images, labels = fashion_mnist("train")
    for maxcount in (5000, 1000):
        contenders = {}
        for times in (1, 10):
            samples = (sample for _ in range(times) for sample in zip(images, labels))
            data = write_shards(samples, f"{folder}/x{times}-%03d.tar", "npy cls", maxcount=maxcount)
            opened = partial(Shards, f"{folder}/x{times}-*.tar", "npy cls", cache_dir=folder)
            name = f"{len(opened()):,} samples in {len(data.counts)} shards"
            contenders[name] = lambda opened=opened: shards_epoch(opened())
        compare("ten times the data", contenders)


def accuracy(batches, steps, train, test, seed):
    "The test accuracy of an MLP trained on these batches of indices."
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, final_div_factor=25)
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
        schedule.step()
    return (model(test[0]).argmax(1) == test[1]).float().mean().item() * 100


def mixing(folder, epochs=3, seeds=5):
    import webdataset as wds

    train, test = (
        (torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long())
        for images, labels in map(fashion_mnist, ("train", "test"))
    )
    by_class = train[1].argsort(stable=True)
    train, n = (train[0][by_class], train[1][by_class]), len(by_class)
    steps = -(-n // BS)

    def ordered(order):
        return (order.batch(epoch, i) for epoch in range(epochs) for i in range(steps))

    def buffered(shards, seed):
        "Shuffled shards through webdataset's buffer of 1,000 samples."
        for epoch in range(epochs):
            stream = np.random.default_rng([seed, epoch]).permutation(np.arange(n).reshape(shards, -1)).ravel()
            mixed = np.array(list(wds.shuffle(1000, seed=seed)(iter(stream))))
            yield from np.split(mixed, range(BS, n, BS))

    orders = {"full shuffle": lambda seed: ordered(Order(n, seed, BS))}
    for shards in (12, 40, 60, 600):
        orders[f"Shards, {shards} shards"] = lambda seed, k=shards: ordered(ShardOrder([n // k] * k, seed, BS, 32))
    orders["shard shuffle and buffer, 60 shards"] = lambda seed: buffered(60, seed)
    print(f"\n{f'stored sorted by class, {epochs} epochs':44} test accuracy, mean and sd of {seeds} seeds")
    for name, batches in orders.items():
        scores = [accuracy(batches(seed), epochs * steps, train, test, seed) for seed in range(seeds)]
        print(f"{name:44} {statistics.mean(scores):6.2f} {statistics.stdev(scores):5.2f}", flush=True)


def memory(folder):
    def run():
        data = Shards(f"{folder}/absent-{{000000..099999}}.tar", counts=10_000)
        order, start = data._order(0, 256), time.perf_counter()
        order.batch(3, 3_000_000)
        cold, start = time.perf_counter() - start, time.perf_counter()
        for i in range(3_000_001, 3_020_001):
            order.batch(3, i)
        return len(data), cold, (time.perf_counter() - start) / 20_000

    n, cold, step = run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\n{n:,} samples in 100,000 shards, bs 256: peak {peak / 1e6:.0f} MB,", end=" ")
    print(f"{cold * 1e3:.0f} ms to step 3,000,000, then {step * 1e6:.0f} microseconds a step")


def fetching(folder):
    print("\nshards  window  processes  most shards that one process needs, over its fair share")
    for shards, window, world in [(12, 32, 2), (41, 32, 2), (1000, 32, 8), (1000, 32, 64), (1000, 64, 64)]:
        order = ShardOrder([500] * shards, 0, 1024, window)
        batches = [order.batch(0, i) // 500 for i in range(-(-order.n // 1024))]
        parts = ([batch[share(len(batch), rank, world)] for batch in batches] for rank in range(world))
        most = max(len(np.unique(np.concatenate(part))) for part in parts)
        print(f"{shards:6} {window:7} {world:10}  {most * world / shards:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (speed, photos, growth, mixing, memory, fetching)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
