"""The time and memory that it takes to cut a file into tasks, which needs no GPU."""

from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ansorlite import extract_tasks
from ansorlite.tasks import networks


def chain(nodes: int) -> bytes:
    """Residual layers of five nodes, each with a weight of its own."""
    made, weights, x = [], [], "x"
    for n in range(nodes // 5):
        weights.append(onnx.numpy_helper.from_array(np.full((16, 16), n, np.float32), f"w{n}"))
        operands = {"MatMul": [f"w{n}"], "Relu": [], "Add": [x], "Softmax": [], "Transpose": []}
        for operator, others in operands.items():
            made.append(helper.make_node(operator, [x, *others], [x := f"{operator}{n}"]))
    ends = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [16, 16])] for n in ("x", x))
    graph = helper.make_graph(made, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def _peak_mib() -> int:
    """Unlike `getrusage`, this does not start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def cost(file: bytes) -> str:
    before, began = _peak_mib(), time.monotonic()
    extract_tasks(file)
    return f"{time.monotonic() - began:.1f} s, peak memory grew by {_peak_mib() - before} MiB"


def main() -> None:
    def report(name: str, file: bytes) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{name}: {pool.submit(cost, file).result()}", flush=True)

    for nodes in 5_000, 50_000:
        report(f"{nodes} nodes", chain(nodes))
    report("BERT-base", networks.example("bert").to_onnx())


if __name__ == "__main__":
    main()
