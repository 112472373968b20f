"""Real faults of compilers, workers and kernels. Each costs its own candidate and no other."""

import ctypes
import errno
import time
from dataclasses import replace

import pytest
import torch

import ansorlite as al
from ansorlite.measure.bench import STRAY, Bench
from ansorlite.measure.limits import Limits
from ansorlite.measure.workers import worker_pool
from ansorlite.plan.kernel import Binary
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime import build
from ansorlite.runtime.interpreter import Interpreter
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from support.processes import is_running

H100, SOFTMAX = TARGETS["h100"], al.tasks.softmax(4, 64).definition
GOOD = Space(SOFTMAX, H100).candidate().spec


def doing(code, spec=GOOD):
    """A kernel's source is run as a module when it is compiled, and so can do this there."""
    return replace(spec, source=f"import ctypes, os, subprocess, triton\n{code}\n{spec.source}")


def test_a_compiler_that_segfaults_hangs_eats_memory_or_is_killed(ray, tmp_path):
    assembler = tmp_path / "ptxas"
    assembler.write_text("#!/bin/sh\nkill -SEGV $$\n")
    assembler.chmod(0o755)
    faults = {
        "segfaults": "ctypes.string_at(0)",
        "hangs": f"subprocess.run('echo $$ >> {tmp_path}/pids; exec sleep 29', shell=True)",
        "eats": "hoard = [bytearray(1 << 26) for _ in range(32)]",
        "assembler": f"subprocess.run(['{assembler}'], check=True)",
        "killed": f"os.path.getsize('{tmp_path}/killed') > 1 or os.kill(os.getpid(), 9)",
        "sound": "",
    }
    results = {}

    def tries(workers, *names):
        for name in names:
            (count := tmp_path / name).write_text("")
            code = f"with open('{count}', 'a') as file: file.write('x')\n{faults[name]}"
            spec = doing(f"# One of {len(names)}, so not in the cache.\n{code}")
            keep = lambda result, name=name: results.update({name: result})  # noqa: E731
            workers.build(spec, keep, patience=1 if name == "hangs" else 60)
        while workers.unfinished:
            workers.advance()
        return [len((tmp_path / name).read_text()) for name in names]

    with worker_pool(H100, [], Limits(build_timeout=1, compiler_mb=1000)) as workers:
        assert [tries(workers, name) for name in faults] == [[2]] * 5 + [[1]]
        # Queued behind another's fault, a job may begin once more on the worker that is replaced.
        assert min(tries(workers, "segfaults", "killed", "sound")[:-1]) >= 2
    assert isinstance(results.pop("sound"), Binary)
    assert isinstance(results.pop("killed"), Binary)
    assert {name: (result.outcome, result.message) for name, result in results.items()} == {
        "segfaults": ("crash", "the worker died"),
        "hangs": ("timeout", "no result after 1 s (build_timeout is 1)"),
        "eats": ("too_large", "the compiler ran out of memory (compiler_mb is 1000)"),
        "assembler": ("crash", "signal 11 ended the assembler"),
    }
    children, deadline = (tmp_path / "pids").read_text().split(), time.monotonic() + 15
    while any(map(is_running, children)):
        assert time.monotonic() < deadline, "a hung compiler's child outlived it"
        time.sleep(0.1)


def test_a_full_disk_is_not_held_against_a_kernel():
    with pytest.raises(al.Error, match=r"this machine cannot compile.*No space left") as caught:
        build.build_all([doing("open('/dev/full', 'wb', buffering=0).write(b'x')")], 90)
    assert not isinstance(caught.value, build.BuildError)
    assert caught.value.__cause__.errno == errno.ENOSPC


class Unguarded(Interpreter):
    """Like a GPU, it lets a kernel write a byte where it should not."""

    stray = None

    def bind(self, spec, binary, tensors, sizes, scratch):
        run = super().bind(spec, binary, tensors, sizes, scratch)
        return lambda: (run(), self.stray and ctypes.memset(self.stray(tensors, scratch), 0x7B, 1))


@pytest.mark.parametrize(
    "stray",
    [
        lambda tensors, _: tensors[-1].data_ptr() - 1,
        lambda tensors, _: tensors[-1].data_ptr() + tensors[-1].nbytes,
        lambda tensors, _: tensors[0].data_ptr() + 1,
        lambda _, scratch: scratch.partials.data_ptr() + scratch.partials.nbytes + 4000,
    ],
)
def test_a_write_beside_the_outputs_is_caught_and_harms_no_later_kernel(stray):
    definition, device = al.tasks.matmul(16, 16, 64).definition, Unguarded()
    schedule = Schedule.of("contract", {"block_k": 16, "split": 2})
    spec, bench = Space(definition, H100).candidate(schedule).spec, Bench(definition, device)
    device.stray = stray
    assert bench.check(spec, None) == STRAY
    device.stray = None
    assert bench.check(spec, None) is None


def test_a_kernel_that_writes_past_its_output_is_wrong(device):
    where = open_device(device)
    target = getattr(where, "target", H100)
    good = Space(SOFTMAX, target).candidate().spec
    bad = replace(good, source=good.source + "    tl.store(y_ptr + 256, 1.0)\n")
    bench, binaries = Bench(SOFTMAX, where), build.build_all([good, bad], target.arch)
    assert isinstance(binaries[bad.digest], Binary)
    assert "writes outside" in bench.check(bad, binaries[bad.digest])
    assert bench.check(good, binaries[good.digest]) is None


CLOCK = 'tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)'
SPIN = f"""    now = {CLOCK}
    end = now + 20_000_000_000
    while now < end:
        now = {CLOCK}
"""


@pytest.mark.gpu
def test_wrong_straying_faulting_hung_and_greedy_kernels_cost_only_themselves(ray):
    """The hung kernel ends by itself after 20 s."""
    target = open_device("cuda").target
    good = Space(SOFTMAX, target).candidate().spec
    sources = [
        good.source.replace("tl.exp(", "tl.exp(1.1 * "),
        good.source + "    tl.store(y_ptr + 256, 1.0)\n",
        good.source.replace("tl.store(y_ptr + ", "tl.store(y_ptr + (1 << 44) + "),
        good.source + SPIN,
    ]
    greedy = replace(good, partial_bytes=4 * torch.cuda.mem_get_info()[1])
    results = []
    with worker_pool(target, [0], Limits(run_timeout=8, workspace_mb=1e9)) as workers:
        for spec in *(replace(good, source=source) for source in sources), greedy, good:
            workers.trial(SOFTMAX, spec, results.append)
            while workers.unfinished:
                workers.advance()
    outcomes = [result.outcome for result in results]
    assert outcomes == ["wrong", "wrong", "crash", "timeout", "too_large", "ok"]
    assert results[1].message == STRAY
    assert "out of memory" in results[4].message
    assert min(results[-1].times_us) > 0
