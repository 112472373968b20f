"""The cost model's estimate of register pressure against what ptxas gives. Needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from random import Random

import numpy as np

from ansorlite.cost_model.registers import Held, held_by, registers_allowed, registers_needed
from ansorlite.plan.kernel import Binary
from ansorlite.plan.log import read
from ansorlite.plan.records import Record
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build_all
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.space import Space
from benchmarks.cost_model import MEASUREMENTS, scores

_HARMLESS_BYTES = 64
_NEAR = 0.8  # Of the limit. The estimate is of a typical kernel, and spills come in the worse ones.
_MOST_FITTED = 320  # Registers. Beyond that a kernel is hopeless, by however much.


def compiled(count: int, seed: int) -> Iterator[tuple[Nest, Binary]]:
    """Kernels of the training tasks: by turns one that a search tried, and a random one."""
    records = [record for record in read(MEASUREMENTS) if isinstance(record, Record)]
    random, target, candidates = Random(seed), TARGETS["h100"], []
    for number in range(count):
        record = random.choice(records)
        space = Space(record.definition, target, chained="overlap" in record.schedule.knobs)
        candidates.append(space.sample(random) if number % 2 else space.candidate(record.schedule))
    built = build_all((candidate.spec for candidate in candidates), target.arch)
    return ((c.nest, b) for c in candidates if isinstance(b := built[c.spec.digest], Binary))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1, help="the constants were fitted with 0")
    options = parser.parse_args()
    nests, binaries = zip(*compiled(options.kernels, options.seed), strict=True)
    needed = np.array(list(map(registers_needed, nests)))
    allowed = np.array(list(map(registers_allowed, nests)))
    used, spilled = np.array([(b.registers, b.spilled_bytes) for b in binaries]).T
    error = np.median(abs(np.minimum(needed, allowed) / used - 1))
    spills, foreseen = spilled > _HARMLESS_BYTES, needed > _NEAR * allowed
    print(
        f"{len(nests)} kernels: rank correlation {scores(needed, used + spilled / 4)[0]:.2f}, "
        f"median error {error:.0%}; {spills.sum()} spill, of which {(spills & foreseen).sum()} are "
        f"near the limit, with {(foreseen & ~spills).sum()} others"
    )
    roots = np.sqrt(np.minimum(used + spilled / 4, _MOST_FITTED))  # Large ones count for less.
    rows = np.array([(1, *held_by(nest)) for nest in nests])
    fixed, *each = np.linalg.lstsq(rows / roots[:, None], roots)[0].round(2).tolist()
    print(f"these kernels would fit {fixed} and {Held(*each)}")


if __name__ == "__main__":
    main()
