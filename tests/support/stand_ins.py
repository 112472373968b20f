"""A runner for machines without a GPU, so that the tuning loop itself can be tested anywhere."""

import zlib

from ansorlite.measure.bench import Measurement


def made_up_us(spec):
    """Not a time: a fixed function of the kernel, which a test can compute for itself."""
    return 2.0 + spec.warps / 8 + zlib.crc32(spec.digest.encode()) % 1000 / 1000


class PretendRunner:
    def __init__(self, target):
        pass

    def start(self):
        pass

    def prepare(self, definition):
        pass

    def load_network(self, plan, inputs):
        self.launches = len(plan.launches)

    def measure(self, definition, spec, binary, cold, thorough):
        if spec.warps == 1:
            return Measurement("wrong", message="pretended")
        return Measurement("ok", (made_up_us(spec),) * 3)

    def time_networks(self, versions, kernels, rounds):
        """Inside the network, kernels that prefetch gain what they never do alone."""
        assert all(len(version) == self.launches for version in versions)
        specs = [[kernels[digest][0] for digest in version] for version in versions]
        return [[sum(in_network_us(spec) for spec in version)] * rounds for version in specs]


def in_network_us(spec):
    return made_up_us(spec) + 5 * ("prefetch.global" not in spec.source)


def pretend_to_have_a_gpu(monkeypatch):
    monkeypatch.setattr("ansorlite.measure.workers.Runner", PretendRunner)
    monkeypatch.setattr("ansorlite.compiler.machine.Machine.has_gpu", True)
    monkeypatch.setattr("ansorlite.compiler.machine.Machine.gpus", lambda *_: [0])
