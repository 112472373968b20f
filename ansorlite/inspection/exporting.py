"""A kernel as a Triton file that stands alone, and such a file as a kernel again."""

from __future__ import annotations

import ast
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.index import Ix, Symbol, lone_atom
from ansorlite.ir.node import rewriter
from ansorlite.measure.samples import spreads
from ansorlite.plan.descriptor import TmaDescriptor
from ansorlite.plan.kernel import ENTRY, Argument, KernelSpec, frozen_text
from ansorlite.plan.plan import Launch

_SETTINGS = "# ---- Settings. They and all above are what Model.with_kernel takes back. ----"
_LAUNCHER = "# ---- The launcher and the benchmark, which only this file uses. ----"

_PROGRAM = '''
def pack(*inputs):
    """The inputs as the kernel reads them: contiguous, and some weights in another order."""
    tensors = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    tensors = [x.as_strided(*how).clone(memory_format=torch.contiguous_format) if how else x
               for x, how in zip(tensors, PACKINGS, strict=True)]
    for slot in TF32:  # Rounded here, as tensor cores would truncate.
        x = tensors[slot]
        nearest = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        rest = (x - (rounded := torch.where(x.abs() < 3.4e38, nearest, x))) * 2048
        x.copy_(rounded)
        if PACKINGS[slot][1][0] == 0:  # It is split, and its second half has what rounding took.
            x[1] = rest[1]
    if any(x.is_cuda for x in tensors):
        torch.cuda.synchronize()  # With OVERLAP, the kernel reads weights without waiting.
    return tensors


def prepare(*inputs):
    """A function that launches the kernel on these inputs, and the outputs that it writes."""
    device = inputs[0].device if inputs else DEVICE
    sizes = {name: inputs[number].shape[dim] for name, (number, dim) in SIZES.items()}
    for x, (shape, dtype) in zip(inputs, inputs_for(**sizes), strict=True):
        if (list(x.shape), x.dtype) != (shape, dtype):
            raise ValueError(f"expected {dtype} {shape}, not {x.dtype} {list(x.shape)}")
    if any(not low <= sizes[name] <= high for name, (low, high) in RANGES.items()):
        raise ValueError(f"the sizes {sizes} are outside {RANGES}")
    outputs = [torch.zeros(s, dtype=dtype, device=device) for s, dtype in outputs_for(**sizes)]
    grid = GRID(**sizes) if callable(GRID) else GRID
    tensors = [*pack(*inputs), *outputs]
    values = {
        **sizes,
        **{name: tensors[slot] for name, slot in SLOTS.items()},
        "partials_ptr": torch.empty(grid[0] * PARTIAL_BYTES // 4, device=device).float(),
        "arrivals_ptr": torch.zeros(grid[0], dtype=torch.int32, device=device),
        "faults_ptr": torch.zeros(FAULT_FLAGS, dtype=torch.int32, device=device),
    }
    for name in SLOTS:
        if name in AS_BYTES:  # Bools, and 8-bit floats that the GPU lacks.
            values[name] = values[name].view(torch.uint8)
        if name in BLOCKS:
            matrix = values[name].view(VIEWS[name][0]).permute(VIEWS[name][1])
            values[name] = TensorDescriptor.from_tensor(matrix, list(BLOCKS[name]))
    for name, (kept, dtype) in CELLS.items():  # The kernel loads these from memory.
        number = sizes[kept] if kept in sizes else tensors[kept].data_ptr()
        values[name] = torch.tensor([number], dtype=getattr(torch, dtype), device=device)
    if CELLS and torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    arguments = [values[name] for name in PARAMETERS]
    values["tensors"] = tensors  # Alive for as long as the launcher is.
    function = triton.jit(kernel.fn, do_not_specialize=list(sizes)) if sizes else kernel
    options = {"num_warps": NUM_WARPS, "num_stages": NUM_STAGES, "launch_pdl": OVERLAP}

    def launch():
        """Gives the flags that the kernel sets for an index outside its table."""
        function[grid](*arguments, **options)
        return values["faults_ptr"]

    return launch, outputs


def run(*inputs):
    """The result, or a tuple of several."""
    launch, outputs = prepare(*inputs)
    if launch().any():
        raise IndexError("an index is outside its table")
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def sample_inputs():
    torch.manual_seed(0)
    kinds = inputs_for(**{name: high for name, (_, high) in RANGES.items()})
    return [
        (torch.randn(shape) * spread if dtype.is_floating_point else torch.randint(spread, shape))
        .to(DEVICE, dtype)
        for (shape, dtype), spread in zip(kinds, SPREADS)
    ]


def benchmark():
    """Microseconds for one launch, in each of 15 replays of a CUDA graph of many."""

    def replay_us(count, rounds):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(count):
                launch()
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)]
        for start, end in marks:
            torch.cuda._sleep(2_000_000)  # The GPU spins while the host queues the work.
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) / count for start, end in marks[1:]]

    launch, _ = prepare(*sample_inputs())
    launch()
    return replay_us(10 * max(min(int(200 / replay_us(1, 2)[0]), 20), 2), 16)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a CUDA GPU")
    times, card = sorted(benchmark()), torch.cuda.get_device_name()
    print(f"{times[7]:.3f} us ({times[0]:.3f} to {times[-1]:.3f}) on {card}")
'''


