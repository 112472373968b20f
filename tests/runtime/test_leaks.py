"""What a process holds after many runs.

Each count is taken in a new process, where no other test's threads allocate. It is of what the
allocators have handed out: the resident size also moves when nothing leaks.
"""

import ctypes
import gc
import json
import os
import subprocess
import sys

import numpy as np
import torch

import ansorlite as al
from support.graphs import model_of
from support.processes import python_path

LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def held(device):
    """Python's objects, bytes from malloc, and bytes on the GPU."""
    if device == "cuda":
        torch.cuda.synchronize()
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    mapped, in_heap = LIBC.mallinfo2().counts[4:8:3]
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return np.array([sys.getallocatedblocks(), mapped + in_heap, on_gpu])


def growth_by_run(device):
    """As it is, and then with a leak of one object and 32 bytes from malloc at each run."""
    model = al.compile(model_of("y = Neg(x)", {"x": [8]}), device=device)
    xs, kept = [torch.ones(8, device=device) for _ in range(16)], []

    def growth(runs, also=lambda: None):
        before = held(device)
        for n in range(runs):
            model(xs[n % len(xs)])
            also()
        return ((held(device) - before) / runs).tolist()

    growth(1000)
    plain = growth(100_000 if device == "cuda" else 2000)
    return plain, growth(500, lambda: kept.append(float(LIBC.malloc(32))))


def test_runs_on_ever_other_tensors_leak_nothing(device):
    environment = os.environ | {"PYTHONPATH": python_path()}
    said = subprocess.check_output([sys.executable, __file__, device], env=environment)
    (objects, on_host, on_gpu), leaking = json.loads(said)
    assert objects < 0.05 and on_host < 16 and on_gpu <= 0
    assert leaking[0] > 0.5 and leaking[1] > 16


if __name__ == "__main__":
    print(json.dumps(growth_by_run(sys.argv[1])))
