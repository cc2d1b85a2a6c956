"Seeded combinations of features, for `combinations.ipynb` on the CPU and for the GPU suite."

import random
import warnings

import torchmetrics
from kit import Augmented, Net, fit, jitter, same_run, shuffled_pipeline, tensors, tmp, write_tars

from trainlib import EMA, Curriculum, EarlyStopping, GradientHealth, Mix, Shards, WorstCases
from trainlib.metrics import accuracy

DRAWS = 24
urls = write_tars([50, 10, 36])
DATA = {
    "tensors": lambda: tensors(96),
    "augmented": lambda: Augmented(96),
    "shards": lambda: Shards(urls, ("npy", "cls"), jitter, cache_dir=tmp()),
    "mix": lambda: Mix([tensors(48), Augmented(48)], weights=[3, 1]),
    "pipeline": lambda: shuffled_pipeline(urls, 96),
}
CALLBACKS = {"ema": lambda: EMA(0.9), "early": lambda: EarlyStopping(2), "health": GradientHealth, "worst": WorstCases}
CURRICULA = {
    None: lambda: None,
    "scores": lambda: Curriculum("hybrid", [i * 7 % 96 for i in range(96)]),
    "loss": lambda: Curriculum("easy_first", "loss"),
}


def choose(rng):
    return {
        "data": rng.choice(list(DATA)),
        "callbacks": rng.sample(list(CALLBACKS), rng.randrange(4)),
        "curriculum": rng.choice([None, *CURRICULA]),
        "precision": rng.choice(["fp32", "fp16", "bf16"]),
        "micro_bs": rng.choice([None, 4, 6, "auto"]),
        "lr_schedule": rng.choice(["onecycle", "wsd", {"name": "plateau", "patience": 1}]),
        "clip_gradient_norm": rng.choice([None, 0.5]),
        "freeze": rng.choice([(), "body.0"]),
    }


def go(choice, path, model=None, **more):
    "Everything is built anew, as after a restart."
    made = {"data": DATA[choice["data"]](), "curriculum": CURRICULA[choice["curriculum"]]()}
    made["callbacks"] = [CALLBACKS[name]() for name in choice["callbacks"]]
    metrics = {"acc": accuracy, "f1": torchmetrics.F1Score("multiclass", num_classes=3)}
    return fit(path, model, **{**choice, **made, **more}, bs=12, epochs=4, metrics=metrics, resume=True)


def check_resumes(seed, **options):
    "Assert that a combination resumes to the bit, or is refused before anything is written. Returns whether it ran."
    rng = random.Random(seed)
    choice, path = choose(rng), tmp()
    try:
        whole = go(choice, path, **options)
    except ValueError as error:
        reason = {"pipeline": "index", "mix": "both choose the samples"}[choice["data"]]
        assert choice["curriculum"] and reason in str(error), (choice, error)
        assert not path.exists()
        return False
    path = tmp()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for i, stop in enumerate([*sorted(rng.sample(range(1, whole.step), 2)), None]):
            part = go(choice, path, Net(seed=i), stop_at=stop, **options | {"dl_workers": rng.choice([0, 0, 2])})
    same_run(part, whole)
    return True
