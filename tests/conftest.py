import gc
import os
import signal
import tempfile

# Set before anything is imported, since the libraries read these once.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_scratch = tempfile.TemporaryDirectory(prefix="ansorlite-tests-")
os.environ["ANSORLITE_CACHE"] = os.path.join(_scratch.name, "kernels")
os.environ["TRITON_CACHE_DIR"] = os.path.join(_scratch.name, "triton")
gc.set_threshold(20_000)  # Most of a kernel's objects are then gone before they are looked at.

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from ansorlite.measure.cluster import ray_session  # noqa: E402
from support.processes import python_path  # noqa: E402

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    """Long files first, so that no worker is left with one at the end."""
    long = "test_tutorials", "test_cluster", "test_faults", "test_networks", "test_driver"
    long += "test_benchmarks", "test_decoding_benchmark", "test_docs", "test_packaging"
    items.sort(key=lambda item: item.path.stem not in long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Otherwise each full collection takes seconds, walking what earlier files have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def ray():
    """One embedded Ray for a module's tests. Without a card, its GPU is only a number to Ray."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", python_path())
        patch.setattr("ansorlite.measure.cluster.cores", lambda: min(os.cpu_count(), 4))
        with ray_session(gpus=[0]) as module:
            yield module
