"""Tasks whose one sum of products cuBLAS or cuDNN can compute. A map kernel does what is left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Apply, Const, Expr, Load, Reduce, conjuncts, inside
from ansorlite.ir.index import Axis, Ix, constant_part, flatten, highest, strides, terms
from ansorlite.ir.node import rewriter
from ansorlite.ir.structure import loads_in, span
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import KernelSpec, Packing
from ansorlite.plan.library import CUBLAS, CUDNN, LibraryCall, View, library_version
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.lowering import lower
from ansorlite.sketches.nest import Nest, memory_order
from ansorlite.sketches.printer import print_kernel
from ansorlite.sketches.rounding import Rounding
from ansorlite.sketches.rules.launch import launch
from ansorlite.sketches.rules.map import map_elements

Axes = Sequence[Axis]
#: A call, and the element of its result that the sum is.
_Match = tuple[LibraryCall, Sequence[Ix]]


@dataclass(frozen=True)
class _Window:
    """A dimension of an image, which is read at `stride * place + dilation * tap - padding`."""

    extent: int
    step: int  # In memory.
    places: Axes = ()
    taps: Axes = ()
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def fitting(self, padding: int) -> int:
        """The places that there are with that much padding at both ends."""
        reach = self.dilation * (span(self.taps) - 1) + 1
        return (self.extent + 2 * padding - reach) // self.stride + 1

    @property
    def extra(self) -> int:
        """cuDNN pads both ends alike. So it may need more places in front, which are not read."""
        return max(
            span(self.places) - self.fitting(self.padding), -(self.padding // self.stride), 0
        )


def library_kernels(nest: Nest) -> dict[str, KernelSpec]:
    """The cuBLAS and cuDNN calls, by library, that can compute a nest not yet tiled."""
    definition = nest.definition
    if definition.symbols or definition.apart or len(nest.outermost) != 1 or not span(nest.axes):
        return {}
    (total,) = nest.outermost
    if nest.run > 1 or nest.row_sums:
        return {}
    if not (total.op == "sum" and isinstance(total.body, Apply) and total.body.op == "mul"):
        return {}
    a, b = map(_padded_load, total.body.operands)
    if a is None or b is None:
        return {}
    matches = _product(nest, a, b), _convolution(nest, a, b) or _convolution(nest, b, a)
    specs = {call.name: _kernel(nest, call, place) for call, place in filter(None, matches)}
    return {name: spec for name, spec in specs.items() if spec is not None}


def _padded_load(value: Expr) -> Load | None:
    """If the value reads floats in fixed forward steps, and is zero just outside their tensor."""
    guard: Expr = TRUE
    match value:
        case Apply("where", (condition, inner, Const(0))):
            guard, value = condition, inner
    if not isinstance(value, Load) or value.dtype not in dtypes.FLOATS or not value.tensor.size:
        return None
    if value.dtype in dtypes.FLOAT8:
        return None
    steps = [term for index in value.indices for term in terms(index).items()]
    is_regular = all(isinstance(axis, Axis) and step > 0 for axis, step in steps)
    is_padded = set(conjuncts(guard)) == set(conjuncts(inside(value.indices, value.tensor.shape)))
    return value if is_regular and is_padded else None


def _is_inside(load: Load) -> bool:
    return inside(load.indices, load.tensor.shape) is TRUE


def _flat(axes: Axes) -> Ix:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _view(nest: Nest, load: Load, *groups: Axes) -> View:
    """The strided view that a load reads, with a dimension for each group of axes."""
    axes, steps = [axis for group in groups for axis in group], terms(load.offset)
    return View(
        nest.definition.inputs.index(load.tensor),
        tuple(highest(axis.extent) for axis in axes),
        tuple(steps.get(axis, 0) for axis in axes),
        constant_part(load.offset),
        tuple(map(span, groups)),
    )


def _shared_and_own(nest: Nest, a: Load, b: Load) -> list[Axes]:
    """The axes of the result that both loads read, and those that each reads alone."""
    kinds = a.free & b.free, a.free - b.free, b.free - a.free
    return [[axis for axis in nest.axes if axis in kind] for kind in kinds]


def _call(nest: Nest, name: str, operands: Sequence[View], shape: Sequence[int]) -> LibraryCall:
    kind = nest.definition.operand_type(nest.outermost[0].dtype)
    stored = "float32" if kind == "tf32" else kind
    return LibraryCall(name, library_version(), tuple(operands), kind, tuple(shape), stored)


def _product(nest: Nest, a: Load, b: Load) -> _Match | None:
    """Operands that overlap themselves, as windows do, would have to be written out first."""
    depth = memory_order(nest.outermost[0])
    if not all(_is_inside(x) and span({*x.free, *depth}) <= highest(x.tensor.size) for x in (a, b)):
        return None
    if next((axis in a.free for axis in reversed(nest.axes) if axis in a.free ^ b.free), False):
        a, b = b, a  # The columns are stored innermost.
    batch, rows, columns = groups = _shared_and_own(nest, a, b)
    operands = _view(nest, a, batch, rows, depth), _view(nest, b, batch, columns, depth)
    return _call(nest, CUBLAS, operands, list(map(span, groups))), list(map(_flat, groups))


def _convolution(nest: Nest, image: Load, filters: Load) -> _Match | None:
    summed, (groups, places, own) = nest.outermost[0].axes, _shared_and_own(nest, image, filters)
    windows, channel, offset = list[_Window](), None, 0
    shape = list(map(highest, image.tensor.shape))
    for index, extent, step in zip(image.indices, shape, map(highest, strides(shape)), strict=True):
        steps, start = terms(index), constant_part(index)
        moving, taps = ([axis for axis in axes if axis in steps] for axes in (places, summed))
        if isinstance(index, int):
            if index not in range(extent):
                return None
            offset += start * step
        elif not moving and channel is None and index - start == _flat([*groups, *taps]):
            if start < 0 or highest(index) >= extent:
                return None
            channel, offset = (taps, step), offset + start * step
        elif len(moving) <= 1 and len(taps) <= 1 and len(moving) + len(taps) == len(steps):
            stride, dilation = (steps[axes[0]] if axes else 1 for axes in (moving, taps))
            windows.append(_Window(extent, step, moving, taps, stride, dilation, -start))
        else:
            return None
    channels, step = channel or ([], 1)
    used = [*channels, *(axis for w in windows for axis in (*w.places, *w.taps))]
    is_whole = len(used) == len({*used}) and {*used} == {*summed, *places}
    if not (is_whole and _is_inside(filters) and any(w.taps and w.places for w in windows)):
        return None
    first = windows[0]
    is_batch = not first.taps and (first.stride, first.padding) == (1, 0)
    batch = windows.pop(0) if is_batch and span(first.places) <= first.extent else _Window(1, 1)
    windows = [_Window(1, 1)] * (2 - len(windows)) + windows
    if len(windows) > 3:
        return None
    extents = span(batch.places), *(w.extent for w in windows), span([*groups, *channels])
    steps_in_memory = batch.step, *(w.step for w in windows), step
    slot, outputs = nest.definition.inputs.index(image.tensor), [*groups, *own]
    operands = (
        View(slot, extents, steps_in_memory, offset, extents),
        _view(nest, filters, outputs, *(w.taps for w in windows), channels),
    )
    padding = tuple(w.padding + w.extra * w.stride for w in windows)
    sizes = extents[0], *map(_Window.fitting, windows, padding), span(outputs)
    call = replace(
        _call(nest, CUDNN, operands, sizes),
        strides=tuple(w.stride for w in windows),
        padding=padding,
        dilations=tuple(w.dilation for w in windows),
        groups=span(groups),
    )
    return call, [
        _flat(batch.places),
        *(_flat(w.places) + w.extra for w in windows),
        _flat(outputs),
    ]


def _alone(nest: Nest, call: LibraryCall, place: Sequence[Ix]) -> LibraryCall | None:
    """The call that writes the task's output itself, if there is one."""
    (store, *others), (total,) = nest.stores, nest.outermost
    output = store.place.tensor
    is_same = (output.dtype, output.size) == (call.dtype, math.prod(call.shape))
    if others or not is_same or store.place.offset != flatten(place, call.shape):
        return None
    match store.value:
        case Reduce():
            return call
        case Apply("add", (Load() as bias, other) | (other, Load() as bias)) if other is total:
            columns = call.shape[-1]
            is_row = bias.offset == place[-1] and _is_inside(bias) and bias.dtype == call.dtype
            if call.name == CUBLAS and call.shape[0] == 1 and is_row:
                view = View(
                    nest.definition.inputs.index(bias.tensor), (columns,), (1,), 0, (columns,)
                )
                return replace(call, operands=(*call.operands, view))
    return None


