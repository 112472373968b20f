"""What a kernel for a definition must give on sample inputs, element by element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce
from ansorlite.ir.extents import highest_sizes
from ansorlite.ir.index import highest
from ansorlite.ir.node import Node, walk
from ansorlite.ir.quantization import is_whole_number
from ansorlite.ir.structure import is_quantizing, is_step
from ansorlite.measure.places import Places
from ansorlite.measure.reference import evaluate, nearest_float8, places_of
from ansorlite.measure.samples import MASK_VALUES, float_masks, sample_inputs
from ansorlite.runtime.tensors import torch_type

#: The relative error of rounding once to each type. Tensor cores truncate to tf32.
_ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "tf32": 2**-10, "float32": 2**-24}
_FLOOR = {"float32": 2**-17, "float64": 2**-40}  # Fast exp and division, and long sums.
#: Operands that need no rounding still meet an accumulator that truncates at every step.
_TRUNCATED, _TRUNCATED_BY_TERM = 2**-14, 2**-28
#: Hopper keeps 14 bits of a sum of up to 128 products of 8-bit floats.
_IMPRECISE_FP8_SUMS = 2**-12
_SCATTERED_TRIES = 4
#: These magnify the error of a large operand, which a GPU's divisions leave at a few last bits.
_MAGNIFIERS = frozenset(["sin", "cos", "tan", "exp", "exp2", "expm1", "sinh", "cosh"])
_OPERAND_ERROR = {"float32": 2**-20, "float64": 2**-49}
#: Where quantized terms are summed, one result in this many may meet ties that were not tried.
_RARELY = 4096
_MOST_STEPS = 2.0**16  # Whatever is larger saturates.
_PIECE = 1 << 25  # Elements that are worked on at once, so that a huge tensor needs no temporaries.


@dataclass(frozen=True)
class _Expected:
    value: torch.Tensor
    #: None demands equality.
    tolerance: torch.Tensor | None
    dtype: str
    #: Elements so near a step of the function that honest rounding may put them on either side,
    #: and those that overflow single precision on the way.
    undecided: torch.Tensor | None = None

    def pieces(self) -> Iterator[tuple[slice, _Expected]]:
        """Flat, each with its place."""
        for start in range(0, self.value.numel(), _PIECE):
            place = slice(start, start + _PIECE)
            tolerance, undecided = (
                None if x is None else x.view(-1)[place] for x in (self.tolerance, self.undecided)
            )
            yield place, _Expected(self.value.view(-1)[place], tolerance, self.dtype, undecided)

    def missed_by(self, got: torch.Tensor, leeway: float = 0.0) -> torch.Tensor:
        right = got == self.value
        if self.tolerance is not None:
            right |= (got - self.value).abs() <= (
                self.tolerance + leeway if leeway else self.tolerance
            )
            right |= got.isnan() & self.value.isnan()
        return ~(right if self.undecided is None else right | self.undecided)


class Oracle:
    def __init__(
        self,
        definition: Definition,
        where: torch.device,
        sizes: Mapping[str, int] | None = None,
        inputs: Sequence[torch.Tensor] = (),
        rounded_to: str | None = None,
    ) -> None:
        """Symbols are at their highest, and inputs are drawn, unless they are given.

        `rounded_to` is a type in which the sums are stored on the way, which counts as a cast.
        """
        self.sizes = dict(sizes or highest_sizes(definition.symbols))
        for positive in (False, True):
            self.inputs = list(
                inputs or sample_inputs(definition, self.sizes, where, positive=positive)
            )
            exact = evaluate(definition, self.inputs, self.sizes, where)
            if inputs or not any(value.isnan().any() for value in exact):
                break
        single = exact
        if any(y.dtype in dtypes.FLOATS for y in definition.outputs):
            single = evaluate(definition, self.inputs, self.sizes, where, torch.float32)
        inner = _inner_error(definition, rounded_to)
        self._expected = [
            _expect(value, rough, output.dtype, inner, definition.precision == "tf32")
            for value, rough, output in zip(exact, single, definition.outputs, strict=True)
        ]

        #: For each output: how much further off such a result may be.
        self._leeways = [0.0] * len(exact)
        nodes = walk(*(stage.body for stage in definition.stages))
        steps = list(filter(is_step, nodes))
        self._definition, self._where, self._inner = definition, where, inner
        if any(map(is_quantizing, steps)):
            self._allow_for_ties()
        #: Each takes several more evaluations, so they wait until some element needs an excuse.
        #: Bound methods would keep the tensors from being freed with the last reference.
        self._excuses: list[Callable[[Oracle], None]] = []
        if not all(map(is_quantizing, steps)):
            self._excuses.append(Oracle._excuse_steps)
        if any(map(_magnifies, nodes)):
            self._excuses.append(Oracle._allow_for_magnifiers)
        self._places = places_of(definition, self.inputs, self.sizes, where)
        self._expected = list(map(_embed_piece, self._expected, self._places))

    def _evaluate(self, **how: Any) -> list[torch.Tensor]:
        return evaluate(self._definition, self.inputs, self.sizes, self._where, **how)

    def _allow_for_ties(self) -> None:
        """A value that is within its rounding error of a tie may be quantized either way.

        Each result may then differ by what that does to it, and by no more. All others must be
        exact, so an error of a single quantum is still caught.
        """
        nodes = walk(*(stage.body for stage in self._definition.stages))
        steps = [node for node in nodes if is_quantizing(node)]
        totals = (node for node in walk(*self._definition.formulas) if isinstance(node, Reduce))
        is_summed = any(is_quantizing(x) and x.free for x in walk(*totals))
        ways = _ways_to_break_ties(len(steps)) + [[0]] * (_SCATTERED_TRIES * is_summed)
        signs = (dict(zip(steps, itertools.cycle(way))) for way in ways)
        generator = torch.Generator(self._where).manual_seed(1)
        nudges = (partial(_compute_near_tie, each, self._inner, generator) for each in signs)
        tries = (self._evaluate(at_step=nudge) for nudge in nudges)
        slacks = _largest_changes([e.value for e in self._expected], tries)
        for number, (slack, e) in enumerate(zip(slacks, self._expected, strict=True)):
            if slack.dtype != torch.bool:
                self._leeways[number] = float(slack.max()) if is_summed and slack.numel() else 0.0
                slack *= 1 + 2 * is_summed  # Any of the terms may go either way.
                tolerance = slack if e.tolerance is None else slack + e.tolerance
                self._expected[number] = replace(e, tolerance=tolerance)

    def _excuse_steps(self) -> None:
        """Shake the inputs by more than rounding could, and see which results jump."""
        definition, where = self._definition, self._where
        generator, masks = torch.Generator(where).manual_seed(1), float_masks(definition)
        widths = [0.0 if x in masks else self._inner for x in definition.inputs]
        for _ in range(3):
            noises = [
                width * torch.randn(x.shape, generator=generator, device=where)
                for x, width in zip(self.inputs, widths, strict=True)
            ]
            for sign in 1, -1:
                shaken = [
                    x.double() * (1 + sign * noise.double()) if x.is_floating_point() else x
                    for x, noise in zip(self.inputs, noises, strict=True)
                ]
                for number, value in enumerate(evaluate(definition, shaken, self.sizes, where)):
                    e, places = self._expected[number], self._places[number]
                    if not places.is_whole:
                        value = places.put(e.value.to(value.dtype, copy=True), value)
                    jumped = (
                        value != e.value
                        if e.tolerance is None or e.dtype not in dtypes.FLOATS
                        else (value - e.value).abs() > 16 * e.tolerance
                    )
                    undecided = jumped if e.undecided is None else jumped | e.undecided
                    self._expected[number] = replace(e, undecided=undecided)

    def _allow_for_magnifiers(self) -> None:
        """How far fp32 strays on one element says little of how far other roundings would."""
        compute = partial(self._evaluate, steps=_magnifies)
        nudge = partial(_compute_with_error, torch.Generator(self._where).manual_seed(1))
        tries = (compute(at_step=nudge) for _ in range(_SCATTERED_TRIES))
        slacks = _largest_changes(compute(), tries)
        is_summed = any(stage.reductions for stage in self._definition.stages)  # Errors may cancel.
        for number, (e, places) in enumerate(zip(self._expected, self._places, strict=True)):
            if e.tolerance is not None and e.value.is_floating_point():
                slack = slacks[number].to(e.tolerance.dtype) * (4 if is_summed else 1)
                if not places.is_whole:
                    slack = places.put(torch.zeros_like(e.tolerance), slack)
                self._expected[number] = replace(e, tolerance=e.tolerance + slack)

    def poisoned_outputs(self) -> list[torch.Tensor]:
        """Fresh outputs in which every element is wrong, so that none can go unwritten."""
        outputs = [e.value.to(torch_type(e.dtype), copy=True) for e in self._expected]
        for output, e, places in zip(outputs, self._expected, self._places, strict=True):
            own, value = places.take(output), places.take(e.value)
            if e.dtype not in dtypes.FLOATS:
                own.copy_(~value if e.tolerance is None else value ^ 64)
            elif e.dtype in dtypes.FLOAT8:
                own.copy_(torch.where(value.isnan(), 0, torch.nan))
            else:
                own.fill_(torch.nan).masked_fill_(value.isnan(), 0)
            if places.flat is not None:  # Then `own` is a copy.
                places.put(output, own)
        return outputs

    def complaint(
        self, outputs: Sequence[torch.Tensor], written: Sequence[torch.Tensor] | None = None
    ) -> str | None:
        """What is wrong with the outputs, if anything. `written` limits which elements count."""
        while (found := self._first_miss(outputs, written)) and self._excuses:
            self._excuses.pop(0)(self)
        return found

    def _first_miss(
        self, outputs: Sequence[torch.Tensor], written: Sequence[torch.Tensor] | None
    ) -> str | None:
        for number, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            count, example, flat = 0, "", output.reshape(-1)
            spared, leeway = 0, self._leeways[number]
            for place, piece in expected.pieces():
                wrong = piece.missed_by(got := flat[place].to(piece.value.dtype))
                if written is not None:
                    wrong &= written[number].reshape(-1)[place]
                if leeway and wrong.any() and not (wrong & piece.missed_by(got, leeway)).any():
                    spared += int(wrong.sum())
                    if spared <= len(flat) // _RARELY:
                        continue
                if wrong.any():
                    count, n = count + int(wrong.sum()), int(wrong.to(torch.uint8).argmax())
                    found = f"element {place.start + n} is {got[n]:.6g}, not {piece.value[n]:.6g}"
                    example = example or found
            if count:
                return f"{count} of {len(flat)} elements of output {number} are wrong; {example}"
        return None


def _largest_changes(
    exact: Sequence[torch.Tensor], tries: Iterable[Sequence[torch.Tensor]]
) -> list[torch.Tensor]:
    """For each output: how far any of the tries has moved each element."""
    changes = [torch.zeros_like(value) for value in exact]
    for values in tries:
        for change, value, wanted in zip(changes, values, exact, strict=True):
            if change.dtype != torch.bool:
                moved = (value.to(change.dtype) - wanted).abs().nan_to_num(0, 0)
                torch.maximum(change, moved, out=change)
    return changes


def _magnifies(node: Node) -> bool:
    return isinstance(node, Apply) and node.op in _MAGNIFIERS and node.dtype in dtypes.FLOATS


def _random_signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like).normal_(generator=generator).sign()


def _compute_with_error(
    generator: torch.Generator, node: Apply, compute: Callable[..., torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    """A sine is moved as far as its slope allows, for a moved angle could come round again."""
    error = x * _OPERAND_ERROR[dtypes.in_registers(node.dtype)] * _random_signs(x, generator)
    return compute(x) + error.clamp(-2, 2) if node.op in ("sin", "cos") else compute(x + error)


def _ways_to_break_ties(count: int) -> list[list[int]]:
    """Signs for up to 8 steps, among which any three steps get each of their combinations."""
    ways = range(2 << min(count - 1, 7).bit_length())
    masks = [mask for mask in ways if mask.bit_count() % 2]
    return [[(-1) ** (way & mask).bit_count() for mask in masks] for way in ways]


def _compute_near_tie(
    signs: Mapping[Node, int],
    error: float,
    generator: torch.Generator,
    step: Apply,
    compute: Callable[..., torch.Tensor],
    x: torch.Tensor,
    *others: torch.Tensor,
) -> torch.Tensor:
    """A step on an operand that is moved up or down by its error; with the sign 0, either way."""
    if step not in signs:
        return compute(x, *others)
    size = x.nan_to_num(0.0, 0.0, 0.0).abs().clamp(max=_MOST_STEPS)
    sign = signs[step] or _random_signs(x, generator)
    # A kernel may add the zero point before it rounds, which costs small values their last bits.
    moved = x + sign * (error * (size + size.mean()) + 2.0**-15 * (step.op == "round_clip"))
    if step.op == "cast":  # What has been clipped to the type's range stays inside it.
        low, high = dtypes.limits(step.dtype)
        moved = torch.where(x.abs() <= high, moved.clamp(low, high), moved)
    return compute(moved, *others)


def _embed_piece(piece: _Expected, places: Places) -> _Expected:
    """A piece of a larger tensor, whose other elements must be left exactly as they were."""
    if places.is_whole:
        return piece

    def embed(values: torch.Tensor, others: int = 0) -> torch.Tensor:
        return places.put(values.new_full(places.whole_shape, others), values)

    limits = (None if x is None else embed(x) for x in (piece.tolerance, piece.undecided))
    return _Expected(embed(piece.value, others=1), next(limits), piece.dtype, next(limits))


def _inner_error(definition: Definition, rounded_to: str | None = None) -> float:
    """The error that honest arithmetic leaves, relative to the size of a typical result."""
    nodes = walk(*(stage.body for stage in definition.stages))
    sums = [node for node in nodes if isinstance(node, Reduce) and node.op == "sum"]
    length = max((highest(total.extent) for total in sums), default=1)
    casts = (node for node in nodes if isinstance(node, Apply) and node.op == "cast")
    kinds = {node.dtype for node in casts if not _holds_steps(node)}
    kinds.update([rounded_to] if rounded_to else [])
    accumulated = 0.0
    for total in sums:
        if isinstance(total.body, Apply) and total.body.op in ("mul", "div"):
            kind, (a, b) = definition.operand_type(total.dtype), total.body.operands
            if kind in dtypes.FLOAT8:
                accumulated = _IMPRECISE_FP8_SUMS
            elif kind not in dtypes.HALVES:
                kinds.add(kind)
            elif total.body.op == "mul" and all(_is_stored_as(x, kind, definition) for x in (a, b)):
                accumulated = min(_TRUNCATED + _TRUNCATED_BY_TERM * length, _ROUNDING[kind])
            elif a is not b:  # A square never goes to the tensor cores.
                kinds.add(kind)
    stored = {x.dtype for x in definition.inputs + definition.outputs} & set(dtypes.FLOATS)
    floor = _FLOOR["float64" if stored == {"float64"} and "float32" not in kinds else "float32"]
    rounding = max([accumulated, *(_ROUNDING.get(kind, 0.0) for kind in kinds)])
    return floor + 12 * rounding + min(floor, _ROUNDING["float32"]) * 8 * math.sqrt(length)


def _is_stored_as(operand: Expr, kind: str, definition: Definition) -> bool:
    """Whether it is an input of that type, padded or not, which tensor cores take as it is."""
    match operand:
        case Apply("where", (_, inner, Const(0))):
            return _is_stored_as(inner, kind, definition)
        case Load(tensor) if tensor in definition.inputs:
            return tensor.dtype == kind
        case Load(tensor):
            return _holds_steps(tensor.body)
    return False


def _holds_steps(value: Expr | None) -> bool:
    """Whether it is a quantized value less its zero point in fp16, which holds that exactly."""
    match value:
        case Apply("cast", (Apply("sub", (Apply("cast", (steps,)), zero)),), "float16"):
            return steps.dtype == "int8" and is_whole_number(zero)
        case Apply("cast", (Apply("cast", (steps,)),), "float16"):
            return steps.dtype in ("int8", *dtypes.FLOAT8)
    return False


def _expect_float8(exact: torch.Tensor, dtype: str, inner: float) -> _Expected:
    """What its formula has rounded must be exact. Anything else is rounded when it is stored."""
    nearest = nearest_float8(exact, dtype)
    if nearest.eq(exact).logical_or(exact.isnan()).all():
        return _Expected(exact, torch.zeros_like(exact), dtype)
    size, kind = exact.abs().nan_to_num(0.0, 0.0), dtypes.FLOAT8[dtype]
    gap = size.clamp(min=2.0 ** (1 - kind.bias)) * 2.0**-kind.mantissa_bits
    return _Expected(exact, gap + inner * size.mean(), dtype, size > dtypes.limits(dtype)[1])


def _expect(
    exact: torch.Tensor, rough: torch.Tensor, dtype: str, inner: float, in_tf32: bool
) -> _Expected:
    """`in_tf32` says that fp32 results may be stored with the digits of tf32, which are fp16's."""
    if dtype not in dtypes.FLOATS:
        return _Expected(exact, None, dtype)
    if dtype in dtypes.FLOAT8:
        return _expect_float8(exact.float(), dtype, inner)
    held, stored = torch_type(dtypes.in_registers(dtype)), torch_type(dtype)
    value, tolerance = (torch.empty_like(exact, dtype=held) for _ in range(2))
    undecided = torch.empty_like(exact, dtype=torch.bool)
    tensors = exact, rough, value, tolerance, undecided
    pieces = list(zip(*(x.view(-1).split(_PIECE) for x in tensors), strict=True))

    def overflow(x: torch.Tensor) -> torch.Tensor:
        rounded = x.to(stored).to(x.dtype)
        return torch.where(rounded.isinf(), rounded, x)

    squares, count = 0.0, 0
    for piece, *_ in pieces:
        ordinary = piece[overflow(piece).abs() < MASK_VALUES]
        squares, count = squares + float(ordinary.square().sum()), count + len(ordinary)
    typical, least = math.sqrt(squares / max(count, 1)), 2 ** (-24 if dtype == "float16" else -126)
    rounding = _ROUNDING.get("float16" if in_tf32 and dtype == "float32" else dtype, 0.0)
    for piece, single, values, tolerances, excused in pieces:
        wanted = overflow(piece)
        # Where single precision itself strays, as next to a pole, so may a kernel.
        stray = (single - piece).abs().nan_to_num(0.0, 0.0)
        limit = (2 * rounding + inner) * wanted.abs() + inner * typical + 8 * stray
        values.copy_(wanted)
        tolerances.copy_(limit.nan_to_num(0.0, 0.0) + least)
        excused.copy_(wanted.isfinite() & ~single.isfinite())
    return _Expected(value, tolerance, dtype, undecided if undecided.any() else None)
