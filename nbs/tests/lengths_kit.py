"Ragged samples, and a model that masks its padding, for the tests of `lengths=`."

import kit
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


def ragged(n, longest=120):
    "Pairs of tokens and a class. Most are short."
    generator = torch.Generator().manual_seed(n)
    sizes = (torch.rand(n, generator=generator) ** 3 * longest).long() + 2
    return [(torch.randint(1, 9, (size,), generator=generator), size % 3) for size in sizes.tolist()]


def pad(samples):
    return pad_sequence([ids for ids, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])


def length(sample):
    return len(sample[0])


class Pooled(nn.Module):
    "Notes the shape of each batch that it is trained on."

    def __init__(self, masks=True, norm=nn.Identity):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed, self.norm, self.head = nn.Embedding(9, 6), norm(6), nn.Linear(6, 3)
        self.masks, self.shapes = masks, []

    def forward(self, ids, y=None):
        self.shapes += [ids.shape] * self.training
        mask = (ids > 0 if self.masks else ids >= 0)[..., None]
        logits = self.head(self.norm((self.embed(ids) * mask).sum(1) / mask.sum(1)))
        return logits, None if y is None else F.cross_entropy(logits, y)


def fit(path=None, model=None, data=None, val=None, longest=120, **more):
    options = dict(collate_fn=pad, lengths=length, bs=16, run_valid_every_iters=50) | more
    return kit.fit(path, model or Pooled(), data or ragged(50, longest), val or ragged(21, longest), **options)
