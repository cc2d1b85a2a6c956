"""The calls behind `fixtures/format-1-data`: data that the first release read in another way than later ones do.

They follow the rules of `stored_runs.py`.
To write the fixture: PYTHONPATH=RELEASE python stored_data_runs.py RELEASE FOLDER
"""

import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from stored_runs import Samples, Stream, ending, fit, keep, sample
from torch.utils.data import DataLoader

import trainlib


class Told(Samples):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return sample(i + self.epoch)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def indexed(folder, stops):
    "Neither `set_epoch` nor `__iter__` was called, and a callback's change did not reach a worker."

    class Shift(trainlib.Callback):
        def on_epoch(self, state):
            data.epoch += 5

    return fit(folder, stops and 9, Doubling(data := Told(), 8), callbacks=[Shift()], dl_workers=1)


class Refilling(Stream):
    "Longer than it declares, with one buffer for all samples."

    def __iter__(self):
        x = torch.zeros(8)
        return ((x.copy_(sample(i)[0]), i % 3) for i in range(150))


def stream(folder, stops):
    return fit(folder, stops and 9, Refilling(), epochs=3)


def pipeline(folder, stops):
    "Each of two readers had the whole shuffle buffer."
    import webdataset as wds

    trainlib.write_shards(
        map(sample, range(400)), folder / "%d.tar", "npy cls", maxcount=200, cache_dir=folder / "cache"
    )
    data = wds.WebDataset(f"{folder}/{{0..1}}.tar", shardshuffle=False).shuffle(200, initial=200)
    data = data.decode().to_tuple("npy", "cls")
    data.total_samples = 400
    return fit(folder, stops and 9, data, steps=26)


def images(folder, stops):
    "Their EXIF orientation was ignored."

    def png(i):
        (exif := PIL.Image.Exif())[0x0112] = 3
        PIL.Image.fromarray(np.arange(8, dtype=np.uint8)[None] * i % 17).save(file := io.BytesIO(), "png", exif=exif)
        return file.getvalue(), i % 3

    options = dict(transform=lambda pair: (pair[0][0, 0] / 16, pair[1]), cache_dir=folder / "cache")
    data = trainlib.write_shards(map(png, range(100)), folder / "%d.tar", "png cls", **options)
    return fit(folder, stops and 9, data, dl_workers=1)


CALLS = indexed, stream, pipeline, images

if __name__ == "__main__":
    assert Path(trainlib.__file__).is_relative_to(Path(sys.argv[1]).absolute()), trainlib.__file__
    torch.set_num_threads(1)
    for call in CALLS:
        with tempfile.TemporaryDirectory() as scratch:
            expected = ending(call(Path(scratch, "whole"), False))
            expected["numbers"] = {name: np.round(values, 7).tolist() for name, values in expected["numbers"].items()}
            keep(call(Path(scratch, "stopped"), True), Path(sys.argv[2], call.__name__, "run-001"))
            Path(sys.argv[2], call.__name__, "expected.json").write_text(json.dumps(expected) + "\n")
