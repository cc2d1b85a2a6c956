"A table and a folder of pictures, as users have them."

import numpy as np
import pandas as pd
import torch
from kit import tmp
from PIL import Image
from torch import nn


def customers(n=200, seed=0):
    draw = np.random.default_rng(seed)
    plan, spent = draw.choice(["basic", "plus", "pro"], n), draw.normal(500, 100, n)
    return pd.DataFrame(
        {
            "id": [f"c{seed}-{i}" for i in range(n)],
            "plan": pd.Series(plan).mask(draw.random(n) < 0.05),
            "spent": spent,
            "calls": pd.array([None if i % 9 == 0 else i % 5 for i in range(n)], "Int64"),
            "is_new": draw.random(n) < 0.5,
            "joined": pd.Timestamp("2025-01-01") + pd.to_timedelta(draw.integers(0, 700, n), "D"),
            "left": np.where((plan == "basic") & (spent < 550), "yes", "no"),
        }
    )


def mlp(inputs, outputs, activation=nn.ReLU, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


def colours(names=("blue", "green", "red"), n=10):
    "A folder of noisy pictures of those colours, in several sizes and formats."
    folder, draw = tmp(), np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for i in range(n):
            pixels = np.array(Image.new("RGB", (20 + i, 30 - i), name)) * 0.8 + draw.uniform(0, 50, (30 - i, 20 + i, 3))
            Image.fromarray(pixels.astype("uint8")).save(folder / name / f"{i}.{('jpg', 'png', 'JPEG')[i % 3]}")
    return folder


def cnn(classes=3):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential()
    model.backbone, model.head = backbone, nn.Linear(4, classes)
    return model
