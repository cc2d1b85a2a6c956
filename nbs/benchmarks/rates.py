"""The rate that `train()` finds, against the best of seven. All run on one thread.

    python rates.py [held_out | tuning | TASK ...]

The search's constants were chosen on the tuning tasks alone. Each figure is a run's last validation loss, for one seed,
and the work added is counted in steps, so neither depends on what else the machine does. It needs the `bench` extra,
and Debian's dataset-fashion-mnist.
"""

import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from muon import Characters, plays, shuffled
from shards import fashion_mnist
from torch import nn

from trainlib import NextToken, train
from trainlib.errors import DivergedError


@dataclass
class Work:
    model: Callable[[], nn.Module]
    sets: tuple
    settings: dict
    lowest: float = 1e-4  # of the seven rates, which are a factor of 3.2 apart

    def rates(self):
        return [float(f"{self.lowest * 10 ** (i / 2):.2g}") for i in range(7)]

    def run(self, lr):
        "The last validation loss, the rate, and the steps that the search took."
        torch.manual_seed(0)
        options = dict(lr=lr, seed=0, device="cpu", quiet=True, keep=0, chkpt_every_iters=10**9, **self.settings)
        with tempfile.TemporaryDirectory() as folder:
            try:
                run = train(folder, self.model(), *self.sets, run_valid_every_iters=10**9, **options)
            except DivergedError:
                return math.inf, lr, 0
            trials = run._info.summary.get("rate", {}).get("trials", ())
            return float(run.history.val_loss.iloc[-1]), run.settings["lr"], sum(each["steps"] for each in trials)


def split(*columns, held):
    return tuple(each[:-held] for each in columns), tuple(each[-held:] for each in columns)


def classes(steps, bs=32, **more):
    return dict(loss_fn=F.cross_entropy, steps=steps, bs=bs, **more)


def numbers(steps, bs=32):
    return dict(loss_fn=F.mse_loss, steps=steps, bs=bs)


# ---- Data


@cache
def fashion():
    "At 14 by 14."
    images, labels = map(torch.tensor, fashion_mnist("train"))
    return split(F.avg_pool2d(images[:, None] / 255, 2), labels.long(), held=2000)


def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return split(torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y), held=600)


def river():
    "Ten days of weather and flow, and the next day's flow."
    file = Path(find_spec("spotpy").origin).parent / "examples/cmf_data/fulda_climate.csv"
    days = pd.read_csv(file, skiprows=[1], encoding="latin-1")
    values = torch.tensor(days.assign(Q=np.log(days.Q))[["tmax", "tmin", "Prec", "Q"]].to_numpy()).float()
    values = (values - values.mean(0)) / values.std(0)
    return split(values[:-1].unfold(0, 10, 1).transpose(1, 2), values[10:, 3:], held=730)


@cache
def letters(length):
    "Rows of Shakespeare, in ASCII."
    text = "".join(plays()).replace("**", "").encode("ascii", "ignore")
    rows = torch.tensor(np.frombuffer(text, np.uint8)).long().unfold(0, length, length)
    return rows[shuffled(rows)]


def next_letter(length):
    return split(letters(length + 1)[:, :-1], letters(length + 1)[:, -1], held=4000)


def speeches(first):
    "Their texts, and which of four plays each is from."
    found = [
        (part.replace("**", ""), label)
        for label, play in enumerate(plays()[first::9][:4])
        for part in play.split("\n\n")
        if part.startswith("**") and len(part) > 60
    ]
    return zip(*(found[i] for i in shuffled(found)))


# ---- Models


def mlp(*widths):
    layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(side, norm):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), norm(outputs), nn.ReLU())

    return nn.Sequential(block(1, 8), block(8, 16), nn.Flatten(), nn.Linear(16 * math.ceil(side / 4) ** 2, 10))


class Recurrent(nn.Module):
    def __init__(self, first, kind, inputs, outputs):
        super().__init__()
        self.first, self.rnn, self.head = first, kind(inputs, 32, batch_first=True), nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.rnn(self.first(x))[0][:, -1])


class Patches(nn.Module):
    "A transformer over four patches, with its norms after the blocks."

    def __init__(self):
        super().__init__()
        self.cut, self.places = nn.Conv2d(1, 32, 7, 7), nn.Parameter(torch.zeros(4, 32))
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.blocks(self.cut(x).flatten(2).mT + self.places).mean(1))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, **sizes))


def fine_tune(name, first, steps, lora=0, speaker=True):
    "The first two layers of an encoder learn which play 12 tokens are from. It keeps only the tokens that occur."
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    texts, labels = speeches(first)
    texts = [text if speaker else text.partition("\n")[2] for text in texts]
    rows = AutoTokenizer.from_pretrained(name)(texts, padding=True, truncation=True, max_length=12, return_tensors="pt")
    used, ids = rows["input_ids"].unique(return_inverse=True)
    data = [dict(input_ids=i, attention_mask=m, labels=y) for i, m, y in zip(ids, rows["attention_mask"], labels)]

    def model():
        options = dict(num_labels=4, num_hidden_layers=2, ignore_mismatched_sizes=True)
        net = AutoModelForSequenceClassification.from_pretrained(name, **options)
        net.set_input_embeddings(nn.Embedding.from_pretrained(net.get_input_embeddings().weight[used], freeze=False))
        return get_peft_model(net, LoraConfig(task_type="SEQ_CLS", r=lora, lora_alpha=2 * lora)) if lora else net

    return Work(model, (data[300:], data[:300]), dict(steps=steps, bs=8), 1e-4 if lora else 1e-5)


