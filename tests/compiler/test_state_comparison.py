"""State is compared as one output, and only where it is live."""

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.comparison import Comparison
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.measure.tolerances import relative_error
from support.graphs import by_onnxruntime, model_of, normal


def test_each_state_counts_by_its_own_norm_and_other_outputs_count_alone():
    wanted = {"y": normal(9), "n": np.arange(4), "none": normal(0)}
    wanted |= {name: normal(9) * size for name, size in zip("abcd", (1e-6, 1, 9, 1e6), strict=True)}
    state = wanted.keys() - {"y"}
    for name, error in ("a", 0.05), ("d", 0.05), ("y", 0.1):
        got = wanted | {name: wanted[name] * 1.1}
        assert relative_error(got, wanted, state) == pytest.approx(error, rel=1e-4)
    assert relative_error(wanted | {"n": np.array([0, 1, 2, 9])}, wanted, state) == 0.25
    assert relative_error(wanted | {"b": wanted["b"] * np.nan}, wanted, state) == np.inf


@pytest.mark.parametrize("state", [None, "auto"])
def test_one_layers_cache_may_pass_the_limit_by_a_little_but_not_be_wrong(state, monkeypatch):
    monkeypatch.setattr(Comparison, "_check_meaning", lambda *_: pytest.fail("beyond the limit"))
    inputs = {"x": normal(4)} | {f"past{n}": normal(4, seed=n) for n in range(9)}
    inputs = {name.replace("past", "past_"): x for name, x in inputs.items()}
    body = "y = Neg(x); " + "; ".join(f"present_{n} = Add(past_{n}, x)" for n in range(9))
    file = model_of(body, inputs, ", ".join(["y", *(f"present_{n}" for n in range(9))]))
    fused = import_whole(open_network(file, inputs, precision="fp16", state=state))
    comparison, wanted = Comparison(fused, torch.device("cpu")), by_onnxruntime(file, inputs)

    def check(name, factor):
        return comparison._check_outputs(
            wanted | {name: wanted[name] * factor}, fused.program.weights
        )

    assert check("present_3", 1.02).error == pytest.approx(0.02 / 3, rel=1e-3)
    for name, factor in ("present_3", 1.04), ("y", 1.02):
        with pytest.raises(pytest.fail.Exception, match="beyond the limit"):
            check(name, factor)


def test_what_lies_past_the_live_length_of_a_cache_is_not_compared(device):
    inputs = {name: normal(1, 1, 16, seed=n) for n, name in enumerate("qkv")}
    inputs |= {"keys": normal(1, 1, 8, 16, seed=4), "values": normal(1, 1, 8, 16, seed=5)}
    inputs |= {"last": np.int32([3]), "total": np.array(4, np.int32)}
    attention = "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>"
    body = f"y, k2, v2 = {attention}(q, k, v, keys, values, last, total)"
    file = model_of(body, inputs, "y, k2, v2")
    fused = import_whole(open_network(file, inputs, state="auto"))
    comparison = Comparison(fused, torch.device(device))
    assert fused.program.caches and not by_onnxruntime(file, inputs)["k2"][0, 0, 4:].any()
    model = al.compile(file, state="auto", device=device)
    agreement = comparison.check_model(model.executable)
    assert agreement.error < 1e-5 and not agreement.note
