"""What a scheduled nest will ask of its GPU, in terms that carry over between shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Apply, Expr, Load, Reduce, inside
from ansorlite.ir.index import Axis, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.structure import span
from ansorlite.plan.target import Target
from ansorlite.sketches.nest import Nest, Tile
from ansorlite.sketches.rules.contract import on_tensor_cores
from ansorlite.sketches.rules.flash_attention import Stream
from ansorlite.sketches.rules.launch import largest_block, staged_bytes

_SECTOR = 32  # Bytes: the least that a read of memory moves.
_COSTLY = {"exp", "log", "erf", "tanh", "div", "sqrt", "pow", "sin", "cos", "log1p", "expm1"}


@dataclass
class Features:
    """Amounts of work are for one program."""

    programs: float = 0
    #: Programs for each multiprocessor, and how many of them fit on one at a time.
    load: float = 0
    occupancy: float = 0
    warps: float = 0
    stages: float = 0
    parts: float = 0
    group: float = 0
    persistent: float = 0
    copies: float = 0
    block_rows: float = 0
    block_columns: float = 0
    block_depth: float = 0
    steps: float = 0
    elements_per_thread: float = 0
    shared_bytes: float = 0
    read_bytes: float = 0
    #: Reads as whole sectors, and those too irregular for 16-byte instructions.
    sector_bytes: float = 0
    scalar_reads: float = 0
    reads: float = 0
    written_bytes: float = 0
    tensor_flops: float = 0
    plain_operations: float = 0
    #: The share of the lanes that are not overhang.
    useful: float = 0
    products: float = 0
    reductions: float = 0
    #: The rows of the main accumulator as the tensor cores see it, and its columns.
    product_rows: float = 0
    product_columns: float = 0
    swapped: float = 0
    padded: float = 0
    unrolled: float = 0
    reduction_last: float = 0
    windows: float = 0
    halved: float = 0
    early_loads: float = 0
    overlap: float = 0
    prefetch: float = 0
    weight_bytes: float = 0
    data_bytes: float = 0
    flops: float = 0
    #: Of the ways to save work behind a causal mask: skipping, peeling and ordering, as bits.
    causal: float = 0
    #: Rounds of programs on the busiest multiprocessor, and how full the GPU is while they run.
    waves: float = 0
    balance: float = 0
    resident_warps: float = 0
    #: How many times each byte of the inputs is read, and the arithmetic done on a byte read.
    rereads: float = 0
    intensity: float = 0
    #: The busiest multiprocessor's work at the GPU's peaks, in microseconds, and its reads.
    tensor_us: float = 0
    memory_us: float = 0
    busiest_bytes: float = 0
    #: The tensors' size as a share of the L2 cache.
    footprint: float = 0
    chained: float = 0
    backwards: float = 0
    #: The task's shape, and how many axes its rows and its longest reduction are made of.
    rows: float = 0
    columns: float = 0
    length: float = 0
    row_axes: float = 0
    length_axes: float = 0
    itemsize: float = 0
    #: Tiles across the columns, the shallowest reduction block, and the block's shape.
    column_tiles: float = 0
    least_depth: float = 0
    aspect: float = 0
    #: How many threads lie along the columns, if each takes 16 bytes.
    column_threads: float = 0
    accumulated_per_thread: float = 0
    #: What one thread does in all, and has written out in its code.
    bytes_per_thread: float = 0
    operations_per_thread: float = 0
    code_size: float = 0
    #: The pipeline's depth against the loop's length, and the bytes in flight on a multiprocessor.
    filled: float = 0
    in_flight: float = 0
    shared_share: float = 0
    #: The share of the slots in all waves that programs take.
    wave_balance: float = 0
    epilogue_operations: float = 0
    #: Elements of weights that cannot be packed, and of reads whose bounds must be tested.
    gathered: float = 0
    guarded: float = 0
    #: Whether a block of the longest reduction runs over the end of its innermost axis.
    straddles: float = 0

    def vector(self) -> list[float]:
        return [getattr(self, name) for name in NAMES]


NAMES = [field.name for field in fields(Features)]


@dataclass(frozen=True)
class _Read:
    axes: frozenset[Axis]
    itemsize: int
    #: The axis along which it is contiguous, if any; packing makes weights so along any.
    along: Axis | None
    is_weight: bool
    in_bounds: bool
    #: Only a weight that is read in fixed steps, and always in bounds, can be.
    packed: bool


@lru_cache(maxsize=4096)
def _body(values: tuple[Expr, ...]) -> tuple[list[_Read], int]:
    """The reads and the operations of one loop's body, without the loops inside it."""
    nodes = walk(*values, stop=lambda node: isinstance(node, Reduce))
    reads = []
    for load in (node for node in nodes if isinstance(node, Load)):
        unit = (a for a, step in terms(load.offset).items() if step == 1 and isinstance(a, Axis))
        size = dtypes.ITEMSIZE[load.dtype]
        is_weight, in_bounds = load.tensor.constant, inside(load.indices, load.tensor.shape) is TRUE
        packed = is_weight and in_bounds and all(isinstance(a, Axis) for a in terms(load.offset))
        reads.append(_Read(load.free, size, next(unit, None), is_weight, in_bounds, packed))
    return reads, sum(6 if n.op in _COSTLY else 1 for n in nodes if isinstance(n, Apply))


