"""A decoder's kernels, under the schedules that a GPU may get."""

from functools import cache
from random import Random

import pytest
import torch

import ansorlite as al
from ansorlite.ir.extents import highest_sizes
from ansorlite.measure.bench import Bench
from ansorlite.measure.samples import sample_inputs
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build
from ansorlite.runtime.device import Scratch
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from support import decoders
from support.building import program_of
from support.graphs import ints, model_of, normal

H100 = TARGETS["h100"]
SHAPES = {"batch": (1, 3), "sequence": (1, 12), "past": (0, 300)}
#: The family, the new tokens in all, and a word in the call's label.
KERNELS = {
    "siblings, one row": ("llama", 1, "Concat batchx2"),
    "siblings, a few rows": ("llama", 3, "Concat batchx2"),
    "siblings, a prompt": ("llama", 30, "Concat batchx2"),
    "attention, a prompt": ("llama", 30, "Softmax"),
    "gate and up, one row": ("phi3", 1, "Sigmoid"),
    "gate and up, a few rows": ("llama", 3, "Sigmoid"),
    "a layer norm, one row": ("gpt2", 1, "Tanh"),
    "grouped attention": ("llama", 3, "Softmax"),
    "attention with one query": ("phi3", 1, "Softmax"),
}


@cache
def definition_of(name):
    family, rows, word = KERNELS[name]
    file = decoders.causal_file(family, max_position_embeddings=512)
    program = program_of(file, shapes=SHAPES, precision="fp16", state="auto")
    sizes = {"batch": min(rows, 3), "sequence": -(-rows // 3), "past": 290}
    return next(x.definition for x in program.calls if x.runs_at(sizes) and word in x.label)


def candidates(name, count, target=H100):
    space, random = Space(definition_of(name), target, chained=True), Random(name)
    return [space.candidate(), *(space.sample(random) for _ in range(count))]


@pytest.mark.parametrize("name", KERNELS)
def test_random_schedules_are_right_in_the_interpreter(name):
    definition = definition_of(name)
    bench = Bench(definition, open_device("cpu"), highest_sizes(definition.symbols))
    for candidate in candidates(name, 2):
        assert bench.check_sample(candidate.spec, tiles=5) is None, candidate.spec.source


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_random_schedules_are_right_on_the_gpu(name):
    gpu = open_device("cuda")
    bench = Bench(definition_of(name), gpu)
    for spec in (candidate.spec for candidate in candidates(name, 6, gpu.target)):
        if (binary := build(spec, gpu.target.arch)).misfit(gpu.target) is None:
            assert bench.check(spec, binary) is None, spec.source


@pytest.mark.parametrize("name", [name for name in KERNELS if "one row" in name])
def test_one_row_loads_its_weights_before_it_waits(name):
    (default,) = candidates(name, 0)
    assert build(default.spec, 90).spilled_bytes == 0
    before, after = default.source.split("gdc_wait()")[:2]
    after = after.split("tl.store")[0]
    assert "tl.load(w2_ptr" in before and "tl.load(w" not in after
    assert "tl.load(x" not in before


@pytest.mark.parametrize(
    "name", [name for name in KERNELS if "attention" in name and "prompt" not in name]
)
def test_attention_splits_over_keys_and_reads_only_live_ones(name):
    definition, (default,) = definition_of(name), candidates(name, 0)
    assert default.spec.grid[1] > 1 and build(default.spec, 90).misfit(H100) is None
    sizes, cpu = {s.name: s.low for s in definition.symbols}, open_device("cpu")
    inputs, results = sample_inputs(definition, sizes, cpu.where), []
    live = next(x for x in inputs if not x.is_floating_point()).shape[-1]
    for dead in 0.0, torch.nan:
        for held in (x for x in inputs if x.ndim == 4 and x.shape[2] > live):
            held[:, :, live:] = dead
        results.append(torch.empty_like(inputs[0], dtype=torch.float16))
        cpu.bind(default.spec, None, [*inputs, results[-1]], sizes, Scratch(cpu.where))()
    assert results[0].any() and torch.equal(*results)


def test_a_length_that_is_data_ends_attentions_loop():
    body = 'y = Attention(q, k, v, "", "", "", lengths)'
    inputs = {"q": (2, 8, 1, 32), "k": (2, 2, 512, 32), "v": (2, 2, 512, 32), "lengths": ints(0, 0)}
    (definition,) = program_of(model_of(body, inputs, opset=24), precision="fp16").weights
    space = Space(definition, H100)
    split = space.candidate(space.candidate().schedule.changed(split=4, block_k=32))
    assert (
        split.schedule.knobs["skip_masked"] and "index" in split.source.split(" in range(")[1][:60]
    )
    assert Bench(definition, open_device("cpu")).check(split.spec, None) is None


def test_products_of_one_operand_share_their_loop():
    space = Space(definition_of("gate and up, a few rows"), H100)
    source = space.candidate(space.candidate().schedule.changed(block_k=32, split=1)).source
    assert (source.count("for k_step"), source.count("tl.dot(")) == (1, 2)


def test_a_rotary_pair_is_one_dot_of_twice_the_width():
    (default,) = candidates("siblings, a prompt", 0)
    apart = Space(default.nest.definition, H100).candidate(default.schedule.changed(pair_up=False))
    assert (default.source.count("tl.dot("), apart.source.count("tl.dot(")) == (3, 5)
    assert default.spec.packings == apart.spec.packings


def test_sibling_products_take_turns_in_the_same_shared_memory():
    x, weights = {"x": (154, 768)}, {"wq": normal(768, 1024), "wk": normal(768, 256)}
    texts = {"q": "q = MatMul(x, wq)", "q, k": "q = MatMul(x, wq); k = MatMul(x, wk)"}
    knobs = {"block_m": 128, "block_n": 128, "block_k": 128, "stages": 3, "split": 1}
    needs = []
    for outputs, text in texts.items():
        (task,) = al.extract_tasks(model_of(text, x, outputs, weights), precision="fp16")
        space = Space(task.definition, H100, chained=True)
        needs.append(build(space.candidate(Schedule.of("contract", knobs)).spec, 90).shared_memory)
    assert needs[1] == needs[0] > 64 << 10
