"A language model's loss in chunks."

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from gpu_kit import as_on_cpu, fit
from kit import same_run
from logits_kit import CLASSES, samples, small_chunks
from test_waits import ONLY_FOR_THE_STEP_BEFORE, waits
from tokens_kit import seeded
from torch import nn

from trainlib import NextToken


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = seeded(lambda: (nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)))

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = 2 * torch.tanh(self.head(self.embed(input_ids)) / 2)
        if labels is None:
            return logits
        return logits, nn.functional.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))


@pytest.mark.parametrize("task", [None, NextToken()])
@pytest.mark.parametrize("chunks", [nullcontext, small_chunks])
def test_as_on_the_cpu(task, chunks):
    def call(**more):
        return fit(None, Capped(), samples(16), samples(4, seed=1), task=task, **more)

    with chunks():
        exact = as_on_cpu(call, rounding=1e-4)
        for precision in ("fp16", "bf16"):
            half = partial(call, precision=precision, deterministic=True)
            assert abs((whole := half()).history.val_loss.iloc[-1] - exact.history.val_loss.iloc[-1]) < 0.02
            same_run(half(stop_at=3).resume(), whole)


@pytest.mark.parametrize("task", [None, NextToken()])
def test_only_several_chunks_wait_for_their_count(task):
    assert waits(Capped(), samples(40), task=task) == ONLY_FOR_THE_STEP_BEFORE
    with small_chunks():
        assert waits(Capped(), samples(40), task=task) == (2, 0, [])


def test_tokens_that_are_all_targets_need_no_count():
    with small_chunks():
        tokens = [sample["input_ids"] for sample in samples(40)]
        assert waits(Capped(), tokens, task=NextToken()) == ONLY_FOR_THE_STEP_BEFORE