def _count(
    found: Features, values: tuple[Expr, ...], tiles: tuple[Tile, ...], loops: set[str]
) -> int:
    """Add one body's reads; return its operations."""
    reads, operations = _body(values)
    for read in reads:
        own = [tile for tile in tiles if not read.axes.isdisjoint(tile.axes)]
        repeats = math.prod(tile.steps for tile in own if tile.name in loops)
        elements = repeats * math.prod(tile.block for tile in own)
        run = max((tile.block for tile in own), default=1) if read.packed else 1
        for tile in own:
            if tile.axes[-1] is read.along:
                extent = highest(tile.axes[-1].extent)
                run = min(tile.block, extent if extent * read.itemsize % 16 == 0 else 1)
        found.reads += repeats
        found.read_bytes += elements * read.itemsize
        found.sector_bytes += elements * max(read.itemsize, min(_SECTOR / run, _SECTOR / 2))
        found.scalar_reads += elements * (run * read.itemsize < 16)
        found.gathered += elements * (read.is_weight and not read.packed)
        found.guarded += elements * (not read.in_bounds)
    return operations


def features(nest: Nest) -> Features:
    definition, target, rows, columns = nest.definition, nest.target, *nest.tiles[-2:]
    block = rows.block * columns.block
    passes = columns.steps if columns.serial else rows.copies
    found = Features(
        programs=nest.programs * nest.parts,
        warps=nest.warps,
        stages=nest.stages,
        parts=nest.parts,
        group=nest.group,
        persistent=nest.persistent / target.multiprocessors,
        copies=rows.copies,
        block_rows=rows.block,
        block_columns=columns.block,
        elements_per_thread=largest_block(nest) / (32 * nest.warps),
        written_bytes=block * passes * sum(dtypes.ITEMSIZE[y.dtype] for y in definition.outputs),
        useful=span(nest.axes) / max(nest.programs * block * passes, 1),
        swapped=rows.rank > columns.rank,
        reduction_last=nest.reduction_last,
        windows=("none", "weights", "loads", "all").index(nest.windows),
        halved=nest.halved,
        early_loads=nest.early_loads,
        overlap=("off", "late", "early", "first").index(nest.overlap),
        prefetch=nest.prefetch,
        flops=definition.flops,
        chained=nest.chained,
        backwards=nest.backwards,
        rows=span(rows.axes),
        columns=span(columns.axes),
        row_axes=len(rows.axes),
        itemsize=dtypes.ITEMSIZE[definition.outputs[0].dtype],
        column_tiles=columns.steps,
        aspect=rows.block / columns.block,
        least_depth=min((sweep.tile.block for sweep in nest.sweeps.values()), default=0),
    )
    loops = {sweep.tile.name for sweep in nest.sweeps.values()} | (
        {"n"} if columns.serial else set()
    )
    found.epilogue_operations = found.code_size = _count(found, nest.values, nest.tiles, loops)
    found.plain_operations = block * passes / rows.copies * found.epilogue_operations
    found.code_size *= block
    for total, live in nest.reductions():
        sweep = nest.sweeps[total]
        tile, tiles = sweep.tile, (*live, sweep.tile)
        steps = math.prod(each.steps for each in tiles if each.name in loops)
        terms_in_all = steps * math.prod(each.block for each in tiles)
        operations = _count(found, sweep.inner(total), tiles, loops)
        if sweep.product_block and on_tensor_cores(nest, total):
            found.tensor_flops += 2 * terms_in_all
            found.plain_operations += operations * terms_in_all / max(sweep.product_block)
        else:
            found.plain_operations += (operations + 1) * terms_in_all
        if sweep.product_block:
            found.products += 1
            found.product_rows, found.product_columns = sweep.product_block
        unrolled = getattr(sweep, "unrolled", False)
        found.steps += steps * (not unrolled)
        found.unrolled += unrolled
        written = sum(size for _, size in sweep.staged) or terms_in_all / (1 if unrolled else steps)
        found.code_size += (operations + 1) * written
        if span(tile.axes) > found.length:
            found.length, found.length_axes = span(tile.axes), len(tile.axes)
            is_ragged = len(tile.axes) > 1 and span(tile.axes[-1:]) % tile.block > 0
            found.straddles = is_ragged and not tile.padded
        if isinstance(sweep, Stream) and sweep.causal:
            found.causal = 4 + 2 * nest.last_rows_first + sweep.peeled
        found.reductions += 1
        found.padded += tile.padded
        found.block_depth = max(found.block_depth, tile.block)
        found.useful *= (span(tile.axes) / max(tile.steps * tile.parts * tile.block, 1)) ** (
            1 / len(nest.sweeps)
        )
    # Neighbours share most of their reads, and none of their arithmetic.
    found.plain_operations *= rows.copies
    found.sector_bytes *= rows.copies**0.5
    for tensor in definition.inputs + definition.outputs:
        size = highest(tensor.size) * dtypes.ITEMSIZE[tensor.dtype]
        found.weight_bytes += size * tensor.constant
        found.data_bytes += size * (not tensor.constant)
    each, once = staged_bytes(nest)
    found.shared_bytes = each * nest.stages + once
    registers = 32 * nest.warps * min(40 + 1.5 * found.elements_per_thread, 255)
    limits = (
        65536 // registers,
        target.shared_memory // (found.shared_bytes + 1024),
        64 // nest.warps,
    )
    found.occupancy = max(min(*limits, found.persistent or 32), 1)
    threads = 32 * nest.warps
    found.code_size *= rows.copies / threads
    found.column_threads = columns.block * found.itemsize / 16
    found.accumulated_per_thread = block / threads
    found.bytes_per_thread = (found.read_bytes + found.written_bytes) / threads
    found.operations_per_thread = found.plain_operations / threads
    found.filled = nest.stages / max(found.steps, 1)
    _place_on(target, found)
    return found


def _place_on(target: Target, found: Features) -> None:
    found.load = found.programs / target.multiprocessors
    queued, size = max(math.ceil(found.load), 1), max(found.weight_bytes + found.data_bytes, 1)
    found.waves, found.balance = math.ceil(queued / found.occupancy), found.load / queued
    found.resident_warps = min(queued, found.occupancy) * found.warps
    found.wave_balance = found.load / (found.waves * found.occupancy)
    found.in_flight = min(queued, found.occupancy) * found.shared_bytes
    found.shared_share = found.shared_bytes / target.shared_memory
    found.rereads = found.programs * found.read_bytes / size
    found.intensity = (found.tensor_flops + found.plain_operations) / max(found.read_bytes, 1)
    peak = target.tensor_tflops * 1e6 / target.multiprocessors
    found.tensor_us = queued * found.tensor_flops / peak
    found.memory_us = size / (target.bandwidth * 1e3)
    found.busiest_bytes, found.footprint = queued * found.sector_bytes, size / target.l2_bytes
