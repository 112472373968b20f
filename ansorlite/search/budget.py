"""What a run needs whatever its budget, so that it stops searching in time or says it cannot.

The constants are rough figures for a server's core, in seconds unless they say otherwise.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ansorlite.compiler.discrepancies import has_ties
from ansorlite.errors import quantity
from ansorlite.ir import dtypes
from ansorlite.ir.extents import specialize
from ansorlite.ir.graph import Program
from ansorlite.ir.index import highest, product
from ansorlite.search.run import Run
from ansorlite.search.settings import ROUND

#: A run may go over its budget by this share.
LEEWAY = 0.1
#: Of the budget, at most, for running what was chosen again and again.
REPEATS_SHARE = 0.1

_START = 6.0  # Of Ray and its actors.
_FIRST_KERNEL = 0.6  # Choosing a task's first schedule, and compiling it.
_TRIAL = 0.4  # Of a compiler's time.
_FULL_CHECK, _RACE_CHECK = 0.2, 0.1  # Of a kernel on the GPU.
#: At the end: for any run, for each task, and for putting a GB of weights on the GPU.
_CLOSING, _FOR_A_TASK, _FOR_A_GB = 2.0, 0.04, 1.5
#: What onnxruntime gets through on a core in a second, and a simulation on the CPU.
_REFERENCE_FLOPS, _MOST_REFERENCE_CORES = 40e9, 8
_SIMULATED_FLOPS, _SIMULATED_BYTES = 20e9, 50e6
#: For a GB of a quantized network's weights and results: showing that it differs from its
#: reference only by ties, and at the end running its launches one at a time.
_EXPLAINING_A_GB, _STEPPING_A_GB = 12.0, 2.0


@dataclass(frozen=True)
class Budget:
    run: Run
    programs: Sequence[Program]
    #: Those of the programs, and any that are tuned on their own.
    tasks: int
    cores: int
    #: Processes that check kernels side by side; 0 without a GPU here.
    checkers: int

    def search_ends(self, untried: int = 0) -> float:
        """The run's age at which it must begin to close, if that many tasks have no kernel yet."""
        kernel = _FIRST_KERNEL / self.cores + _FULL_CHECK / max(self.checkers, 1)
        return self.run.settings.time_limit - self._closing - untried * kernel

    @property
    def last_call(self) -> float:
        """The age after which a round of trials would not end before the search does."""
        return self.search_ends() - _TRIAL * (2 + 2 * ROUND / self.cores)

    @property
    def expected_trials(self) -> float:
        seconds = max(self.search_ends() - self.run.elapsed, 0)
        return min(self.run.settings.trial_limit, seconds * self.cores / _TRIAL)

    @property
    def _closing(self) -> float:
        seconds = _CLOSING + _FOR_A_TASK * self.tasks
        if not self.checkers:
            return seconds
        gigabytes = sum(w.nbytes for each in self.programs for w in each.constants.values()) / 1e9
        seconds += _FOR_A_GB * gigabytes + _STEPPING_A_GB * self._quantized_gigabytes
        return seconds + _RACE_CHECK * self.tasks / self.checkers

    @cached_property
    def _quantized_gigabytes(self) -> float:
        """Of those with fixed sizes. The samples of any others are small."""
        fixed = (each for each in self.programs if not each.highest_sizes)
        return sum(_bytes_of(x) for x in fixed if any(map(has_ties, x.weights))) / 1e9

    def warn_if_short(self, sampled: Sequence[Program]) -> None:
        """`sampled` are the programs at the sizes of their samples."""
        flops = sum(map(_flops_of, sampled))
        reference = flops / _REFERENCE_FLOPS / min(self.cores, _MOST_REFERENCE_CORES)
        kernels = _START + self.tasks * _FIRST_KERNEL / self.cores
        if self.checkers:
            work = max(kernels + self.tasks * _FULL_CHECK / self.checkers, reference)
            work += _EXPLAINING_A_GB * self._quantized_gigabytes
        else:
            stored = sum(map(_bytes_of, sampled))
            work = kernels + reference + flops / _SIMULATED_FLOPS + stored / _SIMULATED_BYTES
        least, seconds = self.run.elapsed + work + self._closing, self.run.settings.time_limit
        if least > seconds * (1 + LEEWAY):
            warnings.warn(
                f"{seconds:g} s is too short: one checked kernel for each of "
                f"{quantity(self.tasks, 'task')} will take about {least:.0f} s on "
                f"{quantity(self.cores, 'core')}. The run ends as soon as it has them",
                stacklevel=4,
            )


def _flops_of(program: Program) -> float:
    return sum(specialize(call.definition, call.bucket).flops for call in program.calls)


def _bytes_of(program: Program) -> int:
    """Of all its weights and results."""
    used = {name for call in program.calls for name in call.inputs + call.outputs}
    buffers = (program.buffers[name] for name in used)
    return sum(highest(product(x.shape)) * dtypes.ITEMSIZE[x.dtype] for x in buffers)
