"""How long a saved model takes to load, and how well the profile and an exported kernel agree."""

from __future__ import annotations

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import ansorlite as al
from benchmarks import harness, networks

NETWORKS = "resnet50-1", "resnet50-32", "bert-1"
TASKS: dict[str, Callable[[], al.Task]] = {
    "matmul": lambda: al.tasks.matmul(1024, 1024, 1024),
    "softmax": lambda: al.tasks.softmax(4096, 1024),
    "attention": lambda: al.tasks.attention(4, 12, 512, 64),
}
_TRIALS = 24
_LOADING = """
import json, sys, time
import torch, ansorlite as al
load, began = al.load, time.perf_counter()
torch.zeros(1, device="cuda")
started = time.perf_counter()
load(sys.argv[1])
torch.cuda.synchronize()
print(json.dumps({"starting_cuda_s": started - began, "load_s": time.perf_counter() - started}))
"""


def network_row(workload: str, log: Path, folder: Path) -> harness.Row:
    file, inputs = networks.export(folder, workload)
    model = al.compile(file, inputs=inputs, precision="fp16", log=log)
    model.save(path := folder / "model.ansor")
    loading = json.loads(subprocess.check_output([sys.executable, "-c", _LOADING, path]))
    profile = model.profile(inputs)
    assert profile.accounted_us and profile.latency_us
    return loading | {
        "reported_us": profile.latency_us,
        "other_us": profile.accounted_us,
        "idle_us": profile.idle_us,
    }


def task_row(name: str, folder: Path) -> harness.Row:
    kernel = al.auto_schedule(TASKS[name](), _TRIALS)
    kernel.export(path := folder / f"{name}.py")
    times = runpy.run_path(str(path))["benchmark"]()
    return {"reported_us": kernel.latency_us, "other_us": statistics.median(times)}


def main(arguments: Sequence[str] | None = None) -> None:
    names = [*NETWORKS, *TASKS]
    options = harness.parser(__doc__, names).parse_args(arguments)
    results = harness.Results(options, names, names)
    with tempfile.TemporaryDirectory() as temporary:
        for name in results.lacking("ratio"):
            folder = Path(temporary)
            row = (
                task_row(name, folder) if name in TASKS else network_row(name, options.log, folder)
            )
            row["ratio"] = row["other_us"] / row["reported_us"]
            results.add(name, {key: round(value, 3) for key, value in row.items()})


if __name__ == "__main__":
    main()