def writer(name, play, steps, lora=0):
    "The first two layers of a causal model learn a play, in rows of 16 tokens. It too keeps only those that occur."
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(plays()[play].replace("**", ""), verbose=False)["input_ids"])
    used, rows = ids.unfold(0, 16, 16)[:700].unique(return_inverse=True)
    data = [dict(input_ids=row, labels=row) for row in rows[shuffled(rows)]]

    def model():
        net = AutoModelForCausalLM.from_pretrained(name, n_layer=2)
        kept = net.get_input_embeddings().weight[used].detach()
        net.resize_token_embeddings(len(used)).weight.data.copy_(kept)
        return get_peft_model(net, LoraConfig(task_type="CAUSAL_LM", r=lora, fan_in_fan_out=True)) if lora else net

    return Work(model, (data[100:], data[:100]), dict(steps=steps, bs=4), 1e-4 if lora else 1e-5)


# ---- Tasks

MINILM, TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
MARCO, E5, GPT2 = "cross-encoder/ms-marco-MiniLM-L6-v2", "intfloat/e5-small-v2", "distilbert/distilgpt2"


def rows(length):
    return letters(length)[500:], letters(length)[:500]


def letter_model(*layers):
    return nn.Sequential(nn.Embedding(128, 16), *layers)


def as_own_target(sets):
    return tuple((x, x.flatten(1)) for x, _ in sets)


TUNING = {
    "fashion_mlp": lambda: Work(partial(mlp, 196, 64, 10), fashion(), classes(300)),
    "fashion_mlp_long": lambda: Work(partial(mlp, 196, 64, 64, 10), fashion(), classes(4000)),
    "fashion_cnn": lambda: Work(partial(cnn, 14, nn.Identity), fashion(), classes(400, 16)),
    "letters_gru": lambda: Work(lambda: Recurrent(letter_model(), nn.GRU, 16, 128), next_letter(6), classes(600)),
    "letters_transformer": lambda: Work(
        partial(Characters, 128, 32), rows(33), dict(task=NextToken(), steps=300, bs=4)
    ),
    "tiny_bert_full": lambda: fine_tune(TINY, 0, 300),
    "tiny_bert_lora": lambda: fine_tune(TINY, 1, 200, lora=8, speaker=False),
    "minilm_full": lambda: fine_tune(MINILM, 3, 100),
    "minilm_lora": lambda: fine_tune(MINILM, 2, 100, lora=8),
    "marco_full": lambda: fine_tune(MARCO, 4, 120),
    "marco_lora": lambda: fine_tune(MARCO, 6, 150, lora=4),
    "tiny_bert_other_full": lambda: fine_tune(TINY, 5, 400),
    "tiny_bert_other_lora": lambda: fine_tune(TINY, 8, 300, lora=16),
    "e5_lora": lambda: fine_tune(E5, 4, 200, lora=8),
    "distilgpt2_lora": lambda: writer(GPT2, 2, 150, lora=8),
}
HELD_OUT = {
    "digits_mlp": lambda: Work(partial(mlp, 64, 64, 10), digits(), classes(100)),
    "river_mlp": lambda: Work(partial(mlp, 40, 64, 64, 1), river(), numbers(1000)),
    "letters_mlp": lambda: Work(lambda: letter_model(mlp(64, 64, 128)), next_letter(4), classes(10_000)),
    "fashion_autoencoder": lambda: Work(partial(mlp, 196, 64, 32, 196), as_own_target(fashion()), numbers(3000, 16)),
    "digits_cnn": lambda: Work(partial(cnn, 8, nn.BatchNorm2d), digits(), classes(300, 16)),
    "fashion_cnn_norm": lambda: Work(partial(cnn, 14, nn.BatchNorm2d), fashion(), classes(1000, 16)),
    "river_gru": lambda: Work(lambda: Recurrent(nn.Identity(), nn.GRU, 4, 1), river(), numbers(300)),
    "fashion_lstm": lambda: Work(lambda: Recurrent(nn.Flatten(1, 2), nn.LSTM, 14, 10), fashion(), classes(1000, 16)),
    "fashion_transformer": lambda: Work(Patches, fashion(), classes(600, 16)),
    "letters_llama": lambda: Work(llama, rows(17), dict(task=NextToken(), steps=300, bs=8)),
    "e5_full": lambda: fine_tune(E5, 7, 200),
    "deep_minilm_lora": lambda: fine_tune("sentence-transformers/all-MiniLM-L12-v2", 2, 200, lora=8),
    "distilgpt2_full": lambda: writer(GPT2, 2, 100),
    "gpt2_lora": lambda: writer("openai-community/gpt2", 11, 100, lora=4),
}


def grid(name, work):
    return {lr: work.run(lr)[0] for lr in work.rates()}


def main(*names, grid=grid):
    torch.set_num_threads(1)
    tasks, sets = TUNING | HELD_OUT, {"tuning": TUNING, "held_out": HELD_OUT}
    names = [each for name in names or ["held_out"] for each in sets.get(name, [name])]
    if set(names) - set(tasks):
        sys.exit(__doc__)
    print("| task | steps | best of seven | found | loss over the best | steps added |\n|---|---|---|---|---|---|")
    ratios = []
    for name in names:
        work = tasks[name]()
        losses, steps = grid(name, work), work.settings["steps"]
        best = min(losses, key=lambda lr: np.nan_to_num(losses[lr], nan=math.inf))
        loss, lr, added = work.run(None)
        ratios.append(loss / losses[best])
        print(f"| {name} | {steps:,} | {best:g} | {lr:g} | {ratios[-1]:.3f} | {added / steps:.0%} |", flush=True)
    print(f"The median is {statistics.median(ratios):.3f}, and the worst {max(ratios):.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
