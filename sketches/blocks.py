"""What a lowered kernel is made of: expressions whose values are whole blocks.

A value has one dimension for each lane that it depends on, in the order of the lanes' ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ansorlite.ir.expr import TRUE, Const, Expr, all_of, apply
from ansorlite.ir.index import Axis, Ix
from ansorlite.ir.node import Node, free
from ansorlite.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Lane(Axis):
    """An axis whose positions are all computed at once."""

    extent: int
    rank: float


def lanes_of(*nodes: Node | int) -> tuple[Lane, ...]:
    found = {axis for node in nodes for axis in free(node) if isinstance(axis, Lane)}
    return tuple(sorted(found, key=lambda lane: (lane.rank, lane.name)))


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """Elements at flat offsets, and `fill` where the mask is false."""

    tensor: Tensor
    offset: Ix
    mask: Expr
    fill: Const

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


@dataclass(frozen=True, eq=False)
class Reported(Expr):
    """The value of `condition`. Flag `number` is set if it is false on a lane that is `live`."""

    condition: Expr
    live: Expr
    number: int

    @property
    def dtype(self) -> str:
        return "bool"


@dataclass(frozen=True, eq=False)
class Across(Expr):
    """A value reduced along one of its lanes."""

    op: str
    lane: Lane
    value: Expr

    @property
    def dtype(self) -> str:
        return self.value.dtype

    @property
    def bound(self) -> tuple[Axis, ...]:
        return (self.lane,)


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """`left @ right + plus` on the tensor cores, over lanes of rows, depth and columns."""

    left: Expr
    right: Expr
    plus: Expr | None
    lanes: tuple[Lane, Lane, Lane]
    operand_type: str

    @property
    def dtype(self) -> str:
        return "int32" if self.operand_type == "int8" else "float32"

    @property
    def bound(self) -> tuple[Axis, ...]:
        return (self.lanes[1],)


@dataclass(frozen=True, eq=False)
class Tf32Part(Expr):
    """A part of a split fp32 operand. Only the high one needs rounding to tf32."""

    value: Expr
    is_high: bool

    @property
    def dtype(self) -> str:
        return "float32"


@dataclass(frozen=True, eq=False)
class Awaited(Expr):
    """A finished product. Triton cannot move an addition that follows into its accumulator."""

    product: Dot

    @property
    def dtype(self) -> str:
        return self.product.dtype


@dataclass(frozen=True, eq=False)
class Regrouped(Expr):
    """A value that has the lane `new` in place of `old`. One is a multiple of the other."""

    value: Expr
    old: Lane
    new: Lane

    @property
    def dtype(self) -> str:
        return self.value.dtype

    @property
    def bound(self) -> tuple[Axis, ...]:
        return (self.old,)


@dataclass(frozen=True, eq=False)
class Repeated(Regrouped):
    """Each element fills a run of the longer lane."""


@dataclass(frozen=True, eq=False)
class RunSums(Regrouped):
    """Each run of the longer lane is added up."""


@dataclass(frozen=True, eq=False)
class Unpacked(Regrouped):
    """Each word gives a run of unsigned fields, low bits first, as floats less a whole `zero`."""

    zero: float

    @property
    def dtype(self) -> str:
        return "float32"


@dataclass(frozen=True, eq=False)
class Half(Expr):
    """The first or second half of a block along its last lane, `whole`."""

    value: Expr
    whole: Lane
    lane: Lane
    number: int
    #: Whether the halves are its even and odd positions instead.
    alternate: bool = False

    @property
    def dtype(self) -> str:
        return self.value.dtype

    @property
    def bound(self) -> tuple[Axis, ...]:
        return (self.whole,)


@dataclass(frozen=True, eq=False)
class Carried(Expr):
    """A loop's variable, as it stands at the start of a step."""

    name: str
    step: Axis
    lanes: tuple[Lane, ...]
    #: A number, or the result of an earlier loop that nothing else reads.
    start: Expr

    @property
    def dtype(self) -> str:
        return self.start.dtype


@dataclass(frozen=True, eq=False)
class Loop(Node):
    step: Axis
    carried: tuple[Carried, ...]
    updates: tuple[Expr, ...]
    #: Ends the loop early, if it is below the step's extent.
    stop: Ix | None
    first: Ix

    @property
    def bound(self) -> tuple[Axis, ...]:
        return (self.step,)


@dataclass(frozen=True, eq=False)
class Result(Expr):
    """A loop's variable after the last step."""

    loop: Loop
    number: int

    @property
    def dtype(self) -> str:
        return self.loop.carried[self.number].dtype

    @cached_property
    def free(self) -> frozenset[Axis]:
        scalars = self.loop.free.difference(lanes_of(self.loop))
        return scalars.union(self.loop.carried[self.number].lanes)


def looped(
    carried: Sequence[Carried],
    update: Callable[..., Sequence[Expr]],
    stop: Ix | None = None,
    first: Ix = 0,
) -> tuple[Result, ...]:
    """The variables after `variables = update(*variables)` has run for every step."""
    loop = Loop(carried[0].step, tuple(carried), tuple(update(*carried)), stop, first)
    return tuple(Result(loop, number) for number in range(len(carried)))


def across(op: str, lane: Lane, value: Expr) -> Expr:
    return value if lane.extent == 1 else Across(op, lane, value)


def dot(a: Expr, b: Expr, plus: Expr | None, lanes: tuple[Lane, Lane, Lane], dtype: str) -> Dot:
    """`a` spans the first two lanes and `b` the last two. The lower rank becomes the rows."""
    if lanes[0].rank > lanes[2].rank:
        return Dot(b, a, plus, lanes[::-1], dtype)
    return Dot(a, b, plus, lanes, dtype)


def masked(condition: Expr, value: Expr, fill: Const) -> Expr:
    """`where(condition, value, fill)`, as part of the read where it can be."""
    if (
        isinstance(value, Read)
        and value.fill.value == fill.value
        and set(lanes_of(condition)) <= set(lanes_of(value.offset))
    ):
        return Read(value.tensor, value.offset, all_of([value.mask, condition]), value.fill)
    return value if condition is TRUE else apply("where", condition, value, fill)
