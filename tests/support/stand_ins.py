"""A runner for machines without a GPU, so that the tuning loop itself can be tested anywhere."""

import zlib
from dataclasses import replace

import ansorlite as al
from ansorlite.compiler.machine import machine_for
from ansorlite.measure.bench import Measurement
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.archive import Package


def made_up_us(spec):
    """Not a time: a fixed function of the kernel, which a test can compute for itself."""
    return 2.0 + spec.warps / 8 + zlib.crc32(spec.digest.encode()) % 1000 / 1000


class PretendRunner:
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

    def load_network(self, plan, inputs):
        self.outputs, self.constants, self.inputs = plan.outputs, plan.constants, inputs

    def measure(self, definition, spec, binary, cold, thorough):
        assert self.card.name == self.wanted
        if spec.warps == 1:
            return Measurement("wrong", message="pretended")
        return Measurement("ok", (made_up_us(spec),) * 3)

    def run_network(self, plan, binaries):
        package = Package(replace(plan, constants=self.constants), {})
        return al.Model(package, machine_for("cpu", None)).run(self.inputs)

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
    monkeypatch.setattr("ansorlite.measure.workers.Runner", PretendRunner)
    monkeypatch.setattr("ansorlite.compiler.machine.Machine.has_gpu", True)
    monkeypatch.setattr("ansorlite.compiler.machine.Machine.gpus", lambda *_: [0])
