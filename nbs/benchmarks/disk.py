"""What a fine-tune of distilgpt2 leaves on disk, and the share of the call that saving holds it up.

Usage: python disk.py [lora] [all] [full]
"""

import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from fine_tune import speeches

from trainlib import train

NAME = "distilbert/distilgpt2"
CASES = {  # whether it has an adapter, and the options
    "lora": (True, {}),
    "all": (True, {"save": "all"}),
    "full": (False, {"keep": 1, "steps": 10, "run_valid_every_iters": 24}),
}


def on_disk(folder):
    "Bytes that several names share count once."
    return sum({(stat := file.stat()).st_ino: stat.st_size for file in Path(folder).rglob("*")}.values())


def measure(case):
    adapted, options = CASES[case]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    weights = sum(p.numel() * p.element_size() for p in model.parameters())
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    def collate(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    texts = [sample["text"] for sample in speeches(lambda text, **_: {"text": text})[0]]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = train(folder, model, texts[:320], texts[-8:], bs=8, epochs=1, collate_fn=collate, quiet=True, **options)
        seconds, saving, size = time.perf_counter() - began, run._record.info.seconds["checkpoint"], on_disk(folder)
        validations = len(run.history)
    print(f"{case}: {size / 1e6:,.0f} MB, {size / weights:.2f}x the base model.", end=" ")
    print(f"Saving took {saving:.2f} of {seconds:.0f} s, or {saving / seconds:.1%}, with {validations} validations.")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        measure(case)
