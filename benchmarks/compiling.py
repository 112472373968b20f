"""How long `compile` takes on a GPU, in a new process and with nothing cached."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from ansorlite.runtime.cores import cores
from benchmarks import examples, harness
from benchmarks.networks import WORKLOADS

_PROGRAM = """
import sys, time
from ansorlite import compile
began = time.perf_counter()
compile(sys.argv[1], precision="fp16")
print(time.perf_counter() - began)
"""


def main() -> None:
    parser = harness.parser(__doc__, WORKLOADS, with_log=False)
    examples.add_folder(parser)
    options = parser.parse_args()
    results = harness.Results(options, WORKLOADS, WORKLOADS)
    for name in results.lacking("compile_s"):
        file = examples.file_of(name, options.folder)
        with tempfile.TemporaryDirectory() as folder:
            caches = {"ANSORLITE_CACHE": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/triton"}
            command = sys.executable, "-c", _PROGRAM, file
            seconds = float(subprocess.check_output(command, env=os.environ | caches))
        results.add(name, {"compile_s": round(seconds, 1), "cores": cores()})


if __name__ == "__main__":
    main()
