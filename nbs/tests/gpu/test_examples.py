"The README's example and the quickstart, as they are written, and the checks that ship with the package."

import json
import re

import pytest
import torch
from kit import HERE

from trainlib.bench import cuda


def ran_in_fp16(names):
    summary = (names["run"].path / "log.txt").read_text()
    return next(names["model"].parameters()).is_cuda and "on cuda:0 in fp16" in summary


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (HERE.parent.parent / "README.md").read_text(encoding="utf-8")
    first, second = re.findall(r"``` ?python\n(.*?)```", readme, re.DOTALL)
    exec(first, names := {})
    assert ran_in_fp16(names) and names["run"].best["val_loss"] < 0.2
    exec(second, names)
    assert ran_in_fp16(names) and names["run"].history.val_accuracy.iloc[-1] > 0.85


def test_quickstart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "quickstart"}
    for cell in json.loads((HERE.parent / "guides" / "quickstart.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert ran_in_fp16(names) and names["scores"]["accuracy"] >= 0.97


NEEDS = {
    cuda.micro_bs_survives_exhaustion: [pytest.mark.real, pytest.mark.alone],
    cuda.two_gpus_match_one: [pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")],
}


@pytest.mark.parametrize("check", [pytest.param(check, marks=NEEDS.get(check, ())) for check in cuda.CHECKS])
def test_shipped_check(check, tmp_path):
    check(str(tmp_path), "cuda")
