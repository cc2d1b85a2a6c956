"Samples of different lengths, and each way to cut them into steps."

import random

import torch
import torch.nn.functional as F
from kit import Stream
from torch import nn
from torch.utils.data import DataLoader

from trainlib import Buckets, Mix


class Bag(nn.Module):
    "Classifies the mean of a text's tokens, of which 0 is padding."

    def __init__(self, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed, self.drop, self.head = nn.Embedding(20, 8), nn.Dropout(dropout), nn.Linear(8, 3)

    def forward(self, tokens, label):
        mask = (tokens > 0)[..., None]
        logits = self.head(self.drop((self.embed(tokens) * mask).sum(1) / mask.sum(1)))
        return logits, F.cross_entropy(logits, label)


def texts(n=60):
    draw = random.Random(n)
    return [(torch.tensor(draw.choices(range(1, 20), k=draw.randint(1, 12))), draw.randrange(3)) for _ in range(n)]


def length(sample):
    return len(sample[0])


def pad(samples):
    tokens, labels = zip(*samples)
    return nn.utils.rnn.pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


class Shuffled:
    "A batch sampler whose steps hold 1 to 15 samples."

    def __init__(self, n):
        self.n = n

    def __iter__(self):
        rows = torch.randperm(self.n).tolist()
        while rows:
            size = random.choice([1, 4, 9, 15])
            yield rows[:size]
            rows = rows[size:]


def kept(batches, samples=None):
    total = samples or sum(len(batch[0]) for batch in batches)
    return Stream(batches, keep_batches=True, total_batches=len(batches), total_samples=total)


def _padded_batches():
    data, cuts = texts(), [0, 7, 8, 23, 27, 29, 34, 38, 45, 51, 60]
    return [pad(data[start:stop]) for start, stop in zip(cuts, cuts[1:])]


def _blend():
    data = texts()
    shuffled = Stream(lambda: random.sample(data[:25], 25), total_samples=25)
    return Mix([shuffled, data[25:45], Stream(data[45:], total_samples=15)], weights=[3, 1, 2])


CASES = {
    "sampler": lambda: DataLoader(texts(), batch_sampler=Shuffled(60), collate_fn=pad),
    "buckets": lambda: Buckets(texts(), length),
    "tokens": lambda: Buckets(texts(), length, max_tokens=50),
    "kept": lambda: kept(_padded_batches()),
    "blend": _blend,
}
