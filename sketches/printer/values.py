"""Printing what is computed: loads, arithmetic, reductions, dots and loops."""

from __future__ import annotations

import math
from functools import cached_property

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import TRUE, Apply, Const, Expr, NotNegative, Position, const
from ansorlite.ir.formula import INFIX, inequality
from ansorlite.ir.node import Node, walk
from ansorlite.ir.quantization import (
    before_saturation,
    without_float_casts,
)
from ansorlite.ir.structure import factors, is_quantizing, is_step
from ansorlite.sketches.blocks import (
    Across,
    Awaited,
    Carried,
    Dot,
    Half,
    Lane,
    Loop,
    Read,
    Regrouped,
    Reported,
    Result,
    RunSums,
    Tf32Part,
    Unpacked,
    lanes_of,
)
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.printer.addresses import shape_of
from ansorlite.sketches.printer.conversions import ConversionPrinter
from ansorlite.sketches.printer.scopes import Value
from ansorlite.sketches.tf32x3 import parts_of, split_product
from ansorlite.sketches.tma import TmaCopy

_LONGEST_INLINE = 48
_MOST_IMPRECISE_TERMS = 128
_ROLES = {"add": "total", "mul": "scaled", "div": "ratio", "sub": "difference", "where": "chosen"}


class ValuePrinter(ConversionPrinter):
    @cached_property
    def _decisive(self) -> set[Node]:
        """Values whose last bit can matter: the fast division may make floor(6 / 3) be 1."""
        steps = [node for node in self.nodes if is_step(node)]
        # What leads up to quantizing is inexact anyway. Its own division is not.
        divisions = {_own_division(node) for node in steps if is_quantizing(node)}
        exact = walk(*(node for node in steps if not is_quantizing(node)))
        return {*exact, *(node for node in divisions if node is not None)}

    @cached_property
    def _only_rounded(self) -> set[Node]:
        """Terms that are scaled and quantized at once. Only their absolute error matters."""
        steps = (x.operands[0] for x in self.nodes if isinstance(x, Apply) and x.op == "round_clip")
        terms = walk(*steps, stop=lambda x: not (isinstance(x, Apply) and x.op in ("add", "mul")))
        return {x for x in terms if self.uses[x] == 1}

    @cached_property
    def _before_offsets(self) -> set[Node]:
        """Terms that get a line ahead of a whole block of offsets, or registers would hold both."""
        sums = (x.operands for x in self._only_rounded if isinstance(x, Apply) and x.op == "add")
        return {a for a, b in sums if isinstance(b, Read) and len(lanes_of(b)) > 1}

    @cached_property
    def _stores_few_digits(self) -> bool:
        return all(dtypes.ITEMSIZE[write.place.dtype] <= 2 for write in self.lowered.writes)

    def value(self, node: Expr) -> Value:
        if isinstance(node, Const):
            text, dtype = spelling.literal(node), dtypes.in_registers(node.dtype)
            return Value(f"tl.full([], {text}, {spelling.type_name(dtype)})", (), dtype)
        hoisted = self.scopes.home(node) < self.scopes.depth

        def make() -> Value:
            value = self._compute(node)
            inline = isinstance(node, Apply | NotNegative | Position) and self.uses[node] == 1
            inline = inline and node not in self._before_offsets
            if inline and not hoisted and len(value.text) <= _LONGEST_INLINE:
                return value
            return self.scopes.assign(_role(node), value)

        result: Value = self._once(node, make)
        return result

    def _compute(self, node: Expr) -> Value:
        lanes = lanes_of(node)
        match node:
            case Position(index):
                return self._convert(self.index(index), "int64")
            case NotNegative(index):
                left, sign, right = inequality(index)
                a, b = (self.index(side).over(lanes).text for side in (left, right))
                return Value(f"{a} {sign} {b}", lanes, "bool", loose=True)
            case Read(tensor, _, mask, fill):
                if mask is not TRUE and _spoils_neighbours(fill):
                    zeroed = self.value(Read(tensor, node.offset, mask, const(0, fill.dtype)))
                    choice = f"{self._mask(mask, lanes)}, {zeroed.text}, {self.value(fill).text}"
                    return Value(f"tl.where({choice})", lanes, tensor.dtype)
                options = [self._address(node, lanes)]
                if mask is not TRUE:
                    other = int(fill.value) if fill.dtype == "bool" else spelling.literal(fill)
                    options += [f"mask={self._mask(mask, lanes)}", f"other={other}"]
                if tensor in self.scratch:
                    options.append('cache_modifier=".cg"')
                stored = "uint8" if tensor.dtype == "bool" else tensor.dtype
                loaded = Value(f"tl.load({', '.join(options)})", lanes, stored)
                return self._convert(loaded, tensor.dtype)
            case TmaCopy():
                return self._copied_in(node)
            case Apply():
                return self._apply(node, lanes)
            case Reported():
                return self._report(node, lanes)
            case Across(op, lane, inner):
                return self._across(op, lane, inner)
            case Dot():
                return self._dot(node)
            case Awaited(product):
                return Value(f"wait_for({self.value(product).text})", lanes, "float32")
            case Tf32Part(inner, is_high):
                whole = self._working_value(inner)
                return Value(f"round_to_tf32({whole.text})", lanes, "float32") if is_high else whole
            case Regrouped():
                return self._regroup(node, lanes)
            case Half(whole, _, _, number):
                halves: list[Value] = self._once(whole, lambda: self._halves(node, lanes), "halves")
                return halves[number]
            case Result(loop, number):
                results: list[Value] = self._once(loop, lambda: self._run(loop))
                return results[number]
        raise AssertionError(node)

    def _apply(self, node: Apply, lanes: tuple[Lane, ...]) -> Value:
        op, dtype = node.op, dtypes.in_registers(node.dtype)
        if (quantized := self._quantizing(node, lanes)) is not None:
            return quantized
        if op == "cast":
            return self._convert(self.value(node.operands[0]), node.dtype)
        if op == "bits":
            held, name = self._working_value(node.operands[0]).text, spelling.type_name(dtype)
            return Value(f"tl.cast({held}, {name}, bitcast=True)", lanes, dtype)
        if self._stores_few_digits and (found := _gelu(node)) and node not in self._decisive:
            gated = self._working_value(found[0]).over(lanes).text
            others = [self._working_value(x).over(lanes).tight for x in found[1:]]
            return Value(" * ".join([f"twice_gelu({gated})", *others]), lanes, dtype, bool(others))
        inner = _plus_one(node)
        if inner is not None and dtype == "float32" and node not in self._decisive:
            argument = self._working_value(inner.operands[0])
            return Value(f"one_plus_{inner.op}({argument.text})", lanes, dtype)
        if op == "erf" and dtype == "float32" and node in self._only_rounded - self._decisive:
            argument = self._working_value(node.operands[0])
            return Value(f"one_plus_erf({argument.text}) - 1.0", lanes, dtype, loose=True)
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
                if bare or (sign and is_small and op not in scalars.BITWISE):
                    return Value(spelling.literal(part))
            return self._working_value(part).over(lanes)

        callee = "" if sign or op in ("neg", "not", "isnan") else spelling.function(op, given)
        if op in spelling.EXACT and dtype == "float32" and node in self._decisive:
            callee = spelling.EXACT[op]
        values = [operand(part) for part in node.operands]
        if callee:
            return Value(f"{callee}({', '.join(v.text for v in values)})", lanes, dtype)
        a = values[0].tight
        unary = {"neg": f"-{a}", "not": f"{a} == 0", "isnan": f"{a} != {a}"}
        return Value(unary.get(op) or f"{a} {sign} {values[1].tight}", lanes, dtype, loose=True)

    def _report(self, node: Reported, lanes: tuple[Lane, ...]) -> Value:
        """Nothing is stored unless an index is outside its table."""
        checks = walk(*self.nest.definition.formulas) if self.nest.definition.apart else self.nodes
        count = 1 + max(x.number for x in checks if isinstance(x, Reported | BoundsCheck))
        flags = self.parameters.scratch("faults", "int32", count)
        holds = self.scopes.assign("in_table", self._filling(self.value(node.condition), lanes))
        mask = f"~{holds.text}"
        if node.live is not TRUE:
            mask += f" & ({self._mask(node.live, lanes)})"
        flag = self._filling(Value(f"{flags} + {node.number}"), lanes)
        self.scopes.lines.append(f"tl.store({flag.text}, 1, mask={mask})")
        return holds

    def _across(self, op: str, lane: Lane, inner: Expr) -> Value:
        lanes, dtype = lanes_of(inner, lane), dtypes.in_registers(inner.dtype)
        block = self._filling(self._working_value(inner), lanes)
        if dtypes.ITEMSIZE[dtype] < 4:
            block = self._convert(block, "int32")
        dimension = lanes.index(lane)
        if op == "sum" or (op != "prod" and dtype not in dtypes.FLOATS):
            text = f"tl.{op}({block.text}, {dimension})"
        else:
            text = f"tl.reduce({block.text}, {dimension}, {spelling.COMBINERS[op]})"
        rest = tuple(other for other in lanes if other is not lane)
        return self._convert(Value(text, rest, block.dtype), dtype)

    def _dot(self, node: Dot) -> Value:
        rows, depth, columns = node.lanes
        if node.operand_type == "float32" and self.nest.tf32x3:
            product = split_product(parts_of(node.left), parts_of(node.right), node.lanes)
            return self._compute(product if node.plus is None else node.plus + product)
        left = self._operand(node.left, (rows, depth), node.operand_type)
        options = [left.text, self._operand(node.right, (depth, columns), node.operand_type).text]
        if node.plus is not None:
            options.append(self.value(node.plus).text)
        if node.operand_type == "int8":
            options.append("out_dtype=tl.int32")
        elif node.operand_type in dtypes.FLOAT8:  # Hopper adds these up with only 14 bits.
            options.append(f"max_num_imprecise_acc={min(depth.extent, _MOST_IMPRECISE_TERMS)}")
        if left.dtype == "float32":
            options.append(f'input_precision="{"tf32" if node.operand_type == "tf32" else "ieee"}"')
        text = f"tl.dot({', '.join(options)})"
        is_bare_load = isinstance(node.left, Read | TmaCopy) and left == self.value(node.left)
        # A split product's step ends by using the product of its high parts, which waits for all.
        is_awaited = is_bare_load or isinstance(node.left, Tf32Part)
        if isinstance(node.plus, Carried) and not is_awaited and self._is_asynchronous(node):
            text = f"wait_for{'_integers' * (node.dtype == 'int32')}({text})"
        return Value(text, (rows, columns), node.dtype)

    def _operand(self, node: Expr, lanes: tuple[Lane, Lane], operand_type: str) -> Value:
        value = self.value(node)
        if operand_type != "tf32":
            return self._filling(self._convert(value, operand_type), lanes)
        is_rounded = isinstance(node, Read | TmaCopy) and node.tensor.name in self.lowered.rounded
        wide = self._convert(value, "float32")
        if value.dtype == "float32" and not is_rounded and not isinstance(node, Tf32Part):
            wide = Value(f"round_to_tf32({wide.text})", wide.lanes, wide.dtype)
        return self._filling(wide, lanes)

    def _is_asynchronous(self, node: Dot) -> bool:
        """Whether it becomes Hopper's `wgmma`, which takes 64 rows for each four warps."""
        is_large = node.lanes[0].extent >= 64 and self.nest.warps >= 4
        return self.nest.target.has_wgmma and is_large and node.operand_type != "float32"

    def _halves(self, half: Half, lanes: tuple[Lane, ...]) -> list[Value]:
        rows, columns = (lane.extent for lane in lanes)
        whole = self.value(half.value).text
        pairs = f"tl.reshape({whole}, [{rows}, 2, {columns}]).permute(0, 2, 1)"
        if half.alternate:
            pairs = f"tl.reshape({whole}, [{rows}, {columns}, 2])"
        names = [self.scopes.name(side) for side in ("left", "right")]
        self.scopes.lines.append(f"{', '.join(names)} = tl.split({pairs})")
        return [Value(name, lanes, self.value(half.value).dtype) for name in names]

    def _run(self, loop: Loop) -> list[Value]:
        """Print a loop, and in its body those others that take the same steps."""
        loops = self._sharing_steps(loop)
        every = [list(map(self._start, each.carried)) for each in loops]
        with self._loop(loop.step, loop.stop, loop.first):
            for each, variables in zip(loops, every, strict=True):
                self.scopes.known.update(zip(each.carried, variables, strict=True))
                # A lone variable can be overwritten at once; several are all read first.
                compute = self._compute if len(variables) == 1 else self._named_value
                updates = [compute(update) for update in each.updates]
                for variable, update in zip(variables, updates, strict=True):
                    self.scopes.lines.append(f"{variable.text} = {update.text}")
        self.scopes.known.update(zip(loops, every, strict=True))
        return every[0]

    def _sharing_steps(self, loop: Loop) -> list[Loop]:
        """The loop, and those not yet printed with its steps, of which none needs another."""

        def frame(x: Loop) -> object:
            return x.step, x.stop, x.first, x.free.difference(lanes_of(x))

        loops = [loop]
        for other in self.nodes if len(loop.carried) == 1 else ():
            if not isinstance(other, Loop) or other in self._begun or len(other.carried) > 1:
                continue
            if frame(other) == frame(loop) and other not in walk(*loops):
                loops += [other] * set(loops).isdisjoint(walk(other))
        self._begun.update(loops)
        return loops

    @cached_property
    def _begun(self) -> set[Loop]:
        return set()

    def _start(self, carried: Carried) -> Value:
        if not isinstance(carried.start, Const):  # It goes on from the loop before.
            return self.scopes.assign(carried.name, self.value(carried.start))
        dtype = dtypes.in_registers(carried.dtype)
        start = f"{shape_of(carried.lanes)}, {spelling.literal(carried.start)}"
        block = Value(f"tl.full({start}, {spelling.type_name(dtype)})", carried.lanes, dtype)
        return self.scopes.assign(carried.name, block)

    def _named_value(self, node: Expr) -> Value:
        return self.scopes.assign(_role(node), self.value(node))


