"""Running plans: symbols, branches, and the caller's own tensors, threads and streams."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.ir.graph import Program
from ansorlite.plan.plan import capacity
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support import zoo
from support.building import model_from, plan_of, program_of
from support.graphs import model_of, normal

d = al.define


def plan_for(task, machine):
    default = Space(task.definition, machine.target, chained=True).candidate()
    return plan_of(Program.of(task.definition), machine.target, [default])


def saved_and_loaded(plan, machine, device, folder):
    model_from(build_package(plan, machine), machine).save(folder / "model.ansor")
    return al.load(folder / "model.ansor", device=device)


def test_one_kernel_serves_every_size_of_a_symbolic_extent(device, tmp_path):
    machine = machine_for(device, None)
    plan = plan_for(zoo.build("symbolic_matmul")[0], machine)
    model = saved_and_loaded(plan, machine, device, tmp_path)
    for rows, depth in (45, 70), (1, 1), (0, 9), (17, 33):
        a, b = normal(2, rows, depth, dtype=np.float16), normal(depth, 24, dtype=np.float16)
        np.testing.assert_allclose(model(a, b), a.astype(float) @ b, rtol=2e-3, atol=2e-3)
    with pytest.raises(al.Error, match="'rows' of 'x' is 46, outside its range of 0 to 45"):
        model(normal(2, 46, 5, dtype=np.float16), normal(5, 24, dtype=np.float16))
    with pytest.raises(al.Error, match=r"must have the shape \[5, 24\], not \[6, 24\]"):
        model(normal(2, 4, 5, dtype=np.float16), normal(6, 24, dtype=np.float16))


def test_one_kernel_writes_two_outputs(device, tmp_path):
    machine = machine_for(device, None)
    plan = plan_for(zoo.build("norm_with_its_mean")[0], machine)
    model, x = saved_and_loaded(plan, machine, device, tmp_path), normal(7, 50)
    centred, mean = model(x)
    assert len(model.sources) == 1
    np.testing.assert_allclose(mean, x.mean(1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(centred, x - x.mean(1, keepdims=True), atol=1e-6)


def test_buffers_share_memory_but_never_while_both_are_live():
    program, machine = program_of("resnet18"), machine_for("cpu", "h100")
    default = Space(program.calls[-1].definition, machine.target).candidate()
    plan = plan_of(program, machine.target, [default] * len(program.calls))
    sizes = {name: capacity(plan.buffers[name]) for name in plan.offsets}
    owner = np.full(plan.arena_bytes // 256, "", object)

    def cells(name):
        return owner[plan.offsets[name] // 256 :][: sizes[name] // 256]

    for launch in plan.launches:
        for name in set(launch.outputs) & set(sizes):
            cells(name)[:] = name
        assert all((cells(name) == name).all() for name in launch.inputs if name in sizes)
    assert plan.arena_bytes < sum(sizes.values()) / 2


@pytest.mark.parametrize("descriptors", ["none", "all"])
def test_kernels_follow_the_callers_tensors_wherever_they_lie(descriptors, device):
    machine, task = machine_for(device, None), al.tasks.matmul(64, 64, 64)
    space = Space(task.definition, machine.target, chained=True)
    chosen = space.candidate(space.candidate().schedule.changed(descriptors=descriptors))
    plan = plan_of(Program.of(task.definition), machine.target, [chosen])
    model = model_from(build_package(plan, machine), machine)
    store = torch.randint(-3, 4, (12 * 4096 + 8,), device=device).half()
    starts = [*range(0, 12 * 4096, 4096), 1, 8]
    matrices = [store[start : start + 4096].view(64, 64) for start in starts]
    matrices += [matrices[0].T, matrices[1]._neg_view(), matrices[2][:1].expand(64, 64)]
    pairs = [(a, matrices[n % 3]) for n, a in enumerate(matrices * 2)]
    results = [model(a, b) for a, b in pairs]
    for (a, b), result in zip(pairs, results, strict=True):
        assert torch.equal(result.float(), a.float() @ b.float())
    a, b = matrices[:2]
    for target in matrices[5], matrices[12], matrices[13], a:  # Apart, askew, across and on `a`.
        expected = a.float() @ b.float()
        assert model.run({"x": a, "x2": b}, out={"y": target})["y"] is target
        assert torch.equal(target.float(), expected)
        store.clamp_(-3, 3)


def test_an_input_with_many_readers_may_move_at_every_call(device):
    body = "a0 = Mul(x, x);" + "".join(
        f"m{n} = MatMul(a{n}, p); a{n + 1} = Add(m{n}, x);" for n in range(5)
    )
    file = model_of(body, {"x": normal(16, 16)}, "a5", {"p": np.eye(16, dtype=np.float32)})
    model = al.compile(file, device=device)
    xs = torch.randint(9, (12, 16, 16), device=device).float()
    assert len(model.sources) == 6
    order = [*range(12), 5, 5, 5, 9, 2, 9, 2, *range(12)]
    for n, result in zip(order, [model(xs[n]) for n in order], strict=True):
        assert torch.equal(result, xs[n] * xs[n] + 5 * xs[n])


def test_a_model_keeps_none_of_the_callers_tensors(device):
    model, image = al.compile("tiny", device=device), torch.randn(1, 3, 32, 32, device=device)
    references = weakref.ref(image), weakref.ref(model(image))
    del image
    assert [reference() for reference in references] == [None, None]


@pytest.mark.gpu
def test_threads_streams_and_the_callers_own_graph_all_get_the_same_bits():
    model = al.compile("tiny", precision="fp16")
    images = [torch.randn(1, 3, 32, 32, device="cuda") for _ in range(4)]
    expected = [model(image) for image in images]
    torch.cuda.synchronize()

    def many(image):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([model(image) for _ in range(200)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(many, images), expected, strict=True):
            assert (results == wanted.cpu()).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = model(images[0])
    images[0].copy_(images[1])
    graph.replay()
    assert torch.equal(captured, expected[1])