def export_text(launch: Launch) -> str:
    """The text of an exported file.

    It begins with the kernel's own source, so an unchanged file gives the same kernel back.
    """
    definition, spec = launch.definition, launch.spec
    if spec.library:
        raise Error(f"it calls {spec.library.name}, and only generated kernels can be exported")
    parameters = ", ".join(f"size_{symbol.name}" for symbol in definition.symbols)
    windows = {a.name: a.window for a in spec.arguments if a.window}
    blocks = {name: window.block for name, window in windows.items()}
    fits = _interface(launch, spec.arguments)

    def kinds(tensors: Any) -> str:
        each = (f"([{', '.join(map(_python, x.shape))}], torch.{x.dtype})" for x in tensors)
        return f"[{', '.join(each)}]"

    tables = {
        "PARAMETERS": [a.name for a in spec.arguments],
        "SLOTS": {a.name: a.slot for a in spec.arguments if a.role == "tensor"},
        "AS_BYTES": [a.name for a in spec.arguments if a.dtype in ("bool", "uint8")],
        "CELLS": {
            a.name: (a.slot, "int64") if a.role == "address" else (f"size_{a.symbol}", a.dtype)
            for a in spec.arguments
            if a.role in ("address", "stored_size")
        },
        "VIEWS": {name: (_view(window), window.permutation) for name, window in windows.items()},
        "PACKINGS": [p and (p.shape, p.strides, p.offset) for p in spec.packings],
        "TF32": [slot for slot, packing in enumerate(spec.packings) if packing and packing.tf32],
        "SIZES": {
            f"size_{symbol.name}": (number, dim)
            for number, x in enumerate(definition.inputs)
            for dim, extent in enumerate(x.shape)
            if isinstance(symbol := lone_atom(extent), Symbol)
        },
        "RANGES": {f"size_{s.name}": (s.low, s.high) for s in definition.symbols},
        "FAULT_FLAGS": spec.fault_flags,
        "SPREADS": spreads(definition),
    }
    lines = [
        spec.source.rstrip() + "\n\n",
        _SETTINGS,
        *(f"# ONNX node {name!a}" for name in launch.nodes),
        f"GRID = {_grid(launch)}",
        f"NUM_WARPS = {spec.warps}",
        f"NUM_STAGES = {spec.stages}",
        f"OVERLAP = {spec.overlapped}  # Whether it may start before the kernel ahead has ended.",
        f"PARTIAL_BYTES = {spec.partial_bytes}  # Scratch for each tile of a split reduction.",
        f"BLOCKS = {blocks}  # What each tensor descriptor moves at once.",
        f"FITS = {fits!r}  # Stands for the task and its parameters; leave it.\n",
        _LAUNCHER,
        "import torch",
        "from triton.tools.tensor_descriptor import TensorDescriptor\n",
        'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"',
        *(f"{name} = {value!r}" for name, value in tables.items()),
        f"\n\ndef inputs_for({parameters}):\n    return {kinds(definition.inputs)}",
        f"\n\ndef outputs_for({parameters}):\n    return {kinds(definition.stored)}\n",
        _PROGRAM,
    ]
    return "\n".join(lines)


def _python(extent: Ix) -> str:
    def rename(node: Any, _: Any) -> Any:
        is_symbol = isinstance(node, Symbol)
        return Symbol(f"size_{node.name}", node.low, node.high) if is_symbol else None

    return str(rewriter(rename)(extent))


def _grid(launch: Launch) -> str:
    tiles, parts = launch.spec.grid
    sizes = ", ".join(f"size_{symbol.name}" for symbol in launch.definition.symbols)
    return f"lambda {sizes}: " * (not isinstance(tiles, int)) + f"({_python(tiles)}, {parts})"


def _forms(arguments: tuple[Argument, ...]) -> list[tuple[Argument, ...]]:
    """A kernel may take its sizes and addresses by value instead, at the cost of graph updates."""

    def by_value(a: Argument) -> Argument:
        if a.role == "address":
            return replace(a, name=f"{a.name.removesuffix('_address')}_ptr", role="tensor")
        return replace(a, name=f"size_{a.symbol}", role="size") if a.role == "stored_size" else a

    return [tuple(map(by_value, arguments)), arguments]


