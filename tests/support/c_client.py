"""An exported model, built and called through ctypes.

Without a GPU, its driver is a stand-in that hands each launch to Triton's interpreter.
"""

import ctypes
import math
import subprocess
from pathlib import Path

import numpy as np
import torch
import triton

from ansorlite.runtime.device import Indirect
from ansorlite.runtime.interpreter import interpret
from ansorlite.runtime.tensors import to_numpy, torch_type

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
_INTS = ctypes.POINTER(ctypes.c_int)
_BIND = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    _INTS,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_int,
    _INTS,
    ctypes.c_int,
)
_RUN = ctypes.CFUNCTYPE(None, ctypes.c_int)


def gcc(*arguments):
    done = subprocess.run(["gcc", *map(str, arguments)], capture_output=True, text=True)
    assert not done.returncode, done.stderr


def build_driver(path, *options):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).parents[1] / "c_export/driver.c"
    gcc("-shared", "-fPIC", "-I", headers, source, "-o", path, *options)
    return path


def memory_at(address, count, dtype):
    dtype = torch_type(dtype)
    if not count:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(
        (ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype
    )


class StandIn:
    """Hooks the stand-in driver to the kernels of one package."""

    def __init__(self, path, package):
        self.library, self.launches, self.errors = ctypes.CDLL(str(path)), [], []
        #: For each launch that was bound: whether it overlaps, and the nodes that it follows.
        self.edges = []
        self.shared_bytes = []
        #: The kernels that do nothing.
        self.skipped = set()
        specs = {x.spec.digest: x.spec for x in package.plan.launches}
        self._specs = [(package.binaries[digest].cubin, spec) for digest, spec in specs.items()]
        self._hooks = _BIND(self._bind), _RUN(self._run)
        for name, hook in zip(("bind_hook", "run_hook"), self._hooks, strict=True):
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(
                hook, ctypes.c_void_p
            ).value

    def counter(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def _bind(self, code, grid, parameters, overlaps, after, count):
        sizes = (int.from_bytes(cubin[40:48], "little") for cubin, _ in self._specs)
        spec = next(
            spec
            for (cubin, spec), size in zip(self._specs, sizes, strict=True)
            if ctypes.string_at(code, size) == cubin[:size]
        )
        values, at = [], 0
        for argument in spec.arguments:
            words = 2 if argument.window else 1
            values.append(list((ctypes.c_int64 * words).from_address(parameters[at])))
            at += 1 + 2 * len(argument.window.block) if argument.window else 1
        self.launches.append((spec, values, grid[0]))
        self.shared_bytes.append(grid[6])  # It follows the grid and the block.
        self.edges.append((bool(overlaps), after[:count] if count else []))
        return len(self.launches) - 1

    def _run(self, number):
        """The driver knows no tensor's size, so a pointer stands for a window that is ample."""
        spec, words, tiles = self.launches[number]
        runs = spec not in self.skipped

        def value(argument, words):
            if argument.role == "size":
                return words[0]
            if argument.role == "address":
                cell = memory_at(words[0], 1, "int64")
                return Indirect(cell, memory_at(int(cell) or words[0], 1 << 24, argument.dtype))
            count = words[1] if argument.window else 1 << 24
            return memory_at(words[0] or ctypes.addressof(self._hooks[0]), count, argument.dtype)

        try:
            interpret(spec, list(map(value, spec.arguments, words)), range(tiles * runs))
        except Exception as error:  # ctypes would only print it.
            self.errors.append(error)


class Failure(Exception):
    """The status, by its number, and the message."""


class Client:
    def __init__(self, folder, name, driver=None, number=0):
        self.folder, self._name, self._where = folder, name, "cpu" if driver else "cuda"
        defines = [f'-D{name.upper()}_DRIVER_LIBRARY="{driver}"'] if driver else []
        if not (path := folder / "library.so").exists():
            gcc(*STRICT, "-O2", "-shared", "-fPIC", *defines, folder / f"{name}.c", "-o", path)
        self._library = ctypes.CDLL(str(path))
        dims = int((folder / f"{name}.h").read_text().partition("MOST_DIMS = ")[2].split()[0])

        class Dimension(ctypes.Structure):
            _fields_ = ("name", ctypes.c_char_p), ("low", ctypes.c_int64), ("high", ctypes.c_int64)

        class Info(ctypes.Structure):
            _fields_ = (
                ("name", ctypes.c_char_p),
                ("type", ctypes.c_char_p),
                ("element_bytes", ctypes.c_size_t),
                ("rank", ctypes.c_int),
                ("shape", Dimension * dims),
                ("needs_value", ctypes.c_int),
            )

        class Tensor(ctypes.Structure):
            _fields_ = (
                ("data", ctypes.c_void_p),
                ("bytes", ctypes.c_size_t),
                ("shape", ctypes.c_int64 * dims),
                ("value", ctypes.c_int64),
            )

        self.Tensor, self.inputs, self.outputs = Tensor, [], []
        for function, infos in (
            (self.function("input"), self.inputs),
            (self.function("output"), self.outputs),
        ):
            function.restype = ctypes.POINTER(Info)
            while info := function(len(infos)):
                infos.append(info.contents)
        self.model, self.session = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("load", bytes(folder), number, ctypes.byref(self.model))
        self.call("create_session", self.model, ctypes.byref(self.session))

    def function(self, name):
        return getattr(self._library, f"{self._name}_{name}")

    def call(self, name, *arguments):
        if status := self.function(name)(*arguments):
            self.function("error").restype = ctypes.c_char_p
            raise Failure(f"{status}: {self.function('error')().decode()}")

    def prepare(self, feed):
        """The arguments of a run, and the tensors that they point at."""
        arrays = [feed[info.name.decode()] for info in self.inputs]
        tensors = [torch.from_numpy(np.array(x)).to(self._where) for x in arrays]
        inputs, outputs = ((self.Tensor * len(x))() for x in (self.inputs, self.outputs))
        for record, info, x in zip(inputs, self.inputs, tensors, strict=True):
            record.data, record.bytes, record.shape[: x.ndim] = x.data_ptr(), x.nbytes, x.shape
            record.value = int(x.item()) if info.needs_value else 0
        self.call("output_shapes", self.session, inputs, outputs)
        for record, info in zip(outputs, self.outputs, strict=True):
            dtype = torch_type(info.type.decode())
            tensors.append(torch.empty(record.shape[: info.rank], dtype=dtype, device=self._where))
            record.data = tensors[-1].data_ptr()
        return inputs, outputs, tensors

    def run(self, feed):
        inputs, outputs, tensors = self.prepare(feed)
        self.call("run", self.session, inputs, outputs, None)
        self.call("wait", self.session, None)
        results = {}
        for info, record, y in zip(self.outputs, outputs, tensors[len(inputs) :], strict=True):
            shape = record.shape[: info.rank]
            results[info.name.decode()] = to_numpy(y.view(-1)[: math.prod(shape)].view(shape))
        return results

    def reset(self):
        self.function("reset")(self.session)

    def close(self):
        self.function("free_session")(self.session)
        self.function("free")(self.model)
