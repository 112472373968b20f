"""Users' logs are keyed on these digests, so each is pinned in `digests.json`.

A task's key never changes. A kernel's digest changes only with the code that runs: then
`cd tests && python -m formats.test_digests` pins it anew, and the changelog names the kind.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ansorlite as al
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.sketches.space import Space
from support.building import program_of
from support.graphs import model_of, normal

PINS = Path(__file__).with_name("digests.json")

CATALOGUE = {
    "matmul": lambda: al.tasks.matmul(2048, 2048, 1024),
    "skinny": lambda: al.tasks.matmul(4, 768, 3072, dtype="float32"),
    "conv2d": lambda: al.tasks.conv2d(8, 28, 28, 128, 128, 3, padding=1),
    "depthwise": lambda: al.tasks.conv2d(8, 28, 28, 96, 96, 3, padding=1, groups=96),
    "attention": lambda: al.tasks.attention(2, 8, 512, 64, causal=True),
    "softmax": lambda: al.tasks.softmax(512, 1000, dtype="bfloat16"),
    "layer_norm": lambda: al.tasks.layer_norm(512, 768),
}
_JOINED = "a = MatMul(x, w); b = Tanh(x); c = Concat<axis=1>(a, b); y = MatMul(c, v)"
_WEIGHTS = {"w": normal(64, 32), "v": normal(96, 16)}
NETWORKS = {
    "tiny": lambda: program_of("tiny", precision="fp16"),
    "joined": lambda: program_of(
        model_of(_JOINED, {"x": (128, 64)}, "y", _WEIGHTS), precision="tf32"
    ),
    "ranged": lambda: program_of(
        model_of("a = MatMul(x, w); y = Softmax(a)", {"x": ("n", 64)}, "y", _WEIGHTS),
        shapes={"n": (1, 1024)},
        precision="bf16",
    ),
    "embedding": lambda: program_of(
        model_of("y = Gather(w, ids)", {"ids": np.zeros(40, np.int64)}, "y", _WEIGHTS)
    ),
}


def keys_and_definitions(name):
    if name in CATALOGUE:
        return None, [CATALOGUE[name]().definition]
    program = NETWORKS[name]()
    return program.key, list(program.weights)


def digest_of(definition, schedule):
    space = Space(definition, TARGETS["h100"], chained=True)
    if schedule.is_library:  # Its digest covers the version of torch.
        spec = space.candidate(schedule).spec
        return replace(spec, library=replace(spec.library, version="torch-2.11.0")).digest
    return space.candidate(schedule).spec.digest


@pytest.mark.parametrize("name", [*CATALOGUE, *NETWORKS])
def test_keys_and_digests_are_the_pinned_ones(name):
    pinned = json.loads(PINS.read_text())[name]
    network, definitions = keys_and_definitions(name)
    assert network == pinned["network"]
    assert [definition.key for definition in definitions] == list(pinned["tasks"])
    for definition in definitions:
        for kernel in pinned["tasks"][definition.key]:
            schedule = Schedule.from_json(kernel)
            assert digest_of(definition, schedule) == kernel["digest"], schedule


def pin_kernels_anew():
    pins = json.loads(PINS.read_text())
    for name, pinned in pins.items():
        for definition in keys_and_definitions(name)[1]:
            for kernel in pinned["tasks"][definition.key]:
                kernel["digest"] = digest_of(definition, Schedule.from_json(kernel))
    lines = json.dumps(pins).replace('{"sketch"', '\n  {"sketch"').replace("}]}}, ", "}]}},\n")
    PINS.write_text(lines + "\n")


if __name__ == "__main__":
    pin_kernels_anew()
