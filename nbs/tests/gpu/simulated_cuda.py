"""`install()` gives the CPU build of torch one device, `cuda:0`, whose tensors live in host memory.

torch's own:  CUDA autocast and its refusals, GradScaler, autograd, Module.to, the DataLoader's pinning thread.
Imitated:     the error for mixed devices, which operations make the host wait (`set_sync_debug_mode` reports
              them), and the unscale kernel's lack of bf16.
Absent:       streams and races, cuDNN, nn.LSTM and nn.GRU, NCCL, inductor, the profiler, real memory, and a
              generator of the device's own. It says nothing about speed.

It overwrites torch's CUDA hooks for good, so call it first, in a process of its own.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

PINNED_TORCH = "2.13.0"
SOURCE = Path(__file__).with_suffix(".cpp")


def obstacle():
    "Why the device cannot be simulated here, if it cannot."
    if torch.__version__.partition("+")[0] != PINNED_TORCH or torch.backends.cuda.is_built():
        return f"it needs the CPU build of torch {PINNED_TORCH}, and this is {torch.__version__}"
    return None if shutil.which("g++") else "it needs g++"


def built():
    "The compiled half, which is kept for each source and torch."
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{home}{torch.__version__}".encode()).hexdigest()[:16]
    library = Path(__file__).with_name("__pycache__") / f"simulated_cuda-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{home}/include", SOURCE]
            command += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu", "-o", f"{scratch}/new.so"]
            subprocess.run(command, check=True)
            os.replace(f"{scratch}/new.so", library)
    return library


class Idle(contextlib.nullcontext):
    "A stream, an event or a choice of device. Work is done as soon as it is asked for, so none has anything to do."

    def __init__(self, *args, **kwargs):
        super().__init__()

    def wait_stream(self, stream):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


class Generator:
    "The device draws from the CPU's generator."

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def graphsafe_get_state(self):
        return self


def returning(value):
    return lambda *args, **kwargs: value


def _replace_torch_cuda(compiled):
    properties = types.SimpleNamespace(name="simulated", major=8, minor=0, total_memory=2**34, multi_processor_count=40)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": Idle(),
        "stream": Idle(),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "memory_reserved": 0,
    }
    for name in "_lazy_init set_device synchronize empty_cache manual_seed manual_seed_all set_rng_state".split():
        answers[name] = None
    for name, answer in answers.items():
        setattr(torch.cuda, name, returning(answer))
    for name in ("Stream", "Event", "device"):
        setattr(torch.cuda, name, type(name, (Idle,), {}))
    torch.cuda.default_generators = (Generator(),)
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_sync_debug_mode = lambda mode: compiled.set_sync_debug_mode(["default", "warn", "error"].index(mode))


def _storage_on_host(storage):
    if not storage.is_cuda:
        return storage
    copy = torch.UntypedStorage(storage.nbytes())
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
    return copy


def _cloned_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _storage_on(storage, *, device, non_blocking=False):
    return torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).to(device).untyped_storage()


def _rebuilt_tensor(storage, *layout):
    raw = storage._untyped_storage
    return torch.empty(0, dtype=storage.dtype, device=raw.device).set_(raw, *layout)


_kernels = []  # a torch.library.Library takes its kernels with it when it is collected


def _mend_softmax():
    "CUDA's softmax takes fp16 and gives fp32 in one kernel, which the CPU lacks."
    _kernels.append(library := torch.library.Library("aten", "IMPL"))
    for name, op in {"softmax.int": torch._softmax, "log_softmax.int": torch._log_softmax}.items():
        library.impl(name, lambda x, dim, dtype=None, op=op: op(x.to(dtype or x.dtype), dim, False), "AutogradCUDA")


def install():
    if reason := obstacle():
        raise RuntimeError(f"CUDA cannot be simulated: {reason}.")
    compiled = ctypes.PyDLL(str(built()))
    compiled.install()
    _replace_torch_cuda(compiled)
    _mend_softmax()
    torch.Tensor.record_stream = returning(None)
    torch.UntypedStorage.cpu = _storage_on_host
    torch.UntypedStorage.clone = _cloned_storage
    torch.UntypedStorage.to = _storage_on
    torch._utils._rebuild_tensor = _rebuilt_tensor
    torch._C._accelerator_getDeviceIndex = returning(0)
    torch.autograd.set_multithreading_enabled(False)  # autograd has no thread for the device


def run_suite(*options):
    "Run pytest on this folder, in a process that has the device."
    if reason := obstacle():
        assert not os.environ.get("TRAINLIB_NO_SKIPS"), f"CUDA cannot be simulated: {reason}."
        return print(f"Skipped the GPU suite: {reason}.", file=sys.__stdout__, flush=True)
    command = [sys.executable, "-m", "pytest", SOURCE.parent, "--simulated", "-q", "--tb=short", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    print(f"The GPU suite, simulated: {done.stdout.splitlines()[-1]}", file=sys.__stdout__, flush=True)
