"Small language models with a vocabulary that is large enough for their logits to be deferred."

from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

import torch
import transformers as hf
from kit import fit, same
from tokens_kit import seeded
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainlib import NextToken
from trainlib.tasks import chunks

CLASSES, ROWS, TIME = 601, 4, 21
SIZES = dict(vocab_size=CLASSES, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
SIZES |= dict(intermediate_size=24, head_dim=8, max_position_embeddings=64, initializer_range=0.3)
SIZES |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)


def tiny(kind, auto=hf.AutoModelForCausalLM, **more):
    "In eval mode, so without dropout."
    return seeded(lambda: auto.from_config(hf.AutoConfig.for_model(kind, **SIZES | more))).eval()


def answers(n=ROWS, seed=0):
    "A padded batch in which about half of the tokens have a label."
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(TIME) < torch.randint(TIME // 2, TIME + 1, (n, 1), generator=generator)
    ids = torch.randint(3, CLASSES, (n, TIME), generator=generator) * mask
    labels = ids.masked_fill(~mask | (torch.rand(n, TIME, generator=generator) < 0.3), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def samples(n=8, seed=0):
    batch = answers(n, seed)
    return [{name: field[i] for name, field in batch.items()} for i in range(n)]


def trimmed(some):
    batch = torch.utils.data.default_collate(some)
    return {name: field[:, : batch["attention_mask"].sum(1).max()].contiguous() for name, field in batch.items()}


class Largest(TorchDispatchMode):
    "The most `rows` of logits that any operation gives."

    rows = 0

    def __torch_dispatch__(self, f, types, args=(), kwargs=None):
        result = f(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            if result.shape[-1:] == (CLASSES,):
                self.rows = max(self.rows, result.numel() // CLASSES)
        return result


@contextmanager
def small_chunks():
    "Of 16 rows."
    with mock.patch.multiple(chunks, CPU_LOGITS=0, GPU_LOGITS=0, FEWEST_ROWS=16):
        yield


def after_steps(model, batch, steps):
    "Of plain SGD at a rate of 0.1, on the whole logits."
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        result = model(batch["input_ids"])
        logits = getattr(result, "logits", result)[:, :-1]
        nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
    return model


SGD = dict(optimizer=torch.optim.SGD, lr=0.1, weight_decay=0, lr_schedule="constant", clip_gradient_norm=None, bs=8)


def in_processes(folder):
    "A tied head, and one that FSDP shards by itself. In one case a process has no label."

    def layers():
        return seeded(lambda: nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)))

    (sparse := answers(8))["labels"][1:] = -100
    capped = partial(tiny, "gemma2", final_logit_softcapping=2.0)
    cases = [(capped, answers(8), {}), (capped, sparse, dict(micro_bs=3)), (layers, answers(8), dict(task=NextToken()))]
    for strategy, (make, batch, more) in product(["ddp", "fsdp"], cases):
        data = [{name: field[i] for name, field in batch.items()} for i in range(8)]
        with small_chunks():
            run = fit(folder, make(), data, data, strategy=strategy, epochs=2, **SGD, **more)
        same(run.model, after_steps(make(), batch, 2), atol=1e-5)
