"""Seeded tasks for the cost model to learn from, and those that it must never see."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from random import Random

import torch

import ansorlite as al
from ansorlite.frontend.operators import arithmetic, products, reductions, windows
from ansorlite.ir import dtypes
from ansorlite.ir.define import Tensor, maximum, placeholder, sigmoid, softmax
from ansorlite.ir.index import highest
from ansorlite.tasks import networks

HELD_OUT = Path(__file__).parent.parent / "cost_model" / "held_out.json"
_MOST_ELEMENTS, _MOST_FLOPS, _LEAST_ELEMENTS = 1 << 25, 3e10, 1 << 12
_CHANNELS = 16, 24, 32, 40, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 1024
_WIDTHS = 128, 192, 256, 384, 512, 640, 768, 1000, 1024, 1280, 1536, 2048, 3072, 4096
_ROWS = 1, 4, 16, 49, 77, 128, 196, 256, 384, 577, 1024, 1500, 2048, 4096, 8192


class _Draw:
    """One task in the making."""

    def __init__(self, random: Random) -> None:
        self.pick = random.choice
        self.precision = self.pick(["fp16"] * 7 + ["bf16", "tf32", "fp32"])
        self.dtype = dtypes.PRECISIONS[self.precision]
        self.inputs: list[Tensor] = []

    def data(self, *shape: int, weight: bool = False) -> Tensor:
        dtype = "float32" if weight and len(shape) == 1 else self.dtype
        self.inputs.append(placeholder(shape, dtype, constant=weight))
        return self.inputs[-1]

    def image(self, channels: int, rank: int = 2) -> Tensor:
        sides = {1: (128, 500, 3000), 2: (7, 10, 14, 20, 28, 40, 56, 80, 112), 3: (8, 14, 24)}
        shape = [self.pick(sides[rank])] * rank
        stored = self.data(self.pick((1, 1, 2, 4, 16, 64)), *shape, channels)
        return stored.transpose(0, rank + 1, *range(1, rank + 1))

    def add_epilogue(self, y: Tensor) -> Tensor:
        """Add a bias along the last dimension, perhaps a residual, and an activation."""
        y = y + self.data(highest(y.shape[-1]), weight=True)
        if self.pick((False, False, True)):
            y = y + self.data(*map(highest, y.shape))
        activations: Sequence[Callable[[Tensor], Tensor]] = (
            arithmetic.identity,
            arithmetic.gelu,
            lambda x: maximum(x, 0),
            lambda x: x * sigmoid(x),
        )
        return self.pick(activations)(y)


def _channels_last(y: Tensor) -> Tensor:
    return y.transpose(0, *range(2, y.rank), 1)


def linear(draw: _Draw) -> Tensor:
    depth = draw.pick(_WIDTHS)
    x, w = draw.data(draw.pick(_ROWS), depth), draw.data(depth, draw.pick(_WIDTHS), weight=True)
    return draw.add_epilogue(products.matmul(x, w))


def batched(draw: _Draw) -> Tensor:
    batch, (m, n, k) = draw.pick((1, 8, 48)), (draw.pick(_ROWS[2:]) for _ in range(3))
    return products.matmul(draw.data(batch, m, k), draw.data(batch, k, n))


def convolution(draw: _Draw, depthwise: bool = False) -> Tensor:
    rank, channels = draw.pick((1, 2, 2, 2, 2, 2, 3)), draw.pick((3, *_CHANNELS))
    groups = channels if depthwise else draw.pick((1, 1, 1, 1, 4)) if channels > 3 else 1
    size = draw.pick((3, 3, 5, 7) if depthwise or channels == 3 else (1, 1, 3, 3, 5))
    x, filters = draw.image(channels, rank), channels if depthwise else draw.pick(_CHANNELS)
    w = draw.data(filters, channels // groups, *[size] * rank, weight=True)
    return _convolve(draw, x, w, groups)


def _convolve(draw: _Draw, x: Tensor, w: Tensor, groups: int) -> Tensor:
    rank, size = w.rank - 2, highest(w.shape[-1])
    strides, pads = [draw.pick((1, 1, 2))] * rank, [size // 2] * 2 * rank
    return draw.add_epilogue(
        _channels_last(windows.conv(x, w, strides=strides, pads=pads, group=groups))
    )


def depthwise(draw: _Draw) -> Tensor:
    return convolution(draw, depthwise=True)


def grouped(draw: _Draw) -> Tensor:
    """Many narrow groups, which fill a dot's blocks badly."""
    groups, width = draw.pick((4, 8, 16, 32, 64)), draw.pick((2, 4, 4, 8, 8, 16, 24, 32, 48, 64))
    x, size = draw.image(groups * width), draw.pick((1, 3, 3, 3, 3, 3, 5))
    w = draw.data(groups * width * draw.pick((1, 1, 1, 2)), width, size, size, weight=True)
    return _convolve(draw, x, w, groups)


