"""Which stages are stored. Every other stage is fused into the kernels that read it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ansorlite.ir import dtypes
from ansorlite.ir.definition import inliner
from ansorlite.ir.expr import Apply, Const, Expr, Load, Loaded, NotNegative, Reduce
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import MAX_INDEX_STEPS, Shape, highest, written_steps
from ansorlite.ir.node import Node, substituter, walk
from ansorlite.ir.scalars import TRIGONOMETRY
from ansorlite.ir.structure import (
    Roles,
    contraction,
    is_mild,
    is_statistic,
    loads_in,
    outermost_reductions,
    softmax_average,
    span,
    weights_of,
)
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.powers import Powers

MAX_STAGES = 48  # In one kernel.
MAX_DEPTH = 64  # Operations inside one another in one kernel; printing it recurses through them.
MAX_PRODUCTS = 2  # Matrix products side by side in one kernel; each holds an accumulator.
MAX_HEAD = 256  # The widest value that attention keeps in one tile.
MAX_ROW = 1 << 16  # The longest row that one program makes several passes over.
MAX_COPIED_OPERATIONS = 16  # In a stage that is computed again by each of its readers.
MAX_COPIES = 16  # Of such a stage in one kernel, each at other indices.


@dataclass(eq=False)
class _Group:
    """A kernel in the making, grown from its result back towards its inputs."""

    size: int
    stages: int = 1
    #: The roles of each fused matrix product; None for a reduction that tolerates no other.
    anchors: list[Roles | None] = field(default_factory=list)
    #: How many rows there are, once the kernel makes passes over rows.
    rows: int | None = None


@dataclass(frozen=True)
class _Read:
    group: _Group
    indices: Shape
    #: How often the read is repeated for each result, and whether it feeds a matrix product.
    repeats: int = 1
    in_product: bool = False


def stored_stages(graph: Graph, powers: Powers, needed: Iterable[Tensor] = ()) -> list[Tensor]:
    """The stages whose results go to memory, in the order of their computation."""
    outputs = {
        *needed,
        *graph.outputs.values(),
        *(tensor for tensor in graph.tensors if tensor.kept),
    }
    stages = [tensor for tensor in graph.tensors if tensor.body is not None]
    streamed = {inner for stage in stages for inner in _attention_weights(stage, graph, outputs)}
    terms = _terms_of_norms(stages, graph, powers)
    epilogues = _epilogues([s for s in stages if s not in terms], graph, outputs, streamed, terms)
    cheap = _cheap(stages)
    reads: dict[Tensor, dict[_Read, None]] = defaultdict(dict)
    above: dict[Tensor, int] = defaultdict(int)  # How deep in a kernel's formula it is read.
    stored = []
    for stage in reversed(stages):
        own, depth = list(reads.pop(stage, ())), _depth(stage)
        if stage in outputs:
            fused = False
        elif stage in streamed:
            fused, own = True, [replace(read, in_product=False) for read in own]
        elif _tangles_indices(stage, own) or above[stage] + depth > MAX_DEPTH:
            fused = False
        elif stage.reductions:
            fused = _join_reduction(stage, own, alone=not streamed.isdisjoint(stage.sources))
        else:
            fused = _join_map(stage, own, stage in epilogues, stage in cheap)
        if not fused:
            stored.append(stage)
            own = [_Read(_Group(highest(stage.size)), stage.indices)]
            if stage.reductions:
                _join_reduction(stage, own, alone=not streamed.isdisjoint(stage.sources))
        for read in own:
            # A stage of many operands counts as several, which bounds the kernel's parameters.
            read.group.stages += fused * (1 + len(stage.sources) // 8)
            for source, onward in _reads_by(stage, read):
                reads[source][onward] = None
        for source in stage.sources:
            above[source] = max(above[source], fused * above[stage] + depth)
    return stored[::-1]


def _depth(stage: Tensor) -> int:
    """The most operations inside one another in the stage's own formula."""
    depths: dict[Node, int] = {}
    for node in walk(stage.body):
        below = max((depths[part] for part in node.parts), default=0)
        depths[node] = below + isinstance(node, Apply | Reduce)
    return max(depths.values())


