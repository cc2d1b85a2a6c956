"Token models and data that the test notebooks share."

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

VOCABULARY, FEATURES = 12, {"type": 4, "pitch": 12, "tempo": 6}


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def sequences(n=40, time=9, seed=0):
    "Tokens padded with 0, and their mask. Runs of four rows have nothing to predict."
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, time + 1, (n,), generator=generator)
    lengths[torch.arange(n) % 10 >= 6] = 1
    mask = torch.arange(time) < lengths[:, None]
    return TensorDataset(torch.randint(1, VOCABULARY, (n, time), generator=generator) * mask, mask)


def compounds(n=40, time=9, seed=0):
    "Compound tokens in which 0 is an absent value. Only every 13th row has a tempo."
    generator, mask = torch.Generator().manual_seed(seed), sequences(n, time, seed).tensors[1]
    tokens = torch.stack([torch.randint(0, size, (n, time), generator=generator) for size in FEATURES.values()], -1)
    tokens[..., 0].clamp_(min=1)
    tokens[torch.arange(n) % 13 != 1, :, 2] = 0
    return TensorDataset(tokens * mask[..., None], mask)


class Lm(nn.Module):
    "A causal model with room for 16 tokens."

    def __init__(self, dropout=0.0, time_first=False):
        super().__init__()
        self.time_first, self.drop = time_first, nn.Dropout(dropout)
        self.embed, self.places, self.head = seeded(
            lambda: (nn.Embedding(VOCABULARY, 8), nn.Embedding(16, 8), nn.Linear(8, VOCABULARY))
        )

    def hidden(self, ids):
        return self.drop(
            (self.embed(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))).cumsum(1).mul(0.3).tanh()
        )

    def forward(self, ids):
        logits = self.head(self.hidden(ids))
        return logits.transpose(0, 1) if self.time_first else logits


class Heads(Lm):
    def __init__(self, **options):
        super().__init__(**options)
        self.head = seeded(lambda: nn.ModuleList(nn.Linear(8, size) for size in FEATURES.values()))

    def forward(self, ids):
        hidden = self.hidden(ids.sum(-1) % VOCABULARY)
        hidden = hidden.transpose(0, 1) if self.time_first else hidden
        return {name: head(hidden) for name, head in zip(FEATURES, self.head)}


def speeches(n=30, longest=9, seed=0):
    "Lists of 1 to `longest` tokens."
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (n,), generator=generator).tolist()
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


class Attending(Lm):
    "Keeps sequences apart only if it is given a mask of (rows, 1, time, time)."

    def forward(self, ids, position_ids=None, mask=None):
        places = torch.arange(ids.shape[1], device=ids.device) if position_ids is None else position_ids
        x = (self.embed(ids) + self.places(places))[:, None]
        mask = mask if mask is not None and mask.ndim == 4 else None
        mixed = F.scaled_dot_product_attention(x / 3, x, x, mask, is_causal=mask is None)
        return self.head(self.drop(x + mixed)[:, 0])
