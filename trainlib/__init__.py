"""A Jupyter-first PyTorch training library. These names and `trainlib.metrics` are the public API."""

__version__ = "0.1.0"

from . import metrics
from .callbacks.base import Callback
from .callbacks.early_stopping import EarlyStopping
from .callbacks.ema import EMA
from .data.mix import Mix
from .run import Run
from .shards.dataset import Shards
from .shards.writing import write_shards
from .tasks.base import Output
from .tasks.padded import Padded
from .training import evaluate, train, validate
from .views.visual import SimpleVisual

__all__ = [
    "train",
    "validate",
    "evaluate",
    "Run",
    "SimpleVisual",
    "Output",
    "Padded",
    "metrics",
    "Callback",
    "EarlyStopping",
    "EMA",
    "Shards",
    "write_shards",
    "Mix",
]
