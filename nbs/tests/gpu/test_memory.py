"What a run holds on a real device, and what it gives back."

import gc

import psutil
import pytest
import torch
from gpu_kit import fit
from kit import At
from torch import nn

pytestmark = [pytest.mark.real, pytest.mark.alone]

SIZE = 12 * 768 * 3072 * 4  # of the weights. Each is just over a power of two.


def big_run(**more):
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in [(768, 3072), (3072, 768)] * 6))
    data = [(torch.randn(768), torch.randn(768))] * 8
    return fit(None, model, data, data, loss_fn=nn.MSELoss(), steps=4, lr=1e-5, precision="fp32", **more)


@pytest.fixture
def held():
    "The bytes that have been taken on the device since the test began. The collector is off."
    big_run()
    gc.collect()
    gc.disable()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield lambda read=torch.cuda.memory_allocated: read() - before
    gc.enable()


def test_a_run_leaves_its_weights_and_del_frees_them(held):
    run = big_run(quiet=False)
    assert SIZE <= held() < 1.1 * SIZE
    del run
    assert held() < 0.01 * SIZE


def test_a_resume_holds_one_set_of_moments(held):
    big_run(stop_at=2).resume()
    assert 4 * SIZE <= held(torch.cuda.max_memory_allocated) < 4.5 * SIZE


def test_a_snapshot_takes_its_own_size_on_the_host(held):
    resident, seen = psutil.Process().memory_info().rss, []
    big_run(callbacks=[At(4, lambda state: seen.append(psutil.Process().memory_info().rss))])
    assert seen[0] - resident < 1.4 * 3 * SIZE
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] < 0.5 * SIZE
