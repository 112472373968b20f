"""The inputs of an ONNX model, and settling their shapes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import onnx

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.limits import check_shape
from ansorlite.ir import dtypes
from ansorlite.ir.index import Ix, Shape, Symbol, plain_word

Range = tuple[int, int]
#: A dimension is a size, or the name of one that is not settled yet.
Dims = tuple[int | str, ...]


@dataclass(frozen=True)
class Port:
    """An input of the network."""

    name: str
    dtype: str
    dims: Dims


def dtype_of(element_type: int) -> str:
    try:
        return dtypes.check_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)
    except KeyError:
        raise Unsupported(f"ONNX element type {element_type} is not supported") from None


def weight_names(graph: onnx.GraphProto) -> set[str]:
    return {w.name for w in graph.initializer} | {w.values.name for w in graph.sparse_initializer}


def stored_types(graph: onnx.GraphProto, used: Container[str]) -> Iterator[tuple[str, int]]:
    """The element type of each input that is a tensor, and of each weight that is used."""
    weights = weight_names(graph)
    for x in graph.input:
        if x.name not in weights and x.type.HasField("tensor_type"):
            yield f"input {x.name!r}", x.type.tensor_type.elem_type
    for w in [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]:
        if w.name in used:
            yield f"weight {w.name!r}", w.data_type


def tensor_names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.output
        for attribute in (each for each in node.attribute if each.HasField("g")):
            yield from tensor_names(attribute.g)


def names_to_bound(graph: onnx.GraphProto) -> Iterator[str]:
    """Those of the tensors, and of the outputs' dimensions."""
    yield from tensor_names(graph)
    yield from (d.dim_param for y in graph.output for d in y.type.tensor_type.shape.dim)


def input_names(model: onnx.ModelProto) -> list[str]:
    """The inputs that the caller gives. An input that has an initializer counts as a weight."""
    weights = weight_names(model.graph)
    return [x.name for x in model.graph.input if x.name not in weights]


def _blank_names(graph: onnx.GraphProto) -> set[str]:
    """Some exporters give every free dimension one mark, which does not make them equal."""
    shapes = [[dim.dim_param for dim in x.type.tensor_type.shape.dim] for x in graph.input]
    return {"", *(x for x in ("?", "-1", "None") if any(own.count(x) > 1 for own in shapes))}


def ports(model: onnx.ModelProto, *, skipping: bool = False) -> list[Port]:
    """With `skipping`, inputs that kernels cannot read are left out instead of refused."""
    names, found, blanks = set(input_names(model)), [], _blank_names(model.graph)
    for value in model.graph.input:
        if value.name not in names:
            continue
        try:
            if not value.type.tensor_type.HasField("shape"):
                raise Unsupported(f"input {value.name!r} is not a tensor of known rank")
            dtype = dtype_of(value.type.tensor_type.elem_type)
        except Unsupported:
            if skipping:
                continue
            raise
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else f"{value.name}[{number}]"
            if dim.dim_param in blanks
            else dim.dim_param
            for number, dim in enumerate(value.type.tensor_type.shape.dim)
        )
        found.append(Port(value.name, dtype, dims))
    return found


def apply_shapes(
    inputs: Sequence[Port], shapes: Mapping[str, Any], tensors: Iterable[str] = ()
) -> tuple[list[Port], dict[str, Range]]:
    """The inputs with the names that the user's `shapes` gives, and its range for each name.

    It may also name one of `tensors`, to bound a size that data decide.
    """
    by_name = {port.name: port for port in inputs}
    settings: dict[str, Any] = {}
    for name, entries in shapes.items():
        if name not in by_name:
            settings[name] = entries
            continue
        port = by_name[name]
        is_list = len(port.dims) == 1 and isinstance(port.dims[0], int)
        if (is_list or not port.dims) and port.dtype in dtypes.INTEGERS and _is_range(entries):
            settings[name] = entries  # Of its values.
            continue
        entries = [entries] if isinstance(entries, Integral) else entries
        if not isinstance(entries, Sequence) or len(entries) != len(port.dims):
            raise Error(f"the shape of {name!r} needs {len(port.dims)} entries, not {entries!r}")
        dims = list(port.dims)
        for number, (own, entry) in enumerate(zip(port.dims, entries, strict=True)):
            if isinstance(own, int):
                if entry != own:
                    raise Error(f"dimension {number} of {name!r} is {own} in the file, not {entry}")
            elif isinstance(entry, str):
                dims[number] = entry
            elif settings.setdefault(own, entry) != entry:
                raise Error(f"{own!r} cannot be both {settings[own]} and {entry}")
        by_name[name] = Port(name, port.dtype, tuple(dims))
    symbols = {d for port in [*inputs, *by_name.values()] for d in port.dims if isinstance(d, str)}
    if unknown := sorted(set(settings).difference(symbols, by_name, tensors)):
        raise Error(
            f"unknown names in shapes: {unknown}; the file has the inputs {list(by_name)} "
            f"and the dimensions {sorted(symbols)}"
        )
    return list(by_name.values()), {name: as_range(name, each) for name, each in settings.items()}


def is_number(port: Port) -> bool:
    """Whether an input is one integer or condition, which the host can read as a size."""
    return port.dims in ((), (1,)) and port.dtype not in dtypes.FLOATS