def upsampling(draw: _Draw) -> Tensor:
    channels = draw.pick(_CHANNELS)
    x, w = draw.image(channels), draw.data(channels, draw.pick(_CHANNELS), 4, 4, weight=True)
    return draw.add_epilogue(
        _channels_last(windows.conv_transpose(x, w, strides=[2, 2], pads=[1] * 4))
    )


def attention(draw: _Draw) -> Tensor:
    batch, heads, depth = draw.pick((1, 1, 4, 16)), draw.pick((4, 8, 16)), draw.pick((32, 64, 128))
    keys, mask = draw.pick(_ROWS[3:]), draw.pick(("none", "causal", "padding"))
    queries = draw.pick((keys, keys, keys, 1, 100))
    q, k, v = (draw.data(batch, rows, heads * depth) for rows in (queries, keys, keys))
    bias = draw.data(batch, 1, 1, keys) if mask == "padding" else None
    counts = {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": mask == "causal"}
    return products.attention(q, k, v, bias, **counts)[0]


def rows(draw: _Draw) -> Tensor:
    width, kind = draw.pick((*_WIDTHS, 8192, 32000)), draw.pick(("softmax", "layer", "rms"))
    x = draw.data(draw.pick(_ROWS), width)
    if kind == "softmax":
        return softmax(x)
    gain = draw.data(width, weight=True)
    return reductions.rms_norm(x, gain) if kind == "rms" else reductions.layer_norm(x, gain)[0]


def pooling(draw: _Draw) -> Tensor:
    x, size = draw.image(draw.pick(_CHANNELS)), draw.pick((0, 2, 3))
    if not size:
        return reductions.global_average_pool(x)
    pool = draw.pick((windows.max_pool, windows.average_pool))
    return _channels_last(pool(x, kernel_shape=[size] * 2, strides=[2, 2], pads=[size % 2] * 4))


def elementwise(draw: _Draw) -> Tensor:
    x = draw.image(draw.pick(_CHANNELS))
    return draw.add_epilogue(draw.pick((x, _channels_last(x), _channels_last(x))))


_KINDS = (
    *(linear, convolution, attention, rows, depthwise, linear),
    *(convolution, pooling, elementwise, batched, convolution, upsampling),
)


def draw_tasks(
    seed: str, count: int, kinds: Sequence[Callable[[_Draw], Tensor]] = _KINDS
) -> list[al.Task]:
    """Distinct tasks of each kind in turn, each small enough to check in a moment."""
    random, tasks = Random(seed), dict[str, al.Task]()
    while len(tasks) < count:
        kind, draw = kinds[len(tasks) % len(kinds)], _Draw(random)
        y = kind(draw).astype(draw.dtype)
        name = f"{kind.__name__} {'x'.join(map(str, y.shape))} {draw.precision} #{len(tasks)}"
        task = al.tasks.define(draw.inputs, y, name=name, precision=draw.precision)
        largest = max(highest(x.size) for x in task.definition.inputs + task.definition.stages)
        slowdown = 8 if draw.precision == "fp32" else 1
        if _LEAST_ELEMENTS <= largest <= _MOST_ELEMENTS and task.flops * slowdown <= _MOST_FLOPS:
            tasks.setdefault(task.key, task)
    return list(tasks.values())


def is_product_in(precisions: Collection[str], task: al.Task) -> bool:
    """Of a drawn task, by its name. A small one takes the time of a launch on any schedule."""
    kind, _, precision, _ = task.name.split()
    products = linear, batched, convolution, upsampling, attention
    return precision in precisions and kind in [x.__name__ for x in products] and task.flops > 1e8


def held_out_tasks() -> list[al.Task]:
    return draw_tasks("held out", 20)


def held_out_networks() -> dict[str, networks.Example]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
        return {
            "resnext50_32x4d, batch 8": networks._torchvision("resnext50_32x4d", 8),
            "bert-medium, 4 x 192": networks.bert(4, 192, num_hidden_layers=8, **sizes),
        }


def held_out_keys() -> set[str]:
    return {key for keys in json.loads(HELD_OUT.read_text()).values() for key in keys}


def training_tasks(count: int) -> list[al.Task]:
    """`count` tasks of the held-out kinds, and a sixth as many grouped convolutions."""
    banned, tasks = held_out_keys(), draw_tasks("training", count)
    tasks += draw_tasks("grouped", count // 6, [grouped])
    return [task for task in tasks if task.key not in banned]
