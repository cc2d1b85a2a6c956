"""A Jupyter-first PyTorch training library. These names and `trainlib.metrics` are the public API."""

__version__ = "0.1.0"

from . import metrics
from .callbacks.early_stopping import EarlyStopping
from .callbacks.ema import EMA
from .callbacks.generate import Generate
from .callbacks.gradient_health import GradientHealth
from .callbacks.notify import Notify
from .callbacks.spike_guard import SpikeGuard
from .callbacks.tensorboard import TensorBoard
from .callbacks.wandb import WandB
from .callbacks.worst_cases import WorstCases
from .data.buckets import Buckets
from .data.chats import Chats
from .data.curriculum import Curriculum
from .data.frames import Table
from .data.mix import Mix
from .data.packing import Packed
from .run import Run
from .loop.callback import Callback
from .shards.dataset import Shards
from .shards.images import Images
from .shards.writing import write_shards
from .step.phases import Phases
from .tasks.base import Output
from .tasks.padded import Padded
from .tasks.preferences import DPO
from .tasks.tokens import CompoundTokens, NextToken
from .tools.comparing import compare
from .tools.lr_search import lr_find
from .tools.profiling import profile
from .api import evaluate, predict, train, validate
from .views.visual import SimpleVisual
from .former_names import provide_former_names

provide_former_names()

__all__ = [
    "train",
    "validate",
    "evaluate",
    "predict",
    "Run",
    "compare",
    "profile",
    "SimpleVisual",
    "Output",
    "Padded",
    "Packed",
    "Phases",
    "NextToken",
    "CompoundTokens",
    "Curriculum",
    "Buckets",
    "Generate",
    "metrics",
    "Callback",
    "EarlyStopping",
    "EMA",
    "WorstCases",
    "GradientHealth",
    "SpikeGuard",
    "TensorBoard",
    "WandB",
    "Notify",
    "lr_find",
    "Shards",
    "write_shards",
    "Mix",
    "Table",
    "Images",
    "Chats",
    "DPO",
]
