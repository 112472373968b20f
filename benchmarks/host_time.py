"""How long a call on GPU tensors keeps the host busy, whatever moves or changes its size.

The networks are small, since that time does not depend on what their kernels do.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import torch

import ansorlite as al

Calls = Sequence[dict[str, torch.Tensor]]

_WIDTH, _CALLS = 64, 200
#: A range of one bucket, with room for a new size at every call.
_LOW, _HIGH = 513, 1024
_ADDRESSES = 16  # More sets of tensors than a model keeps graphs for.


def _network(inputs: str, outputs: str, body: Sequence[str]) -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["": 17]>'
    file = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {' '.join(body)} }}")
    weight = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32) / 16
    file.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return file


def chain(inputs: int, outputs: int, rows: int | str, layers: int = 12) -> onnx.ModelProto:
    """Each layer reads one of the inputs after the first, as attention reads a mask."""
    body = ["h0 = MatMul(x0, w)"]
    for n in range(layers):
        added = f"x{1 + n % (inputs - 1)}" if inputs > 1 else f"h{n}"
        body += f"m{n} = MatMul(h{n}, w)", f"h{n + 1} = Add(m{n}, {added})"
    body += (f"y{n} = MatMul(h{layers - n}, w)" for n in range(outputs))
    ends = (
        ", ".join(f"float[{rows}, {_WIDTH}] {letter}{n}" for n in range(count))
        for letter, count in (("x", inputs), ("y", outputs))
    )
    return _network(next(ends), next(ends), body)


def decoder(layers: int = 12) -> onnx.ModelProto:
    """Each layer attends to a cache that grows by one row at each call."""
    body = ["h0 = MatMul(x0, w)"]
    for n in range(layers):
        body += [
            f"k{n} = MatMul(h{n}, w) present{n} = Concat<axis=0>(past{n}, k{n})",
            f"t{n} = Transpose(present{n}) s{n} = MatMul(h{n}, t{n}) p{n} = Softmax(s{n})",
            f"h{n + 1} = MatMul(p{n}, present{n})",
        ]
    pasts = "".join(f", float[past, {_WIDTH}] past{n}" for n in range(layers))
    presents = "".join(f", float[total, {_WIDTH}] present{n}" for n in range(layers))
    return _network(
        f"float[1, {_WIDTH}] x0{pasts}", f"float[1, {_WIDTH}] h{layers}{presents}", body
    )


def host_us(model: al.Model, calls: Calls, kept: int) -> float:
    """The median over calls that each find the GPU idle. The last `kept` results stay alive."""
    times, results = [], deque[Mapping[str, torch.Tensor]](maxlen=kept)
    for inputs in calls:
        torch.cuda.synchronize()
        began = time.perf_counter()
        result = model.run(inputs)
        times.append(time.perf_counter() - began)
        results.append(result)
    return round(statistics.median(times) * 1e6, 1)


def _row(model: al.Model, rows: Callable[[int], int]) -> dict[str, float]:
    """`rows` maps a number that no other call has to the inputs' first dimension."""
    found = {}
    for column, count in ("same", 1), ("moving", _ADDRESSES):
        model.reset()
        store = torch.randn(count, len(model.inputs), _HIGH, _WIDTH, device="cuda")
        sizes = (rows(2 * n + (count > 1)) for n in range(_CALLS))
        calls = [
            dict(zip(model.inputs, store[n % count, :, :size], strict=True))
            for n, size in enumerate(sizes)
        ]
        found[column] = host_us(model, calls, count)
    return found


ROWS: dict[str, Callable[[], dict[str, float]]] = {
    "2 tensors": lambda: _row(al.compile(chain(1, 1, 16)), lambda _: 16),
    "4 tensors": lambda: _row(al.compile(chain(3, 1, 16)), lambda _: 16),
    "8 tensors": lambda: _row(al.compile(chain(4, 4, 16)), lambda _: 16),
    "4 tensors, new sizes": lambda: _row(
        al.compile(chain(3, 1, "n"), shapes={"n": (_LOW, _HIGH)}), lambda n: _LOW + n
    ),
    "8 tensors, new sizes": lambda: _row(
        al.compile(chain(4, 4, "n"), shapes={"n": (_LOW, _HIGH)}), lambda n: _LOW + n
    ),
    "12 growing states": lambda: _row(
        al.compile(
            decoder(),
            shapes={"past": (0, _CALLS)},
            state={f"present{n}": f"past{n}" for n in range(12)},
        ),
        lambda _: 1,
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {list(ROWS)}; all by default")
    for name in parser.parse_args(arguments).rows or ROWS:
        print(
            json.dumps({"row": name, "gpu": torch.cuda.get_device_name()} | ROWS[name]()),
            flush=True,
        )


if __name__ == "__main__":
    main()
