"""A network as it is deployed: exported to C, and in several sessions of one Python process."""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

import ansorlite as al
from benchmarks import harness, networks


def python_us(
    model: al.Model, inputs: Mapping[str, torch.Tensor], sessions: int, runs: int
) -> float:
    """The wall time for each run, when one thread feeds that many sessions on their own streams."""
    each = [(model.session(), torch.cuda.Stream()) for _ in range(sessions)]
    for count in 8, runs // sessions:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for session, stream in each * count:
            with torch.cuda.stream(stream):
                session.run(inputs)
        torch.cuda.synchronize()
    return round((time.perf_counter() - began) * 1e6 / (count * sessions), 1)


def in_c(model: al.Model, runs: int) -> harness.Row:
    """The example program must pass first."""
    with tempfile.TemporaryDirectory() as folder:

        def build_and_run(main: str | Path, argument: int) -> bytes:
            sources, program = (f"{folder}/model.c", main), f"{folder}/program"
            subprocess.run(["cc", "-O2", "-I", folder, *sources, "-ldl", "-o", program], check=True)
            return subprocess.check_output([program, folder, str(argument)])

        model.export(folder, name="model")
        build_and_run(f"{folder}/model_example.c", 0)
        return dict(json.loads(build_and_run(Path(__file__).with_suffix(".c"), runs)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help=f"one of {', '.join(networks.WORKLOADS)}")
    parser.add_argument("--log", type=Path, help="a tuning log; without it the model is untuned")
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args(arguments)
    file, inputs = networks.export(options.workload)
    model = al.compile(file, inputs=inputs, precision="fp16", log=options.log)
    given = {name: torch.zeros_like(torch.as_tensor(x)).cuda() for name, x in inputs.items()}
    row = {
        "gpu": torch.cuda.get_device_name(),
        "python_run_us": python_us(model, given, 1, options.runs),
        "python_run_us_in_4_sessions": python_us(model, given, 4, options.runs),
    }
    print(json.dumps(row | in_c(model, options.runs)))


if __name__ == "__main__":
    main()