def _rest(nest: Nest, call: LibraryCall, place: Sequence[Ix]) -> KernelSpec:
    """The kernel that reads the call's result, as one more input, in place of the sum."""
    product = Tensor("product", call.shape, call.dtype)
    given = rewriter(lambda node, _: Load(product, tuple(place)) if type(node) is Reduce else None)
    rest = nest.but(
        rounding=Rounding(),
        definition=replace(nest.definition, inputs=(*nest.definition.inputs, product)),
        stores=tuple(replace(store, value=given(store.value)) for store in nest.stores),
        chained=False,
    )
    spec = print_kernel(lower(launch(map_elements(rest, Choices({})), Choices({}))))
    note = f"# {call.name} ({call.version}) computes the sum as `product`; this does the rest.\n"
    return replace(spec, source=note + spec.source, packings=spec.packings[:-1])


def _kernel(nest: Nest, call: LibraryCall, place: Sequence[Ix]) -> KernelSpec | None:
    inputs = nest.definition.inputs
    if alone := _alone(nest, call, place):
        lines = [
            f"{call.name} ({call.version}) computes all of this.",
            *nest.definition.header,
        ]
        comment = "".join(f"# {line}\n" for line in lines)
        call, spec = alone, KernelSpec(comment, (), (0, 1), 1, 1, (None,) * len(inputs))
    else:
        if call.name == CUBLAS:  # Unlike cuDNN, it can hand over its sums unrounded.
            call = replace(call, dtype=dtypes.in_registers(call.dtype))
        spec = _rest(nest, call, place)
    packings, operands = list(spec.packings), list(call.operands)
    reads = [load.tensor for load in loads_in(*nest.values)]
    for number, view in enumerate(call.operands):
        if packings[view.slot] is not None:
            return None
        if number < 2 and inputs[view.slot].constant and reads.count(inputs[view.slot]) == 1:
            packings[view.slot] = Packing(view.extents, view.strides, view.offset)
            steps = tuple(map(highest, strides(view.shape)))
            operands[number] = View(view.slot, view.shape, steps, 0, view.shape)
    return replace(spec, packings=tuple(packings), library=replace(call, operands=tuple(operands)))