def _reads_by(stage: Tensor, read: _Read) -> list[tuple[Tensor, _Read]]:
    """The reads that a stage makes when it is computed for `read`."""
    place = substituter(dict(zip(stage.axes, read.indices, strict=True)))
    found = []

    def collect(body: object, repeats: int, in_product: bool) -> None:
        for node in walk(body, stop=lambda node: isinstance(node, Reduce)):
            if isinstance(node, Reduce):
                weighted = len(loads_in(node)) > 1
                collect(node.body, repeats * highest(node.extent), in_product or weighted)
            elif isinstance(node, Load) and node.tensor.body is not None:
                indices = tuple(map(place, node.indices))
                found.append((node.tensor, _Read(read.group, indices, repeats, in_product)))

    collect(stage.body, read.repeats, read.in_product)
    return found


def _tangles_indices(stage: Tensor, reads: list[_Read]) -> bool:
    """Whether fusing the stage would give its loads overlong indices, as shuffles in a row do."""
    for indices in {read.indices for read in reads}:
        if written_steps(indices) and any(
            written_steps(load) > MAX_INDEX_STEPS for load in loads_in(stage.at(indices))
        ):
            return True
    return False


def _only_group(reads: list[_Read]) -> _Group | None:
    groups = {read.group for read in reads}
    group = groups.pop()
    return None if groups or group.stages >= MAX_STAGES else group


def _once_each(stage: Tensor, reads: list[_Read]) -> bool:
    """Whether fusing the stage computes none of its elements twice."""
    work = sum(read.group.size * read.repeats for read in reads)
    return all(read.repeats == 1 for read in reads) and work <= highest(stage.size)


def _join_reduction(stage: Tensor, reads: list[_Read], alone: bool) -> bool:
    """Take the reduction into its readers' group if it suits the group's loops."""
    group = _only_group(reads)
    if group is None or any(read.in_product for read in reads):
        return False
    size = highest(stage.size)
    if is_statistic(stage):
        length = highest(stage.reductions[0].extent)
        per_row = group.size == size or (group.size == size * length and length <= MAX_ROW)
        if group.anchors or not per_row or group.rows not in (None, size):
            return False
        if len({read.indices for read in reads}) > 1:
            return False
        group.rows = size
        return True
    if group.rows is not None or not _once_each(stage, reads):
        return False
    totals = [total for read in reads for total in outermost_reductions(stage.at(read.indices))]
    anchors = group.anchors + [None if alone else _roles(total) for total in totals]
    first = anchors[0] if anchors else None
    if len(anchors) > 1 and not (
        len(anchors) <= MAX_PRODUCTS and all(a and first and a.matches(first) for a in anchors)
    ):
        group.anchors = group.anchors or [None]
        return False
    group.anchors = anchors
    return True


def _roles(total: Reduce) -> Roles | None:
    """A product of one row has only columns."""
    is_one_row = any(load.free >= total.free for load in weights_of(total))
    alike = (load for load in loads_in(total) if not load.tensor.constant)
    if is_one_row and all(load.free.isdisjoint(total.free) for load in alike):
        return Roles(frozenset(), total.free)
    return contraction(total)


def _join_map(stage: Tensor, reads: list[_Read], is_epilogue: bool, is_cheap: bool) -> bool:
    group = _only_group(reads)
    if any(read.group.stages >= MAX_STAGES for read in reads):
        return False
    if any(read.in_product for read in reads):
        # Any other prologue would keep operands from going straight to the tensor cores.
        return all(read.in_product for read in reads) and (
            _only_scales(stage) or only_widens(stage)
        )
    if is_epilogue:
        # Left out of a kernel that cannot host its reduction, it ends that reduction's kernel.
        return group is not None and group.rows is None and _once_each(stage, reads)
    if is_cheap:
        return max(Counter(read.group for read in reads).values()) <= MAX_COPIES
    if group is None:
        return False
    return len(reads) <= 8 and all(r.repeats == 1 or group.rows is not None for r in reads)


def _only_scales(stage: Tensor) -> bool:
    """Whether it multiplies by a number, which can move out of a sum."""
    match stage.body:
        case Apply("mul" | "div", (x, Const() as c)) | Apply("mul", (Const() as c, x)):
            return is_mild(c) and _is_load(x)
    return False


