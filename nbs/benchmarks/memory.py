"""The peak memory of a whole call over a plain loop's, on a 16-layer GPT-2 with gradient checkpointing.

Usage: memory.py [cpu|cuda]. Each run has a process of its own. On a CPU the peak is the growth
of the resident size, less trainlib's snapshot buffers. On CUDA it is the most that was allocated, in fp16.
"""

import os
import resource
import subprocess
import sys
import tempfile

import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from trainlib import Callback, train

STEPS, BS = 4, 8


def by_hand(model, data, device):
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=device == "cuda")
    batches = [{name: t.to(device) for name, t in batch.items()} for batch in torch.utils.data.DataLoader(data, BS)]
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device, enabled=device == "cuda"):
            loss = model.train()(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    with torch.no_grad(), torch.autocast(device, enabled=device == "cuda"):
        model.eval()(**batches[0])
    return 0


class SnapshotBuffers(Callback):
    def on_end(self, state):
        self.size = sum(t.nbytes for kind in state._snapshots.stage.buffers.values() for t in kind)


def with_trainlib(model, data, device):
    with tempfile.TemporaryDirectory() as folder:
        options = {"bs": BS, "epochs": 1, "device": device, "quiet": True, "run_valid_every_iters": 2 * BS}
        train(folder, model, data, data[:BS], callbacks=[buffers := SnapshotBuffers()], **options)
    return buffers.size


def peak(runner, device):
    width = 768 if device == "cuda" else 192
    sizes = {"vocab_size": 2048, "n_positions": 512, "n_embd": width, "n_layer": 16, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.gradient_checkpointing_enable()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2048, (STEPS * BS, 512))]
    before = psutil.Process().memory_info().rss - sum(p.nbytes for p in model.parameters())
    aside = runner(model, data, device)
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - aside


def measured(runner, device):
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # so that what is freed stops counting
    done = subprocess.run([sys.executable, __file__, device, runner], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1])


if __name__ == "__main__":
    device, *runner = sys.argv[1:] or ["cpu"]
    if runner:
        print(peak(globals()[runner[0]], device))
    else:
        plain, ours = (measured(name, device) / 1e6 for name in ("by_hand", "with_trainlib"))
        print(f"peak on {device}: plain loop {plain:.0f} MB, trainlib {ours:.0f} MB, {ours / plain:.3f}x")