def _spoils_neighbours(fill: Const) -> bool:
    """Triton packs a narrow integer `other` into words with its sign extended over the next."""
    bits = 8 * dtypes.ITEMSIZE[fill.dtype]
    return fill.dtype in dtypes.INTEGERS and bits < 32 and bool(int(fill.value) >> bits - 1)


def _plus_one(node: Apply) -> Apply | None:
    """A sigmoid curve that has 1 added, as in a GELU: it need not be exact around its own zero."""
    match node:
        case Apply("add", (Const(1), Apply("erf" | "tanh") as curve)):
            return curve
        case Apply("add", (Apply("erf" | "tanh") as curve, Const(1))):
            return curve
    return None


def _own_division(step: Node) -> Expr | None:
    """The division by a scale, if that is what a quantizing step rounds."""
    assert isinstance(step, Apply)
    given = before_saturation(step)
    value = without_float_casts(step.operands[0] if given is None else given)
    return value if isinstance(value, Apply) and value.op == "div" else None


def _gelu(node: Apply) -> list[Expr] | None:
    """If it has the factors `x` and `1 + erf(x / sqrt(2))`: `x`, and then its other factors."""
    parts = factors(node) if dtypes.in_registers(node.dtype) == "float32" else []
    for gate in (part for part in parts if isinstance(part, Apply)):
        if (curve := _plus_one(gate)) is not None and curve.op == "erf":
            match factors(curve.operands[0]):
                case [x, Const(scale)] | [Const(scale), x] if x in parts:
                    if abs(scale - math.sqrt(0.5)) < 1e-6:
                        parts.remove(gate)
                        return [parts.pop(parts.index(x)), *parts]
    return None


def _role(node: Expr) -> str:
    match node:
        case Read(tensor) | TmaCopy(tensor):
            return tensor.name
        case Across(op):
            return f"{op}_of_row"
        case Carried(name):
            return name
        case Dot():
            return "product"
        case Tf32Part(_, is_high):
            return "high" if is_high else "low"
        case Regrouped():
            return {RunSums: "sums", Unpacked: "fields"}.get(type(node), "repeated")
        case _ if node.dtype == "bool":
            return "in_range" if isinstance(node, NotNegative) else "condition"
        case Apply(op):
            return _ROLES.get(op, f"{op}_value")
    return "position"