def _view(window: TmaDescriptor) -> tuple[int | None, ...]:
    return window.rows, *window.middle, window.columns


def _interface(launch: Launch, arguments: tuple[Argument, ...]) -> str:
    taken = [(a.name, a.slot, a.window and _view(a.window) + a.window.order) for a in arguments]
    text = frozen_text((launch.definition.key, taken, launch.spec.packings))
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def read_exported(path: Path, launch: Launch) -> KernelSpec:
    """The kernel in an exported file, for the place of a launch. Nothing is executed yet."""
    if call := launch.spec.library:
        raise Error(f"that launch calls {call.name}; compile without vendor to edit its kernel")
    try:
        text = path.read_text(encoding="utf-8-sig")
        source, found, rest = text.partition(_SETTINGS)
        if not found:
            raise Error(f"{path} is not an exported kernel: it lacks the line {_SETTINGS!r}")
        ast.parse(text, str(path))
        tree, statements = ast.parse(source), ast.parse(rest.partition(_LAUNCHER)[0]).body
    except OSError as error:
        raise Error(f"cannot read the kernel {path}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise Error(f"{path} is not valid Python: {error}") from error
    settings = {ast.unparse(x.targets[0]): x.value for x in statements if isinstance(x, ast.Assign)}

    def setting(name: str, is_valid: Any, wanted: str) -> Any:
        try:
            if is_valid(value := ast.literal_eval(settings[name])):
                return value
        except (LookupError, ValueError, TypeError, AttributeError):
            pass
        raise Error(f"in {path}, {name} must be {wanted}")

    old = launch.spec
    forms = {_interface(launch, each): each for each in _forms(old.arguments)}
    fits = setting("FITS", lambda x: x in forms, "as exported from this kernel of the model")
    grid = old.grid
    if "GRID" not in settings or ast.dump(settings["GRID"]) != _dump(_grid(launch)):
        grid = tuple(setting("GRID", _are_sizes, "two positive integers, written out"))
    ranks = {a.name: len(a.window.block) for a in old.arguments if a.window}
    blocks = setting(
        "BLOCKS",
        lambda x: x.keys() == ranks.keys() and all(_are_sizes(x[n], ranks[n]) for n in x),
        f"this many sizes for each: {ranks}",
    )
    spec = KernelSpec(
        source.rstrip() + "\n",
        tuple(_with_block(argument, blocks) for argument in forms[fits]),
        grid,
        setting(
            "NUM_WARPS",
            lambda x: type(x) is int and x in (1, 2, 4, 8, 16, 32),
            "1 to 32, a power of 2",
        ),
        setting("NUM_STAGES", lambda x: type(x) is int and x >= 0, "a whole number"),
        old.packings,
        setting("PARTIAL_BYTES", lambda x: type(x) is int and x >= 0 == x % 4, "a multiple of 4"),
        setting("OVERLAP", lambda x: type(x) is bool, "True or False"),
    )
    _check_function(path, tree, spec)
    return spec if spec == old else replace(spec, arguments=tuple(map(_exact, spec.arguments)))


def _exact(argument: Argument) -> Argument:
    """An edit may rely on a descriptor that ends where its tensor does."""
    window = argument.window
    return replace(argument, window=window and replace(window, may_overrun=False))


def _dump(expression: str) -> str:
    return ast.dump(ast.parse(expression, mode="eval").body)


def _are_sizes(value: Any, count: int = 2) -> bool:
    is_list = isinstance(value, tuple | list) and len(value) == count
    return is_list and all(type(size) is int and 0 < size < 2**31 for size in value)


def _with_block(argument: Argument, blocks: dict[str, Any]) -> Argument:
    if argument.window is None:
        return argument
    return replace(argument, window=replace(argument.window, block=tuple(blocks[argument.name])))


def _check_function(path: Path, tree: ast.Module, spec: KernelSpec) -> None:
    """What no run of the kernel alone could show."""
    parameters = ", ".join(argument.name for argument in spec.arguments)
    entries = [x for x in tree.body if isinstance(x, ast.FunctionDef) and x.name == ENTRY]
    if not entries or ast.unparse(entries[-1].args) != parameters:
        raise Error(f"{path} must define {ENTRY}({parameters}), with just these parameters")
    calls = (ast.unparse(x.func) for x in ast.walk(tree) if isinstance(x, ast.Call))
    if spec.overlapped and not any(call.endswith("gdc_wait") for call in calls):
        raise Error(f"{path} has OVERLAP = True, so its kernel must call gdc_wait")
    if any(a.role == "partials" for a in spec.arguments) and not spec.partial_bytes:
        raise Error(f"{path} splits a reduction, so PARTIAL_BYTES cannot be 0")
