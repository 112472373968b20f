"""Seeded random graphs against onnxruntime, with random schedules."""

from random import Random

import numpy as np
import pytest

from ansorlite.runtime.archive import Package
from ansorlite.runtime.machine import machine_for
from support.building import model_from, plan_of, program_of, spaces_of
from support.graphs import by_onnxruntime, ints, model_of, normal

#: Later seeds also draw operators of several passes.
PLAIN_SEEDS = 60


class Grower:
    """Adds one node at a time, to a value that is usually the newest."""

    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        sizes = [
            self.random.choice([1, 2, 3, 4, 6, 9, 20])
            for _ in range(self.random.choice([2, 3, 4, 4]))
        ]
        self.inputs = {"v0": normal(*sizes, seed=seed)}
        self.shapes, self.lines, self.weights = {"v0": tuple(sizes)}, [], {}

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def node(self, x, shape):
        random, rank, w = self.random, len(shape), self.weight
        axis, seed = random.randrange(rank), len(self.weights)
        other = random.choice([name for name, s in self.shapes.items() if s == shape])
        order = random.sample(range(rank), rank)
        split = random.choice([n for n in range(1, shape[-1] + 1) if shape[-1] % n == 0])
        step = random.choice([1, 2, -1, -2])
        edges = (
            ints(random.randrange(shape[axis])),
            ints(99 if step > 0 else -99),
            ints(axis),
            ints(step),
        )
        pads = ints(*(random.choice([0, 0, 1]) for _ in range(2 * rank)))
        sizes = ints(*[-1, split, shape[-1] // split][: random.choice([2, 3])])
        picks = ints(*random.choices(range(-shape[axis], shape[axis]), k=3))
        pool = random.choice(["MaxPool", "AveragePool"])
        options = [
            lambda: f"{random.choice(['Relu', 'Tanh', 'Sigmoid', 'Neg', 'Erf'])}({x})",
            lambda: f"{random.choice(['Add', 'Mul', 'Sub', 'Max'])}({x}, {other})",
            lambda: f"Add({x}, {w(normal(*shape[axis:], seed=seed))})",
            lambda: f"Mul({x}, {w(np.float32(0.7))})",
            lambda: f"Transpose<perm={order}>({x})",
            lambda: f"Reshape({x}, {w(sizes)})",
            lambda: f"Slice({x}, {', '.join(map(w, edges))})",
            lambda: f"Pad({x}, {w(pads)}, {w(np.float32(random.choice([0, 1.5])))})",
            lambda: f"Concat<axis={axis}>({x}, {other})",
            lambda: f"Gather<axis={axis}>({x}, {w(picks)})",
            lambda: f"Softmax<axis={axis}>({x})",
            lambda: f"{random.choice(['ReduceMean', 'ReduceMax'])}<axes=[{axis}]>({x})",
            lambda: f"LayerNormalization<epsilon=0.01>({x}, {w(normal(shape[-1], seed=seed))})",
            lambda: (
                f"MatMul({x}, {w(normal(shape[-1], random.choice([5, shape[-1]]), seed=seed) / 3)})"
            ),
            lambda: f'Einsum<equation="...ik,...jk->...ij">({x}, {other})',
        ]
        if self.seed >= PLAIN_SEEDS:
            resized = ints(*shape[:-1], random.choice([2, 5, 2 * shape[-1]]))
            places = np.random.default_rng(seed).integers(-shape[axis], shape[axis], shape)
            mode = "linear" if rank == 3 else "cubic" if rank in (2, 4) else "nearest"
            k = random.randint(1, shape[axis])
            scatter = f'ScatterElements<axis={axis}, reduction="add">'
            options += 2 * [
                lambda: f"CumSum<reverse={seed % 2}>({x}, {w(np.int64(axis))})",
                lambda: f"TopK<axis={axis}, largest={seed % 2}>({x}, {w(ints(k))})",
                lambda: f'Resize<mode="{mode}">({x}, "", "", {w(resized)})',
                lambda: f"{scatter}({x}, {w(places)}, {other})",
                lambda: f"LogSoftmax<axis={axis}>({x})",
                lambda: f"ReduceLogSumExp<axes=[{axis}]>({x})",
            ]
        if rank == 4:
            groups = random.choice([n for n in (1, 2, 3, shape[1]) if shape[1] % n == 0])
            filters = (
                normal(groups * random.choice([1, 4]), shape[1] // groups, 3, 3, seed=seed) / 4
            )
            window = f"pads=[1, 1, 1, 1], strides=[{random.choice([1, 2])}, 1]"
            options += 2 * [
                lambda: f"Conv<group={groups}, {window}>({x}, {w(filters)})",
                lambda: f"{pool}<kernel_shape=[3, 3], {window}>({x})",
            ]
        return random.choice(options)()

    def model(self, outputs):
        return model_of(";".join(self.lines), self.inputs, outputs, self.weights)

    def grown(self, count):
        for _ in range(count):
            names = list(self.shapes)
            x, name = self.random.choice(names[-1:] * 6 + names[-3:]), f"v{len(names)}"
            node = self.node(x, self.shapes[x])
            self.lines.append(f"{name}{f', {name}_places' * node.startswith('TopK')} = {node}")
            self.shapes[name] = by_onnxruntime(self.model(name), self.inputs)[name].shape
        names = list(self.shapes)
        return self.model(", ".join({names[-1]: 0, self.random.choice(names[1:]): 0}))


@pytest.mark.parametrize("seed", range(PLAIN_SEEDS + 15))
def test_a_random_graph_matches_onnxruntime(seed):
    grower = Grower(seed)
    file = grower.grown(9)
    program = program_of(file)
    machine = machine_for("cpu", "h100" if seed % 2 else None, untuned=True)
    spaces = spaces_of(program, machine.target)

    def quick(space):
        """Of a few random schedules, the one that the interpreter will get through soonest."""
        return min((space.sample(grower.random) for _ in range(3)), key=lambda c: c.nest.programs)

    plan = plan_of(
        program, machine.target, [quick(spaces[call.definition]) for call in program.calls]
    )
    got = model_from(Package(plan, {}), machine).run(grower.inputs)
    for name, expected in by_onnxruntime(file, grower.inputs).items():
        scale = np.abs(expected).max() + 1
        np.testing.assert_allclose(
            got[name], expected, atol=5e-5 * scale, err_msg="\n".join(grower.lines)
        )
