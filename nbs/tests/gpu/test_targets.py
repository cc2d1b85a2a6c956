"Targets are paired and checked on the device as on the CPU, and a bad label never reaches a kernel."

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu_kit import as_on_cpu, fit
from kit import Augmented, raises, tensors
from tokens_kit import seeded
from torch import nn

X, CLASSES = tensors(40).tensors
LINE = seeded(lambda: nn.Linear(8, 1))


def test_a_column_is_paired_with_targets_that_the_loss_masks():
    def masked(preds, target):
        return ((preds - target.nan_to_num()).square() * ~target.isnan()).mean()

    table = X, X[:, 0].index_fill(0, torch.tensor(30), torch.nan)
    as_on_cpu(lambda **how: fit(None, copy.deepcopy(LINE), table, table, loss_fn=masked, **how))
    with raises(ValueError, "missing values in 1 of its 40 rows"):
        fit(None, copy.deepcopy(LINE), table, None, loss_fn=F.mse_loss)


@pytest.mark.parametrize("weight", [None, torch.ones(3)])
def test_a_label_that_is_no_class_is_refused(weight):
    (lazy := Augmented(40)).data = list(zip(X, CLASSES + 3))
    late = X, CLASSES.index_fill(0, torch.tensor(39), 3)
    for data, val in ((lazy, None), (late, None), ((X, CLASSES), lazy), ((X, CLASSES), late)):
        with raises(ValueError, "have the classes 0 to 2"):
            fit(None, nn.Linear(8, 3), data, val, loss_fn=nn.CrossEntropyLoss(weight))
    assert torch.ones(2, device="cuda").sum().item() == 2