def _is_range(entries: Any) -> bool:
    return isinstance(entries, Sequence) and not isinstance(entries, str) and len(entries) == 2


def with_single_sizes(inputs: Sequence[Port], ranges: Mapping[str, Range]) -> list[Port]:
    """With a number for each dimension whose range holds one size, and for each sum of such."""
    sizes = {name: low for name, (low, high) in ranges.items() if low == high}
    for name in set(open_dimensions(inputs)).difference(ranges):
        if "+" in name and all(isinstance(p, int) or p in sizes for p in summands(name)):
            sizes[name] = size_of_sum(name, sizes)
    return with_sizes(inputs, sizes)


def sizes_from(
    inputs: Sequence[Port], given: Mapping[str, Sequence[int]], ranges: Mapping[str, Range]
) -> dict[str, int]:
    """The sizes that the shapes of actual inputs give to the open dimensions."""
    if sorted(given) != sorted(port.name for port in inputs):
        raise Error(f"the inputs are {[port.name for port in inputs]}, not {list(given)}")
    sizes: dict[str, int] = {}
    for port in inputs:
        shape = list(given[port.name])
        wanted = [
            sizes.setdefault(dim, size) if isinstance(dim, str) else dim
            for dim, size in zip(port.dims, shape, strict=False)
        ]
        if len(shape) != len(port.dims) or shape != wanted:
            expected = [sizes.get(d, d) if isinstance(d, str) else d for d in port.dims]
            expected = expected if len(shape) == len(port.dims) else list(port.dims)
            raise Error(f"input {port.name!r} must have the shape {expected}, not {shape}")
    for name, size in sizes.items():
        low, high = ranges.get(name, (size, size))
        if not low <= size <= high:
            raise Error(f"dimension {name!r} is {size}, outside its range of {low} to {high}")
    return sizes


def with_sizes(inputs: Sequence[Port], sizes: Mapping[str, int]) -> list[Port]:
    return [
        Port(p.name, p.dtype, tuple(sizes.get(d, d) if isinstance(d, str) else d for d in p.dims))
        for p in inputs
    ]


def open_dimensions(inputs: Sequence[Port]) -> list[str]:
    return list(dict.fromkeys(d for port in inputs for d in port.dims if isinstance(d, str)))


def symbolic_shapes(inputs: Sequence[Port], ranges: Mapping[str, Range]) -> dict[str, Shape]:
    """Each input's shape, with a symbol for every dimension that has a range."""
    if missing := [name for name in open_dimensions(inputs) if not has_range(name, ranges)]:
        raise Error(
            f"the sizes of {missing} are not known; give them in shapes, which on the command "
            "line is --shape NAME=SIZE, or give sample inputs"
        )
    words = symbol_names(ranges)

    def extent(dim: int | str) -> Ix:
        if isinstance(dim, int):
            return dim
        if dim in ranges:
            return Symbol(words[dim], *ranges[dim]).index
        return sum(map(extent, summands(dim)))

    shapes = {port.name: tuple(map(extent, port.dims)) for port in inputs}
    for shape in shapes.values():
        check_shape(shape)
    return shapes


def symbol_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct plain word for each name."""
    words: dict[str, str] = {}
    for name in names:
        word = plain_word(name)
        while word in words.values():
            word += "_"
        words[name] = word
    return words


def read_symbols(inputs: Sequence[Port], ranges: Mapping[str, Range]) -> dict[Symbol, str]:
    """A symbol for each input that is a flag, or an integer whose value was given a range."""
    numbers, dims = [port for port in inputs if is_number(port)], open_dimensions(inputs)
    ends = {p.name: ranges[p.name] for p in numbers if p.name in ranges and p.name not in dims}
    words = symbol_names(ranges)
    found = {Symbol(words[name], *ends[name]): name for name in ends}
    flags = [port.name for port in numbers if port.dtype == "bool"]
    words = symbol_names([*ranges, *(keys := [f"{x}_" if x in ranges else x for x in flags])])
    return found | {Symbol(words[key], 0, 1): x for key, x in zip(keys, flags, strict=True)}


def has_range(name: str, ranges: Mapping[str, Range]) -> bool:
    """A name such as `past + sequence` has one if its parts do."""
    return name in ranges or all(isinstance(p, int) or p in ranges for p in summands(name))


def varies(name: str, ranges: Mapping[str, Range]) -> bool:
    parts = [name] if name in ranges else summands(name)
    ends = (ranges[part] for part in parts if isinstance(part, str))
    return has_range(name, ranges) and any(low < high for low, high in ends)


def summands(name: str) -> list[int | str]:
    """The numbers and names in a dimension's name such as `past + 1`."""
    return [int(part) if part.isdecimal() else part for part in map(str.strip, name.split("+"))]


def size_of_sum(name: str, sizes: Mapping[str, int]) -> int:
    return sum(sizes[part] if isinstance(part, str) else part for part in summands(name))


def as_range(name: str, setting: Any) -> Range:
    match setting:
        case Integral() if int(setting) >= 0:
            return int(setting), int(setting)
        case (Integral() as low, Integral() as high) if 0 <= int(low) <= int(high):
            return int(low), int(high)
    raise Error(f"dimension {name!r} needs a size or a (low, high) range, not {setting!r}")
