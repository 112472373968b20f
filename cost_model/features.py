"""What a scheduled nest will ask of its GPU, in terms that carry over between shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from ansorlite.cost_model.reads import body_of
from ansorlite.cost_model.registers import IN_A_MULTIPROCESSOR, registers_allowed, registers_needed
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr
from ansorlite.ir.index import highest
from ansorlite.ir.structure import span
from ansorlite.plan.target import Target
from ansorlite.sketches.nest import Nest, Tile
from ansorlite.sketches.rules.contract import (
    Contract,
    on_tensor_cores,
    operand_bytes,
    passes_on_tensor_cores,
)
from ansorlite.sketches.rules.flash_attention import Stream
from ansorlite.sketches.rules.groups import BlockDiagonal
from ansorlite.sketches.rules.launch import largest_block, staged_bytes
from ansorlite.sketches.rules.reuse import Lines

_SECTOR = 32  # Bytes: the least that a read of memory moves.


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
    #: Register pressure: what a thread needs, that over what it may have, and how many programs'
    #: registers fit on a multiprocessor.
    registers: float = 0
    register_share: float = 0
    register_occupancy: float = 0
    #: The length of a box's lines of pixels, if TMA loads such boxes; and tiles of two blocks.
    patch_line: float = 0
    pieces: float = 0
    #: Whether groups share a tile, a window is taken line by line, and steps wait for each other.
    block_diagonal: float = 0
    lines: float = 0
    recurrent: float = 0
    #: Bytes in an operand of its products, and whether fp32 ones are split into two of tf32.
    operand_size: float = 0
    tf32x3: float = 0
    #: Whether TMA loads the epilogue's blocks, and whether a score is scaled and shifted at once.
    residual: float = 0
    fused_exponent: float = 0
    #: Whether fp32 weights are stored as their two parts.
    split_weights: float = 0

    def vector(self) -> list[float]:
        return [getattr(self, name) for name in NAMES]


NAMES = [field.name for field in fields(Features)]


def _count(
    found: Features, values: tuple[Expr, ...], tiles: tuple[Tile, ...], loops: set[str]
) -> int:
    """Add one body's reads; return its operations."""
    reads, operations = body_of(values)
    for read in reads:
        own = read.tiles_among(tiles)
        repeats = math.prod(tile.steps for tile in own if tile.name in loops)
        elements = repeats * read.elements_in(own)
        run = read.run_in(own)
        found.reads += repeats
        found.read_bytes += elements * read.itemsize
        found.sector_bytes += elements * max(read.itemsize, min(_SECTOR / run, _SECTOR / 2))
        found.scalar_reads += elements * (run * read.itemsize < 16)
        found.gathered += elements * (read.is_weight and not read.packed)
        found.guarded += elements * read.is_masked_in(own)
    return operations


def _written_bytes(nest: Nest) -> float:
    """For each position of a tile."""
    runs = {store.place.tensor.name: store.run for store in nest.stores}
    return sum(dtypes.ITEMSIZE[y.dtype] / runs.get(y.name, 1) for y in nest.definition.outputs)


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
        written_bytes=block * passes * _written_bytes(nest),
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
        patch_line=max((tile.box[-1] for tile in nest.tiles if tile.box), default=0),
        pieces=sum(bool(x.pieces) for x in (*nest.tiles, *(s.tile for s in nest.sweeps.values()))),
        recurrent=bool(definition.earlier),
        tf32x3=nest.tf32x3,
        residual=nest.residual == "descriptor",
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
            found.tensor_flops += 2 * terms_in_all * passes_on_tensor_cores(nest, total)
            found.plain_operations += operations * terms_in_all / max(sweep.product_block)
        else:
            found.plain_operations += (operations + 1) * terms_in_all
        if sweep.product_block:
            found.products += 1
            found.operand_size = operand_bytes(nest, total)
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
        found.block_diagonal += isinstance(sweep, BlockDiagonal)
        found.lines += isinstance(sweep, Lines)
        found.fused_exponent += isinstance(sweep, Stream) and sweep.fused_exponent
        found.split_weights += isinstance(sweep, Contract) and sweep.splits_weights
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
    found.registers, allowed = registers_needed(nest), registers_allowed(nest)
    found.register_share = found.registers / allowed
    found.register_occupancy = IN_A_MULTIPROCESSOR // (threads * min(found.registers, allowed))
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
