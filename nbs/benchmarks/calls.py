"""The Python calls into trainlib that one plain step of the MLP workload makes, by file.

Usage: python calls.py [dataset] [functions]
`dataset` loads the samples one by one, as from a list. `functions` names what is called.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import trainlib
from trainlib.bench.workloads import mlp

PACKAGE = Path(trainlib.__file__).parent
WARM_UP, STEPS = 300, 41


class Counting:
    """Counts the calls of each step after the warm-up, in the thread that trains. A generator's resumption is one.

    It stands in the place of a profiler, since a callback would add calls of its own to each step.
    """

    def __init__(self):
        self.taken, self.steps = 0, []

    def note(self, frame, event, arg):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            self.steps[-1][frame.f_code] += 1

    def step(self):
        self.taken += 1
        sys.setprofile(None)
        if WARM_UP <= self.taken < WARM_UP + STEPS:
            self.steps.append(Counter())
            sys.setprofile(self.note)


def median_step():
    "The step with the median number of calls. Some do more, such as writing the record."
    work, counting = mlp(20_000), Counting()
    data = list(zip(*work.train.tensors)) if "dataset" in sys.argv else work.train
    with tempfile.TemporaryDirectory() as folder:
        options = dict(bs=work.bs, lr=work.lr, epochs=work.epochs, device="cpu", stop_at=WARM_UP + STEPS + 1)
        trainlib.train(folder, work.new_model(), data, work.val, quiet=True, profiler=counting, **options)
    return sorted(counting.steps, key=Counter.total)[STEPS // 2]


if __name__ == "__main__":
    torch.set_num_threads(1)
    step, files = median_step(), {}
    for code, count in step.items():
        files.setdefault(Path(code.co_filename).relative_to(PACKAGE), Counter())[code.co_name] += count
    for file, functions in sorted(files.items(), key=lambda item: -item[1].total()):
        names = ", ".join(f"{name} {count}" for name, count in functions.most_common())
        print(f"{functions.total():5}  {file}", names if "functions" in sys.argv else "")
    print(f"{step.total()} calls in {len(files)} files")
