"""Long chains of operators that move elements give kernels of a bounded size."""

import numpy as np
import pytest

import ansorlite as al
from support.building import program_of
from support.graphs import by_onnxruntime, integers, ints, launches_of, model_of, normal

X = {"x0": normal(1, 20, 2, 6)}
WEIGHTS = {
    "groups": ints(1, 4, 5, 2, 6),
    "whole": ints(1, 20, 2, 6),
    "order": np.random.default_rng(0).permutation(20),
    "places": integers(-20, 20, 1, 20, 2, 6),
    "pads": ints(0, 1, 0, 0, 0, 0, 0, 0),
    **{name: ints(n) for name, n in {"zero": 0, "one": 1, "three": 3, "end": 20}.items()},
}
SHUFFLE = "f@ = Reshape({}, groups); t@ = Transpose<perm=[0,2,1,3,4]>(f@); {} = Reshape(t@, whole)"
ROLL = "u@ = Slice(IN, zero, three, one); v@ = Slice(IN, three, end, one);"
LINKS = {
    "shuffles": SHUFFLE.format("IN", "OUT"),
    "shuffles and maps": "e@ = Neg(IN);" + SHUFFLE.format("e@", "OUT"),
    "gathers": "OUT = Gather<axis=1>(IN, order)",
    "elements": "e@ = Neg(IN); OUT = GatherElements<axis=1>(e@, places)",
    "rolls": ROLL + "OUT = Concat<axis=1>(v@, u@)",
    "differences": ROLL + "c@ = Concat<axis=1>(v@, u@); OUT = Sub(c@, IN)",
    "mirrors": 'p@ = Pad<mode="reflect">(IN, pads); OUT = Slice(p@, zero, end, one)',
    "depth to space": "d@ = DepthToSpace<blocksize=2>(IN); OUT = Reshape(d@, whole)",
}


def chain_of(link, count):
    links = (
        link.replace("IN", f"x{n}").replace("OUT", f"x{n + 1}").replace("@", str(n))
        for n in range(count)
    )
    return model_of(";".join(links), X, f"x{count}", WEIGHTS)


@pytest.mark.parametrize("name", LINKS)
def test_a_chain_is_right_and_its_kernels_are_short(name, device):
    file = chain_of(LINKS[name], 18)
    model = al.compile(file, device=device)
    np.testing.assert_array_equal(model.run(X)["x18"], by_onnxruntime(file, X)["x18"])
    assert max(len(launch.spec.source) for launch in launches_of(model)) < 20_000


@pytest.mark.parametrize("name", LINKS)
def test_formulas_grow_in_step_with_a_chain(name):
    def length(count):
        calls = program_of(chain_of(LINKS[name], count)).calls
        return sum(len(str(call.definition)) for call in calls)

    assert length(96) < 4 * length(32)
