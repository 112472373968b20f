"""The fusions that make a decoder's step short, each against onnxruntime."""

import numpy as np
import pytest

import ansorlite as al
from support import decoders
from support.building import program_of
from support.graphs import by_onnxruntime, ints, launches_of, model_of, normal, relative_error

WIDE = {"batch": (1, 24), "sequence": (1, 64), "past": (0, 64)}


def launches_at(program, **sizes):
    return [call for call in program.calls if call.runs_at(sizes)]


@pytest.mark.parametrize(("family", "most"), [("llama", 5), ("qwen3", 6), ("phi3", 5), ("gpt2", 6)])
def test_a_layers_step_takes_few_launches_at_any_small_batch(family, most):
    one, two = (decoders.causal_file(family, layers=n) for n in (1, 2))
    shapes = WIDE | {"sequence": (1, 8), "past": (0, 24)}
    programs = [program_of(x, shapes=shapes, precision="fp16", state="auto") for x in (one, two)]
    for batch in 1, 2, 16:
        short, long = (len(launches_at(x, batch=batch, sequence=1, past=9)) for x in programs)
        assert long - short == most


def test_fixed_sizes_get_the_same_launches():
    one, two = (decoders.causal_file("llama", layers=n) for n in (1, 2))
    shapes = {"batch": 1, "sequence": 1, "past": (0, 24)}
    programs = [program_of(x, shapes=shapes, precision="fp16", state="auto") for x in (one, two)]
    assert [len(launches_at(x, past=9)) for x in programs] == [8, 13]


def test_a_step_writes_only_its_new_keys_and_values_in_the_models_precision():
    program = program_of(decoders.causal_file("llama"), shapes=WIDE, precision="fp16", state="auto")
    assert {program.buffers[name].dtype for name in program.caches} == {"float16"}
    written = [
        y.size
        for call in launches_at(program, batch=1, sequence=1, past=40)
        for y, name in zip(call.definition.outputs, call.outputs, strict=True)
        if name in program.caches
    ]
    assert written == [2 * 64, 2 * 64]