def _is_load(value: Expr) -> bool:
    """Whether it is a load, or one of a cache's live rows."""
    match value:
        case Apply("where", (NotNegative(), Load() as load, Const(0))):
            return load.tensor.kept
    return isinstance(value, Load)


def _terms_of_norms(stages: list[Tensor], graph: Graph, powers: Powers) -> set[Tensor]:
    """Squares that only statistics read, and the casts that lead to them.

    They belong in the statistic's kernel. As an epilogue they would have to be stored in fp32.
    """
    terms: set[Tensor] = set()
    for stage in reversed(stages):
        readers = graph.readers[stage]
        if stage.reductions or not readers:
            continue
        if powers[stage].is_product:
            is_term = all(reader in terms or is_statistic(reader) for reader in readers)
        else:
            is_term = only_widens(stage) and not terms.isdisjoint(readers)
        if is_term:
            terms.add(stage)
    return terms


def only_widens(stage: Tensor) -> bool:
    """Whether it casts 16-bit floats to fp32."""
    match stage.body:
        case Apply("cast", (x,), "float32"):
            return x.dtype in dtypes.HALVES and _is_load(x)
    return False


def _epilogues(
    stages: list[Tensor],
    graph: Graph,
    outputs: set[Tensor],
    streamed: set[Tensor],
    terms: set[Tensor],
) -> set[Tensor]:
    """Maps that could run on a product's or a window's result before it is stored."""
    hosts = {s for s in stages if s.reductions and not is_statistic(s) and s not in streamed}
    found: set[Tensor] = set()
    for stage in stages:
        if not stage.reductions and any(
            (source in hosts or source in found)
            and source not in outputs
            and source.size == stage.size
            and not any(reader.reductions or reader in terms for reader in graph.readers[source])
            for source in stage.sources
        ):
            found.add(stage)
    return found


def _cheap(stages: list[Tensor]) -> set[Tensor]:
    """Maps that cost less to compute again than to store: a few steps from small inputs."""
    cost: dict[Tensor, int] = {}
    for stage in stages:
        computed = [source for source in stage.sources if source.body is not None]
        if stage.reductions or any(source not in cost for source in computed):
            continue
        given = [source for source in stage.sources if source.body is None]
        if sum(highest(source.size) for source in given) > highest(stage.size):
            continue
        if stage.has_symbols and any(map(_is_lookup, loads_in(stage.body))):
            continue  # A table is small only beside the top of the ranges.
        operations = [node.op for node in walk(stage.body) if isinstance(node, Apply)]
        own = len(operations) + MAX_COPIED_OPERATIONS * sum(op in TRIGONOMETRY for op in operations)
        if (total := own + sum(cost[source] for source in computed)) <= MAX_COPIED_OPERATIONS:
            cost[stage] = total
    return set(cost)


def _is_lookup(load: Load) -> bool:
    return load.tensor.constant and any(isinstance(node, Loaded) for node in walk(load))


def _attention_weights(stage: Tensor, graph: Graph, outputs: set[Tensor]) -> list[Tensor]:
    """If the stage averages values by a softmax: the stages that compute only its weights."""
    if len(stage.reductions) != 1 or is_statistic(stage):
        return []
    (total,) = stage.reductions
    for load in loads_in(total):
        weights = load.tensor
        if weights.body is None or span(total.free - load.free) > MAX_HEAD:
            continue
        sizes = weights.size, weights.size // total.extent
        cone, waiting = [stage], [weights]
        while waiting and len(cone) < MAX_STAGES * 2 // 3:
            inner = waiting.pop(0)
            private = inner not in outputs and all(r in cone for r in graph.readers[inner])
            if inner in cone or inner.body is None or not private or inner.size not in sizes:
                continue
            if not inner.reductions or is_statistic(inner):
                cone.append(inner)
                waiting.extend(inner.sources)
            elif not any(s.reductions and not is_statistic(s) for s in cone[1:]):
                cone.append(inner)  # The product that makes the scores; its operands stay out.
        if sum(map(is_statistic, cone)) == 2:
            whole = inliner(cone[1:])(total)
            if isinstance(whole, Reduce) and softmax_average(whole):
                return cone[1:]
    return []
