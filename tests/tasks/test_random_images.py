"""Random image networks, fused as if they were large, against onnxruntime."""

from random import Random

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.frontend.operators import few_filters, image_norms, stem, windows
from ansorlite.measure.simulation import simulate
from ansorlite.tasks import joining, pieces, prologue_kinds
from support.building import program_of
from support.graphs import by_onnxruntime, ints, model_of, normal, relative_error

NEAREST = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    for module, name in (
        *((module, "_MANY_TERMS") for module in (few_filters, stem, windows)),
        *((prologue_kinds, name) for name in ("_MANY_ROWS", "_LARGE_IMAGE")),
        *((image_norms, name) for name in ("_FILLING", "_SMALL_GROUP")),
        (joining, "_LARGE"),
    ):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(pieces, "_FEWEST_PLACES", 2)


class Network:
    """Each image is a name with its channels and its side."""

    def __init__(self, seed):
        self.random, self.lines, self.weights = Random(seed), [], {}
        channels = self.random.choice([3, 32])
        self.inputs, self.images = {"x": normal(2, channels, 16, 16)}, [("x", channels, 16)]

    def given(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def drawn(self, *shape, scale=1.0):
        return self.given(normal(*shape, seed=len(self.weights)) * np.float32(scale))

    def node(self, operator, *inputs):
        self.lines.append(f"t{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def conv(self, x, channels, side):
        choose = self.random.choice
        size, stride = choose([1, 1, 3, 3, 7]), choose([1, 1, 2]) if side > 4 else 1
        groups, width = (channels, channels) if choose(range(5)) == 0 else (1, choose([2, 16, 128]))
        depth = channels // groups
        w = self.drawn(width, depth, size, size, scale=depth**-0.5 / size)
        attributes = f"group={groups}, pads={[size // 2] * 4}, strides={[stride] * 2}"
        return self.node(f"Conv<{attributes}>", x, w, self.drawn(width)), width, side // stride

    def concat(self, x, channels, side):
        others = [each for each in self.images[:-1] if each[2] == side] or self.images[-1:]
        parts = [(x, channels, side), *self.random.choices(others, k=self.random.choice([1, 2]))]
        parts = [part for part in self.random.sample(parts, len(parts)) if part[2] == side]
        return self.node("Concat<axis=1>", *(p[0] for p in parts)), sum(p[1] for p in parts), side

    def halves(self, x, channels, side):
        cuts = (0, channels // 2), (channels // 2, channels)
        for start, stop in cuts if channels > 3 else ():
            name = self.node("Slice", x, *(self.given(ints(n)) for n in (start, stop, 1)))
            self.images.append((name, stop - start, side))
        return self.images.pop() if channels > 3 else (x, channels, side)

    def doubled(self, x, channels, side):
        scales = self.given(np.array([1, 1, 2, 2], np.float32))
        return (
            (self.node(f"Resize<{NEAREST}>", x, "", scales), channels, 2 * side)
            if side < 32
            else (x, channels, side)
        )

    def batch_norm(self, x, channels, side):
        variance = self.given(1 + normal(channels) ** 2)
        y = self.node("BatchNormalization", x, *(self.drawn(channels) for _ in "abc"), variance)
        return self.node("Relu", y), channels, side

    def group_norm(self, x, channels, side):
        norm = f"GroupNormalization<num_groups={2 - channels % 2}>"
        return self.node(norm, x, self.drawn(channels), self.drawn(channels)), channels, side

    def pool(self, x, channels, side):
        return self.node("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>", x), channels, side

    def file(self):
        kinds = [self.conv] * 6 + [self.concat] * 3
        kinds += self.halves, self.doubled, self.batch_norm, self.group_norm, self.pool
        for kind in self.random.choices(kinds, k=9):
            self.images.append(
                kind(*self.images[self.random.choice([-1, -1, -1, -2]) % len(self.images)])
            )
        flat = self.given(ints(2, -1))
        ends = (self.node("Reshape", self.conv(*each)[0], flat) for each in self.images[-2:])
        body = f"y = Concat<axis=1>({', '.join(ends)})"
        return model_of(";".join([*self.lines, body]), self.inputs, "y", self.weights, opset=21)


@pytest.mark.parametrize("seed", range(16))
def test_fused_formulas_are_right(seed):
    network = Network(seed)
    file, inputs = network.file(), network.inputs
    got = simulate(program_of(file, precision="fp16"), inputs, torch.device("cpu")).outputs["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 5e-3


@pytest.mark.parametrize("seed", range(16, 19))
def test_their_kernels_are_right(seed, device):
    network = Network(seed)
    file, inputs = network.file(), network.inputs
    got = al.compile(file, precision="fp16", device=device).run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 5e-3