NORMS = {
    "rms": "s = Mul(x, x); m = ReduceMean<axes=[-1]>(s); r = Sqrt(m); u = Div(x, r); n = Mul(u, g)",
    "layer": "n = LayerNormalization(x, g, b)",
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_folds_into_siblings_of_any_width_while_rows_are_few(norm, device):
    body = f"{NORMS[norm]}; p = MatMul(n, w); y = Add(p, c); q = MatMul(n, v); z = Relu(q)"
    weights = {"g": normal(64), "b": normal(64, seed=1), "c": normal(24)}
    weights |= {"w": normal(64, 24) / 8, "v": normal(64, 40) / 8}
    file = model_of(body, {"x": ["rows", 64]}, "y, z", weights)
    model = al.compile(file, shapes={"rows": (1, 40)}, precision="fp16", device=device)
    for rows, count in (1, 1), (2, 1), (16, 1), (17, 2):
        # A large mean, and values whose squares or products with the gain would overflow fp16.
        inputs = {"x": normal(rows, 64) * 3e3 + 2e4}
        got, wanted = model.run(inputs), by_onnxruntime(file, inputs)
        assert max(relative_error(got[name], wanted[name]) for name in "yz") < 2e-3
        assert sum(x.runs_at({"rows": rows}) for x in launches_of(model)) == count


def test_each_sibling_reports_its_own_bad_index():
    body = "y = Gather(w, i); z = Gather(v, i)"
    file = model_of(body, {"i": ints(0, 0)}, "y, z", {"w": normal(9, 4), "v": normal(5, 4)})
    model = al.compile(file, device="cpu")
    assert len(launches_of(model)) == 1
    with pytest.raises(al.Error, match=r"^Gather node 'z' was given"):
        model.run({"i": ints(1, 7)})


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_rotary_embedding_is_its_products_epilogue(interleaved, device):
    body = f"""p = MatMul(x, w)
        y = com.microsoft.RotaryEmbedding<interleaved={interleaved}>(p, at, cos, sin)
        z = MatMul(y, w)"""
    weights = {"w": normal(64, 64) / 8, "cos": normal(9, 8), "sin": normal(9, 8, seed=1)}
    inputs = {"x": normal(1, 3, 64), "at": ints(4, 0, 7)[None]}
    model = al.compile(file := model_of(body, inputs, "z", weights), device=device)
    assert len(launches_of(model)) == 2
    assert relative_error(model.run(inputs)["z"], by_onnxruntime(file, inputs)["z"]) < 1e-5


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter_writes_in_place(mode, device):
    body = f"""k = MatMul(x, w); present = TensorScatter<mode="{mode}">(past, k, at)
        y = ReduceSum<keepdims=0>(present, axes)"""
    shapes = {"x": [2, "new", 8], "past": [2, 6, 8], "at": ints(0, 0)}
    file = model_of(body, shapes, "y, present", {"w": normal(8, 8), "axes": ints(2)}, opset=24)
    model = al.compile(file, shapes={"new": (1, 3)}, state="auto", device=device)
    assert model.executable.package.plan.caches
    past = np.zeros((2, 6, 8), np.float32)
    for new, at in (3, ints(0, 1)), (1, ints(3, 5)), (2, ints(4, 5 if mode == "circular" else 2)):
        inputs = {"x": normal(2, new, 8), "at": at}
        wanted = by_onnxruntime(file, inputs | {"past": past})
        np.testing.assert_allclose(model.run(inputs)["y"], wanted["y"], 1e-5, 1e-5)
        past = wanted["present"]
    if mode == "linear":  # One row is full, so neither is written.
        with pytest.raises(al.Error, match="TensorScatter"):
            model.run({"x": normal(2, 2, 8), "at": ints(0, 5)})
    np.testing.assert_allclose(model.state["past"].cpu(), past, 1e-5, 1e-5)


@pytest.mark.parametrize("room", [12, "past"])
def test_grouped_query_attention_writes_in_place(room, device):
    body = """count = ReduceSum(mask, axes); less = Sub(count, one); last = Cast<to=6>(less)
        shape = Shape(mask); length = Gather(shape, one); total = Cast<to=6>(length)
        n = SimplifiedLayerNormalization(x, g)
        q = MatMul(n, wq); k = MatMul(n, wk); v = MatMul(n, wv);"""
    body += "a, present_k, present_v = com.microsoft.GroupQueryAttention"
    body += "<num_heads=4, kv_num_heads=2, do_rotary=1>"
    body += "(q, k, v, past_k, past_v, last, total, cos, sin); y = MatMul(a, wq)"
    weights = {"wq": normal(64, 64) / 8, "wk": normal(64, 32) / 8, "wv": normal(64, 32, seed=1) / 8}
    weights |= {"cos": normal(12, 8), "sin": normal(12, 8, seed=1), "g": normal(64)}
    weights |= {"axes": ints(1), "one": np.array(1)}
    ports = {"x": ["batch", "new", 64], "mask": ["batch", "total"]}
    ports |= dict.fromkeys(["past_k", "past_v"], ("batch", 2, room, 16))
    file = model_of(body, ports, "y, present_k, present_v", weights)
    file.graph.input[1].type.tensor_type.elem_type = 7
    shapes = {"batch": (1, 2), "new": (1, 4), "total": (1, 12)}
    shapes |= {"past": (0, 12)} if room == "past" else {}
    model = al.compile(file, shapes=shapes, state="auto", device=device)
    assert len(model.executable.package.plan.caches) == 2
    past = dict.fromkeys(["past_k", "past_v"], np.zeros((2, 2, 12 * (room == 12), 16), np.float32))
    mask = ints(1, 1, 1, 1, 1, 1, 0, 0).reshape(2, 4)
    for new in 4, 1, 1:
        inputs = {"x": normal(2, new, 64, seed=mask.size), "mask": mask}
        wanted = by_onnxruntime(file, inputs | past)
        live = mask[:, -new:].astype(bool)
        assert relative_error(model.run(inputs)["y"][live], wanted["y"][live]) < 1e-5
        past = {name: wanted[name.replace("past", "present")] for name in past}
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    sizes = {"batch": 1, "new": 1, "total": 6, "past": 5}
    assert sum(x.runs_at(sizes) for x in launches_of(model)) == 4
