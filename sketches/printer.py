"""The printer: the only code that writes Triton."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Apply, Const, Expr, Loaded, NotNegative, Position, conjuncts
from ansorlite.ir.formula import INFIX, inequality
from ansorlite.ir.index import (
    Atom,
    Axis,
    Div,
    Index,
    Ix,
    Mod,
    Product,
    Symbol,
    affine,
    constant_part,
    highest,
    product,
    signed_sum,
    terms,
)
from ansorlite.ir.node import Node, walk
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import ENTRY, Argument, KernelSpec
from ansorlite.sketches import spelling
from ansorlite.sketches.blocks import (
    Across,
    Carried,
    Dot,
    Lane,
    Loop,
    Read,
    Result,
    Transfer,
    Write,
    lanes_of,
)
from ansorlite.sketches.choices import round_up
from ansorlite.sketches.lowering import Lowered, lane_of, step_of
from ansorlite.sketches.scopes import Scopes, Value

_LONGEST_INLINE = 48
_CACHE_LINE = 128
_MOST_PREFETCHED_LINES = 2048  # By one program.
_ROLES = {"add": "total", "mul": "scaled", "div": "ratio", "sub": "difference", "where": "chosen"}


def print_kernel(lowered: Lowered) -> KernelSpec:
    return _Printer(lowered).kernel()


def _shape(lanes: tuple[Lane, ...]) -> str:
    return str([lane.extent for lane in lanes])


class _Printer:
    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.nest, self.scopes = lowered, lowered.nest, Scopes()
        self.writes = lowered.partials + lowered.writes
        self.nodes = walk(*((write.place, write.value) for write in self.writes))
        self.uses = Counter(part for node in self.nodes for part in node.parts)
        self.uses.update(write.value for write in self.writes)
        self.scratch = [write.place.tensor for write in lowered.partials]
        tiles = self.nest.persistent or lowered.program.extent
        self.grid = tiles if self.writes else 0, self.nest.parts
        self.arguments: dict[Any, Argument] = {}
        self.tile_numbers = dict(lowered.grid.values())
        self.tile_of = {lane_of(tile): number for tile, (number, _) in lowered.grid.items()}
        reach = (
            abs(node.offset) + sum(abs(c) * atom.bounds[1] for atom, c in node.terms)
            for node in self.nodes
            if isinstance(node, Index)
        )
        self.index_type = "int64" if max(reach, default=0) >= 2**31 else "int32"

    # The kernel as a whole.

    def kernel(self) -> KernelSpec:
        nest, definition = self.nest, self.nest.definition
        self._prologue()
        if nest.persistent:
            self._tiles_in_turn()
            self._trigger("late")
        else:
            self._main_loops()
            self._trigger("late")
            if self.lowered.partials:
                self._gather_parts()
            self._store_results()
        tensors = definition.inputs + definition.outputs
        arguments = sorted(self.arguments.values(), key=lambda a: (a.role != "tensor", a.slot))
        partial_bytes = sum(4 * highest(product(t.shape[1:])) for t in self.scratch)
        return KernelSpec(
            self._source([argument.name for argument in arguments]),
            tuple(arguments),
            self.grid,
            nest.warps,
            nest.stages,
            tuple(self.lowered.packings.get(x.name) for x in tensors[: len(definition.inputs)]),
            partial_bytes,
            nest.overlap != "off",
        )

    def _source(self, parameters: list[str]) -> str:
        body = textwrap.indent("\n".join(self.scopes.lines or ["pass"]), "    ")
        comment = str(self.nest.definition).splitlines()
        comment += [
            f"{name} is packed as {list(packing.shape)}, with strides {list(packing.strides)}."
            for name, packing in self.lowered.packings.items()
            if packing is not None
        ]
        grid = "({}, {})".format(*self.grid)
        comment.append(f"Grid {grid}, num_warps={self.nest.warps}, num_stages={self.nest.stages}.")
        wrapped = (
            part for line in comment for part in textwrap.wrap(line, 98, subsequent_indent="    ")
        )
        head = [*(f"# {line}" for line in wrapped), "import triton", "import triton.language as tl"]
        if "libdevice." in body:
            head.append("from triton.language.extra import libdevice")
        functions = [
            f"@triton.jit\ndef {name}(a, b):\n    return {text}"
            for name, text in spelling.HELPERS.items()
            if re.search(rf"(?<![.\w]){name}\b", body)
        ]
        functions.append(f"@triton.jit\ndef {ENTRY}({', '.join(parameters)}):\n{body}\n")
        return "\n\n\n".join(["\n".join(head), *functions])

    def _prologue(self) -> None:
        """Until the kernel before has ended, only constants may be touched."""
        reads = [
            node
            for node in walk(*(write.value for write in self.writes))
            if isinstance(node, Read | Transfer) and node.tensor not in self.scratch
        ]
        early = [r for r in reads if self.nest.early_loads and self._is_outside_loops(r)]
        constants = [r for r in reads if _reads_only_constants(r)]
        self._trigger("first")
        if self.nest.prefetch:
            for weight in dict.fromkeys(r.tensor for r in constants if r not in early):
                self._prefetch(weight)
        for read in early:
            if read in constants:
                self.value(read)
        if self.nest.overlap != "off":
            self.scopes.lines.append("tl.extra.cuda.gdc_wait()")
        self._trigger("early")
        for read in early:
            self.value(read)

    def _main_loops(self) -> None:
        main = [write.value for write in self.lowered.partials or self.writes]
        for node in walk(*main, stop=lambda node: isinstance(node, Result | Dot | Across)):
            if isinstance(node, Result | Dot | Across) and self._is_outside_loops(node):
                self.value(node)

    def _tiles_in_turn(self) -> None:
        program, name = self.lowered.program, self.scopes.name("tile")
        nested = any(isinstance(node, Loop) for node in self.nodes)
        how = "flatten=True" if nested else f"num_stages={self.nest.stages}"
        span = f"tl.program_id(0), {program.extent}, {self.nest.persistent}, {how}"
        with self.scopes.loop(f"for {name} in tl.range({span}):", program, *self.tile_numbers):
            self.scopes.known[program] = self._widened_index(name)
            self._store_results()

    def _is_outside_loops(self, node: Node) -> bool:
        fixed = self.lowered.program, self.lowered.part, *self.tile_numbers
        return all(isinstance(axis, Lane) or axis in fixed for axis in node.free)

    def _trigger(self, moment: str) -> None:
        if self.nest.overlap == moment:
            self.scopes.lines.append("tl.extra.cuda.gdc_launch_dependents()")

    def _prefetch(self, weight: Tensor) -> None:
        """Each program asks for its share of the weight's cache lines."""
        size, line = highest(weight.size), _CACHE_LINE // dtypes.ITEMSIZE[weight.dtype]
        program, part = self.lowered.program, self.lowered.part
        share = round_up(-(-size // line // (highest(self.grid[0]) * self.nest.parts)))
        if share <= _MOST_PREFETCHED_LINES and size < 2**29:
            lines = Lane("line", max(share, 2), -1.0)
            first = (program.index * self.nest.parts + part.index) * lines.extent
            offset = self.index((first + lines.index) * line)
            place = f"{self._pointer(weight)} + tl.minimum({offset.text}, {size - 1})"
            self.scopes.lines.append(spelling.PREFETCH.format(place))

    def _gather_parts(self) -> None:
        for write in self.lowered.partials:
            self._store(write)
        self.arguments["arrivals"] = Argument("arrivals_ptr", "arrivals", "int32")
        counter = f"arrivals_ptr + {self.index(self.lowered.program.index).text}"
        self.scopes.lines.extend(
            [
                "tl.debug_barrier()",
                f'if tl.atomic_add({counter}, 1, sem="acq_rel") < {self.nest.parts - 1}:',
                "    return  # The last part to arrive finishes the tile.",
                f"tl.store({counter}, 0)",
            ]
        )

    def _store_results(self) -> None:
        serial = [step_of(tile) for tile in self.nest.tiles if tile.serial]
        inner = [w for w in self.lowered.writes if not w.place.free.isdisjoint(serial)]
        inner += [
            write
            for write in self.lowered.writes
            if write not in inner and not write.value.free.isdisjoint(serial)
        ]
        for write in self.lowered.writes:
            if write not in inner:
                self._store(write)
        if inner:
            self._loop(serial[0], lambda: [self._store(write) for write in inner])

    def _store(self, write: Write) -> None:
        place = write.place
        lanes = lanes_of(place, write.value)
        stored = "uint8" if place.dtype == "bool" else place.dtype
        value = self._converted(self.value(write.value), stored)
        if isinstance(place, Transfer):
            block = self._filling(value, lanes).tight + ".T" * (place.lanes != lanes)
            line = f"{self._window(place)}.store({self._corner(place)}, {block})"
        else:
            mask = "" if place.mask is TRUE else f", mask={self._mask(place.mask, lanes)}"
            line = f"tl.store({self._address(place, lanes)}, {value.over(lanes).text}{mask})"
        self.scopes.lines.append(line)

    def _loop(self, step: Axis, body: Callable[[], object]) -> None:
        name = self.scopes.name(step.name)
        with self.scopes.loop(f"for {name} in range({self.index(step.extent).text}):", step):
            self.scopes.known[step] = self._widened_index(name)
            body()

    # Parameters.

    def _slot(self, tensor: Tensor) -> int:
        definition = self.nest.definition
        return [t.name for t in definition.inputs + definition.outputs].index(tensor.name)

    def _pointer(self, tensor: Tensor) -> str:
        if tensor in self.scratch:
            self.arguments["partials"] = Argument("partials_ptr", "partials", "float32")
            before = sum(t.size for t in self.scratch[: self.scratch.index(tensor)])
            return f"partials_ptr + {self.index(before).tight}" if before else "partials_ptr"
        argument = Argument(f"{tensor.name}_ptr", "tensor", tensor.dtype, self._slot(tensor))
        return self.arguments.setdefault(tensor.name, argument).name

    def _window(self, transfer: Transfer) -> str:
        tensor, key = transfer.tensor, (transfer.tensor.name, transfer.window)
        if key not in self.arguments:
            name = self.scopes.name(f"{tensor.name}_blocks")
            slot = self._slot(tensor)
            self.arguments[key] = Argument(name, "tensor", tensor.dtype, slot, transfer.window)
        return self.arguments[key].name

    # Indices.

    def _once(self, node: Node, make: Callable[[], Any], purpose: str = "") -> Any:
        """Compute something in the outermost scope that can, unless it is known there."""
        key = (node, purpose) if purpose else node
        with self.scopes.at(self.scopes.home(node)):
            if key not in self.scopes.known:
                self.scopes.known[key] = make()
            return self.scopes.known[key]

    def _widened_index(self, text: str, lanes: tuple[Lane, ...] = ()) -> Value:
        return Value(text if self.index_type == "int32" else f"tl.cast({text}, tl.int64)", lanes)

    def index(self, index: Ix) -> Value:
        """Terms on the same lanes are added up before they are broadcast."""
        steps, lanes = terms(index), lanes_of(index)
        groups: dict[tuple[Lane, ...], list[tuple[str, int]]] = {}
        for lane in lanes:
            number = self.tile_of.get(lane)
            if number and lane in steps and steps.get(number) == steps[lane] * lane.extent:
                del steps[number]
                groups[lane,] = [(self._positions(lane, number).text, steps.pop(lane))]
        for atom, coefficient in steps.items():
            value: Value = self._once(atom, lambda atom=atom: self._atom(atom))  # type: ignore[misc]
            groups.setdefault(value.lanes, []).append((value.text, coefficient))
        pieces: list[tuple[str, int]] = []
        for own, group in sorted(groups.items(), key=lambda item: [lane.rank for lane in item[0]]):
            if len(group) == 1 or own in ((), lanes):
                pieces += [(Value(text, own).over(lanes).text, c) for text, c in group]
            else:
                pieces.append((Value(signed_sum(group), own, loose=True).over(lanes).text, 1))
        text = signed_sum(pieces, constant_part(index))
        return Value(text, lanes, self.index_type, loose=" " in text or text[0] == "-")

    def _positions(self, lane: Lane, number: Axis) -> Value:
        def make() -> Value:
            start = self.index(number.index * lane.extent).text
            return self.scopes.assign(lane.name, Value(f"{start} + tl.arange(0, {lane.extent})"))

        result: Value = self._once(number, make, "positions")
        return result

    def _atom(self, atom: Atom) -> Value:
        assign = self.scopes.assign
        match atom:
            case Lane(name, extent):
                number = self.tile_of.get(atom)
                role = f"{name}_lane" if number is not None and number.extent != 1 else name
                return assign(role, self._widened_index(f"tl.arange(0, {extent})", (atom,)))
            case Axis() if atom in self.tile_numbers:
                return assign(atom.name, self.index(self.tile_numbers[atom]))
            case Axis(name):
                dimension = (self.lowered.program, self.lowered.part).index(atom)
                return assign(name, self._widened_index(f"tl.program_id({dimension})"))
            case Symbol(name):
                slot = self.nest.definition.symbols.index(atom)
                self.arguments[atom] = Argument(f"size_{name}", "size", self.index_type, slot)
                return Value(f"size_{name}")
            case Product(factors):
                lanes = lanes_of(atom)
                texts = (self.index(factor.index).over(lanes).tight for factor in factors)
                return (
                    Value(" * ".join(texts), lanes)
                    if not lanes
                    else assign("product", Value(" * ".join(texts), lanes))
                )
            case Div(operand, divisor) | Mod(operand, divisor):
                a, b = self.index(operand), self.index(divisor)
                sign, word = ("//", "div") if isinstance(atom, Div) else ("%", "mod")
                value = Value(f"{a.tight} {sign} {b.tight}", a.lanes)
                if not a.lanes and atom.free <= {self.lowered.program}:
                    return Value(f"({value.text})")
                stem = a.text.split("_")[0] if a.text.isidentifier() else "index"
                return assign(f"{stem}_{word}{divisor if isinstance(divisor, int) else ''}", value)
            case Loaded(loaded, extent):
                given, last = self.value(loaded), self.index(extent - 1).text
                text = f"tl.minimum(tl.maximum({given.text}, 0), {last}).to(tl.{self.index_type})"
                return assign("index", Value(text, given.lanes))
        raise AssertionError(atom)

    def _address(self, read: Read, lanes: tuple[Lane, ...]) -> str:
        """Pointers over all the lanes. What does not change in this loop is added up before it."""
        steps, depth = terms(read.offset), self.scopes.depth
        moving = {a: c for a, c in steps.items() if depth and self.scopes.home(a) == depth}
        fixed = read.offset - affine(moving)

        def offset_by(base: Value, offset: Ix) -> Value:
            if offset == 0:
                return base
            step, both = self.index(offset), lanes_of(offset, *base.lanes)
            return Value(f"{base.over(both).text} + {step.over(both).tight}", both, loose=True)

        pointers = Value(self._pointer(read.tensor))
        if moving and isinstance(fixed, Index):
            role, start = f"{read.tensor.name}_ptrs", pointers
            pointers = self._once(
                fixed, lambda: self.scopes.assign(role, offset_by(start, fixed)), role
            )
            pointers = offset_by(pointers, affine(moving))
        else:
            pointers = offset_by(pointers, read.offset)
        return self._filling(pointers, lanes).text

    def _corner(self, transfer: Transfer) -> str:
        texts = [self.index(start).text for start in transfer.corner]
        if self.index_type != "int32":
            texts = [f"tl.cast({text}, tl.int32)" for text in texts]
        return f"[{', '.join(texts)}]"

    def _mask(self, mask: Expr, lanes: tuple[Lane, ...]) -> str:
        groups: dict[tuple[Lane, ...], list[Value]] = {}
        for condition in conjuncts(mask):
            value = self.value(condition)
            groups.setdefault(value.lanes, []).append(value)
        joined = []
        for own, group in groups.items():
            both = Value(" & ".join(value.tight for value in group), own, "bool", loose=True)
            joined.append((group[0] if len(group) == 1 else both).over(lanes))
        return joined[0].text if len(joined) == 1 else " & ".join(value.tight for value in joined)

    # Values.

    def value(self, node: Expr) -> Value:
        if isinstance(node, Const):
            text, dtype = spelling.literal(node), dtypes.in_registers(node.dtype)
            return Value(f"tl.full([], {text}, {spelling.type_name(dtype)})", (), dtype)
        hoisted = self.scopes.home(node) < self.scopes.depth

        def make() -> Value:
            value = self._compute(node)
            inline = isinstance(node, Apply | NotNegative | Position) and self.uses[node] == 1
            if inline and not hoisted and len(value.text) <= _LONGEST_INLINE:
                return value
            return self.scopes.assign(_role(node), value)

        result: Value = self._once(node, make)
        return result

    def _converted(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        if dtype == "bool":
            wide = self._converted(value, dtypes.in_registers(value.dtype))
            return Value(f"{wide.tight} != 0", value.lanes, dtype, loose=True)
        if "bfloat16" in (value.dtype, dtype) and "float32" not in (value.dtype, dtype):
            value = self._converted(value, "float32")
        name = spelling.type_name(dtype)
        text = f"{value.tight}.to({name})" if value.lanes else f"tl.cast({value.text}, {name})"
        return Value(text, value.lanes, dtype)

    def _held(self, node: Expr) -> Value:
        """A value in the type that arithmetic uses."""
        return self._converted(self.value(node), dtypes.in_registers(node.dtype))

    def _filling(self, value: Value, lanes: tuple[Lane, ...]) -> Value:
        """A value with all of these dimensions at their full size."""
        if value.lanes == lanes:
            return value
        text = f"tl.broadcast_to({value.over(lanes).text}, {_shape(lanes)})"
        return Value(text, lanes, value.dtype)

    def _compute(self, node: Expr) -> Value:
        lanes = lanes_of(node)
        match node:
            case Position(index):
                return self._converted(self.index(index), "int64")
            case NotNegative(index):
                left, sign, right = inequality(index)
                a, b = (self.index(side).over(lanes).text for side in (left, right))
                return Value(f"{a} {sign} {b}", lanes, "bool", loose=True)
            case Read(tensor, _, mask, fill):
                options = [self._address(node, lanes)]
                if mask is not TRUE:
                    other = int(fill.value) if fill.dtype == "bool" else spelling.literal(fill)
                    options += [f"mask={self._mask(mask, lanes)}", f"other={other}"]
                if tensor in self.scratch:
                    options.append('cache_modifier=".cg"')
                stored = "uint8" if tensor.dtype == "bool" else tensor.dtype
                loaded = Value(f"tl.load({', '.join(options)})", lanes, stored)
                return self._converted(loaded, tensor.dtype)
            case Transfer():
                text = f"{self._window(node)}.load({self._corner(node)})"
                return Value(text + ".T" * (node.lanes != lanes), lanes, node.dtype)
            case Apply():
                return self._apply(node, lanes)
            case Across(op, lane, inner):
                return self._across(op, lane, inner)
            case Dot():
                return self._dot(node)
            case Result(loop, number):
                results: list[Value] = self._once(loop, lambda: self._run(loop))
                return results[number]
        raise AssertionError(node)

    def _apply(self, node: Apply, lanes: tuple[Lane, ...]) -> Value:
        op, dtype = node.op, dtypes.in_registers(node.dtype)
        if op == "cast":
            return self._converted(self.value(node.operands[0]), node.dtype)
        given = node.operands[-1].dtype
        sign = INFIX.get(op)
        if op == "rem" and given not in dtypes.FLOATS:
            sign = "%"
        elif op in ("max", "min") and given == "bool":
            sign = "|" if op == "max" else "&"

        def operand(part: Expr) -> Value:
            if isinstance(part, Const):
                is_small = part.dtype in dtypes.INTEGERS and abs(part.value) < 128
                bare = spelling.is_plain(part) and "libdevice" not in callee
                if bare or (sign and is_small):
                    return Value(spelling.literal(part))
            return self._held(part).over(lanes)

        callee = "" if sign or op in ("neg", "not", "isnan") else spelling.function(op, given)
        values = [operand(part) for part in node.operands]
        if callee:
            return Value(f"{callee}({', '.join(v.text for v in values)})", lanes, dtype)
        a = values[0].tight
        unary = {"neg": f"-{a}", "not": f"{a} == 0", "isnan": f"{a} != {a}"}
        return Value(unary.get(op) or f"{a} {sign} {values[1].tight}", lanes, dtype, loose=True)

    def _across(self, op: str, lane: Lane, inner: Expr) -> Value:
        lanes, dtype = lanes_of(inner, lane), dtypes.in_registers(inner.dtype)
        block = self._filling(self._held(inner), lanes)
        if dtypes.ITEMSIZE[dtype] < 4:
            block = self._converted(block, "int32")
        dimension = lanes.index(lane)
        if op == "sum" or (op != "prod" and dtype not in dtypes.FLOATS):
            text = f"tl.{op}({block.text}, {dimension})"
        else:
            text = f"tl.reduce({block.text}, {dimension}, {spelling.COMBINERS[op]})"
        rest = tuple(other for other in lanes if other is not lane)
        return self._converted(Value(text, rest, block.dtype), dtype)

    def _dot(self, node: Dot) -> Value:
        rows, depth, columns = node.lanes
        dtype = "float32" if node.operand_type == "tf32" else node.operand_type
        options = [
            self._filling(self._converted(self.value(operand), dtype), lanes).text
            for operand, lanes in ((node.left, (rows, depth)), (node.right, (depth, columns)))
        ]
        if node.plus is not None:
            options.append(self.value(node.plus).text)
        if dtype == "float32":
            options.append(f'input_precision="{"tf32" if node.operand_type == "tf32" else "ieee"}"')
        return Value(f"tl.dot({', '.join(options)})", (rows, columns), "float32")

    def _run(self, loop: Loop) -> list[Value]:
        variables = []
        for carried in loop.carried:
            dtype = dtypes.in_registers(carried.dtype)
            start = f"{_shape(carried.lanes)}, {spelling.literal(carried.start)}"
            block = Value(f"tl.full({start}, {spelling.type_name(dtype)})", carried.lanes, dtype)
            variables.append(self.scopes.assign(carried.name, block))

        def body() -> None:
            self.scopes.known.update(zip(loop.carried, variables, strict=True))
            # A lone variable can be overwritten at once; several are all read first.
            compute = self._compute if len(variables) == 1 else self._named
            updates = [compute(update) for update in loop.updates]
            for variable, update in zip(variables, updates, strict=True):
                self.scopes.lines.append(f"{variable.text} = {update.text}")

        self._loop(loop.step, body)
        return variables

    def _named(self, node: Expr) -> Value:
        return self.scopes.assign(_role(node), self.value(node))


def _reads_only_constants(read: Read | Transfer) -> bool:
    """Whether neither the tensor nor the place that is read depends on the network's inputs."""
    return all(node.tensor.constant for node in walk(read) if isinstance(node, Read | Transfer))


def _role(node: Expr) -> str:
    match node:
        case Read(tensor) | Transfer(tensor):
            return tensor.name
        case Across(op):
            return f"{op}_of_row"
        case Carried(name):
            return name
        case Dot():
            return "product"
        case _ if node.dtype == "bool":
            return "in_range" if isinstance(node, NotNegative) else "condition"
        case Apply(op):
            return _ROLES.get(op, f"{op}_value")
    return "position"
