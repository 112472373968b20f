"""A GPU worker for machines without a GPU, so that the tuning loop can be tested anywhere."""

import zlib
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from ansorlite.measure.bench import Measurement
from ansorlite.measure.pool import Failure
from ansorlite.plan.kernel import Binary, toolchain
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.archive import Package
from ansorlite.runtime.machine import machine_for
from support.building import model_from


def made_up_us(spec):
    """Not a time: a fixed function of the kernel, which a test can compute for itself."""
    return 2.0 + spec.warps / 8 + zlib.crc32(spec.digest.encode()) % 1000 / 1000


class PretendGpuWorker:
    def __init__(self, wanted):
        self.wanted = wanted

    def start(self):
        """A node with the resource "a100" has that card."""
        import ray

        here = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
        self.card = TARGETS["a100" if "a100" in node["Resources"] else "h100"]
        assert self.wanted in (None, self.card.name), f"this is a {self.card.name}"
        return self.card

    def prepare(self, definition):
        pass

    def load_network(self, plan, inputs, weights_key, constants):
        self.outputs, self.constants, self.inputs = plan.outputs, constants, inputs

    def measure(self, definition, spec, binary, cold, thorough):
        assert self.card.name == self.wanted
        if spec.warps == 1:
            return Measurement("wrong", message="pretended")
        return Measurement("ok", (made_up_us(spec),) * 3)

    def run_network(self, plan, binaries):
        package = Package(replace(plan, constants=self.constants), {})
        return model_from(package, machine_for("cpu", None)).run(self.inputs)

    def time_networks(self, versions, binaries, rounds):
        """Inside the network, kernels that prefetch gain what they never do alone."""
        assert all(plan.outputs == self.outputs for plan in versions)
        assert all(x.spec.digest in binaries for plan in versions for x in plan.launches)
        return [[longest_track_us(plan)] * rounds for plan in versions]


def longest_track_us(plan):
    pairs = list(zip(plan.launches, plan.slots, strict=True))
    return max(
        sum(in_network_us(x.spec) for x, slot in pairs if slot.track == track)
        for track in range(plan.tracks)
    )


def in_network_us(spec):
    return made_up_us(spec) + 5 * ("prefetch.global" not in spec.source)


def pretend_to_have_a_gpu(monkeypatch):
    monkeypatch.setattr("ansorlite.measure.workers.GpuWorker", PretendGpuWorker)
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", True)
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.gpus", lambda *_: [0])


class _Raised(Exception):
    def __init__(self, cause):
        self.cause = cause


class InlineRay:
    """Runs each call at once in this process, for tests that are not about the workers."""

    exceptions = SimpleNamespace(RayError=_Raised)

    def cluster_resources(self):
        return {"CPU": 1, "GPU": 1}

    def remote(self, **_):
        return lambda kind: SimpleNamespace(remote=lambda *given: _InlineActor(kind(*given)))

    def wait(self, references, **_):
        return references, []

    def put(self, value):
        return value

    def get(self, reference):
        return reference.result()

    def kill(self, actor):
        pass


class _InlineActor:
    def __init__(self, instance):
        self._instance = instance

    def __getattr__(self, name):
        def remote(*given):
            future = Future()
            try:
                future.set_result(getattr(self._instance, name)(*given))
            except Exception as error:
                future.set_exception(_Raised(error))
            return future

        return SimpleNamespace(remote=remote)


class PretendBuilder:
    def __init__(self, *_):
        pass

    def start(self):
        pass

    def call(self, function, arguments):
        return function(*arguments) if function.__name__ != "warm_up_compiler" else None

    def build(self, spec, arch, limits):
        if limits.build_timeout < 1:
            return Failure("timeout", f"pretended {limits.citation('build_timeout')}")
        return Binary(b"pretended", arch, toolchain(), 32 * spec.warps, 0, 32, 0)


def pretend_everything(monkeypatch, **methods):
    """No Ray, no compiler and no GPU. `methods` take the place of the GPU worker's."""
    pretend_to_have_a_gpu(monkeypatch)
    own = {"start": lambda self: setattr(self, "card", TARGETS["h100"]), **methods}
    monkeypatch.setattr(
        "ansorlite.measure.workers.GpuWorker", type("GpuWorker", (PretendGpuWorker,), own)
    )
    monkeypatch.setattr("ansorlite.measure.workers.Builder", PretendBuilder)
    monkeypatch.setattr("ansorlite.measure.workers.ray_session", lambda _: nullcontext(InlineRay()))
    monkeypatch.setattr("ansorlite.measure.workers.on_node", lambda actor, _: actor)
