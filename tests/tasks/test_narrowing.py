"""Large weights take faster ways through the checks and casts, with NumPy's results."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

from ansorlite.tasks import magnitudes
from ansorlite.tasks.magnitudes import cast_weight, narrow_ahead, overflows, underflows
from ansorlite.tasks.memo import cache_by_identity
from support.graphs import normal

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("given", TYPES)
@pytest.mark.parametrize("wanted", TYPES)
def test_a_cast_gives_numpys_bits(given, wanted):
    bits = np.random.default_rng(0).integers(1 << 32, size=(300, 300), dtype=np.uint32)
    bits[::2] &= 0xFFFFF000  # Ties.
    values = np.nan_to_num(bits.view(np.float32), nan=np.inf).astype(TYPES[given])
    values.flags.writeable = False
    for x in values, values.T:
        got = cast_weight(x, wanted)
        assert got.flags.c_contiguous and got.dtype == TYPES[wanted]
        assert got.tobytes() == x.astype(np.float32).astype(TYPES[wanted]).tobytes()
    assert (cast_weight(values, wanted) is values) == (given == wanted)


@pytest.mark.parametrize(
    ("odd", "wanted"),
    [([65504], False), ([-65536], True), ([np.inf, np.nan], False), ([np.nan, 7e4], True)],
)
def test_one_finite_value_decides_whether_a_weight_overflows(odd, wanted):
    values = normal(300, 300)
    values[200, 100 : 100 + len(odd)] = odd
    assert overflows(values, "float16") is wanted
    assert not overflows(values, "bfloat16")


def test_underflow_is_judged_by_whole_channels():
    tiny = normal(300, 300) * np.float32(1e-7)
    mixed = tiny.copy()
    mixed[40:, 40:] = 1
    assert underflows(tiny) and not underflows(mixed) and not underflows(normal(300, 300))


def test_a_result_is_kept_only_while_its_argument_lives():
    calls = []
    total = cache_by_identity(lambda x, n: calls.append(n) or int(x.sum()) * n)
    for value in range(5):  # Most of these arrays get the address of the one before.
        x = np.full(2, value)
        x.flags.writeable = False
        assert [total(x, 1), total(x, 1), total(x, 2)] == [2 * value, 2 * value, 4 * value]
        del x
        gc.collect(0)
    assert calls == [1, 2] * 5
    assert total(x := np.ones(2), 1) == 2 and total(np.add(x, 1, out=x), 1) == 4


def test_weights_that_were_narrowed_ahead_are_not_cast_again_and_go_with_their_source(monkeypatch):
    values, huge = normal(300, 300), normal(300, 300) * np.float32(1e5)
    values.flags.writeable = huge.flags.writeable = False
    narrow_ahead([values, huge], "fp16")
    monkeypatch.setattr(magnitudes, "_as_torch", None)
    narrow = weakref.ref(cast_weight(values, "float16"))
    assert np.array_equal(narrow(), values.astype(np.float16)) and overflows(huge, "float16")
    del values
    assert narrow() is None
