"""The last rule of every sketch: warps, pipeline stages, programmatic dependent launch (PDL)."""

from __future__ import annotations

import math

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Load, Reduce
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import is_integer_product
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.rules.contract import on_tensor_cores, operand_bytes
from ansorlite.sketches.rules.flash_attention import Stream
from ansorlite.sketches.rules.moments import has_moments
from ansorlite.sketches.rules.reduce import Accumulate
from ansorlite.sketches.rules.reuse import Lines
from ansorlite.sketches.rules.stream_weights import StreamWeights
from ansorlite.sketches.rules.summaries import summaries

_STAGES = (1, 2, 3, 4, 5, 6, 8)
_RESERVED = 2048  # Shared memory for barriers and reductions.


def largest_block(nest: Nest) -> int:
    """The most elements that any value holds in registers."""
    sizes = [math.prod(tile.block * tile.copies for tile in nest.tiles)]
    for total, live in nest.reductions():
        sweep = nest.sweeps[total]
        depth = 1 if sweep.product_block else sweep.tile.block
        if isinstance(sweep, StreamWeights) and sweep.unrolled:
            depth *= sweep.tile.steps
        if isinstance(sweep, StreamWeights):
            depth = max(depth // sweep.density, 1)
        sizes.append(depth * math.prod(tile.block for tile in live))
    return max(sizes)


def staged_bytes(nest: Nest) -> tuple[int, int]:
    """Shared memory for operands: what each stage of a pipeline needs, and what is loaded once."""
    each, once, last = [0], 0, ""
    for total, live in nest.reductions():
        sweep = nest.sweeps[total]
        size = operand_bytes(nest, total) * sum(elements for _, elements in sweep.staged)
        if any(tile.steps > 1 and tile not in nest.tiles for tile in live):
            if each[-1] and isinstance(sweep, Accumulate) and sweep.unrolled:  # Inside an operand.
                size = 2 * (sweep.tile.steps - 1) * math.prod(t.block for t in (*live, sweep.tile))
            each[-1] += size
        elif sweep.tile.name == last:  # It shares its loop.
            each[-1] += size
        elif sweep.tile.steps > 1:
            each, last = [*each, size], sweep.tile.name
        else:
            once += size
    halves = 2 * (max(each) + once) * nest.tf32x3  # Both parts of each split operand.
    return max(each), once + halves


def _streams_weights(nest: Nest) -> bool:
    return any(isinstance(sweep, StreamWeights) for sweep in nest.sweeps.values())


def launch(nest: Nest, choose: Choices) -> Nest:
    if nest.target.interpreted:
        return nest
    elements = largest_block(nest)
    products = [total for total, sweep in nest.sweeps.items() if sweep.product_block]
    if products:
        accumulators = len(nest.outermost) - len(summaries(nest))
        held = max(elements, accumulators * nest.tiles[1].block * nest.tiles[2].block)
        per_warp = 4096 if all(on_tensor_cores(nest, total) for total in products) else 1024
        per_warp //= 4 if nest.tf32x3 else 1
        fewest = min(max(round_up(-(-held // per_warp)), 2), 8)
        options = powers_of_two(fewest, 8 if elements >= 2048 else 4)
        # Deep or wide operands leave four warps too few registers for a large accumulator.
        is_deep = nest.programs <= nest.target.multiprocessors
        is_wide = any(operand_bytes(nest, total) == 4 for total in products)
        wanted = 8 if held >= 1 << 14 and (is_deep or is_wide) else 4
    else:
        options = powers_of_two(round_up(elements // 2048), min(max(elements // 32, 1), 16))
        is_long = any(isinstance(x, StreamWeights | Lines) for x in nest.sweeps.values())
        wanted = min(max(elements // (1024 if is_long else 256), 1), 8)
        wanted = options[0] if has_moments(nest) else wanted  # Warps would have to exchange sums.
    nest = nest.but(warps=choose.among("warps", options, wanted))

    each, once = staged_bytes(nest)
    steps = max((nest.sweeps[total].tile.steps for total in products), default=1)
    if nest.persistent:  # The loop over tiles is pipelined too.
        each, once = (each, once) if each else (once, 0)
        leaving = nest.tiles[1].block * nest.tiles[2].block  # Results on their way out.
        once += leaving if nest.halved else 2 * leaving
        steps *= -(-nest.programs // nest.persistent)
    if each:
        room = min((nest.target.shared_memory - once - _RESERVED) // each, steps + 1)
        stages = [count for count in _STAGES if count <= max(room, 1)]
        wanted = 4 if nest.programs <= nest.target.multiprocessors else 3
        nest = nest.but(stages=choose.among("stages", stages[len(stages) > 2 :], wanted))
        if nest.stages == 1:  # Nothing would overlap, and Triton 3.6 miscompiles such loops.
            nest = nest.but(persistent=0)
    return _overlap(_direction(nest, choose), choose)


def _direction(nest: Nest, choose: Choices) -> Nest:
    """Where data outgrows the cache, a kernel can begin at the end that was written last."""
    tensors = nest.definition.inputs + nest.definition.outputs
    size = sum(highest(x.size) * dtypes.ITEMSIZE[x.dtype] for x in tensors if not x.constant)
    if nest.chained and 2 * size > nest.target.l2_bytes and not nest.last_rows_first:
        return nest.but(backwards=choose.whether("backwards"))
    return nest


def _has_residual(nest: Nest) -> bool:
    """Whether a product's epilogue reads whole blocks."""
    outside = walk(*nest.values, stop=lambda node: isinstance(node, Reduce))
    return any(sweep.product_block for sweep in nest.sweeps.values()) and any(
        isinstance(x, Load) and all(not x.free.isdisjoint(tile.axes) for tile in nest.tiles[1:])
        for x in outside
    )


def _overlap(nest: Nest, choose: Choices) -> Nest:
    """Choose programmatic dependent launch (PDL, the knob `overlap`).

    With it, a kernel fetches its weights while the one before ends.
    """
    if nest.sweeps and not nest.persistent:
        streams = _streams_weights(nest)
        small = nest.programs <= 2 * nest.target.multiprocessors
        small &= not any(map(is_integer_product, nest.outermost))  # Their tables are large.
        nest = nest.but(early_loads=choose.whether("early_loads", default=small or streams))
    if nest.windows == "all" and not nest.early_loads and nest.parts == 1 and _has_residual(nest):
        nest = nest.but(residual=choose.among("residual", ("load", "descriptor")))
    if not (nest.chained and nest.target.has_dependent_launch):
        return nest
    overlap = choose.among("overlap", ("off", "late", "early", "first"), default="early")
    has_weights = any(x.constant for x in nest.definition.inputs)
    is_step = any(isinstance(x, Stream) and x.is_step for x in nest.sweeps.values())
    prefetch = overlap != "off" and (has_weights or is_step) and choose.whether("prefetch", is_step)
    return nest.but(overlap=overlap, prefetch=prefetch)
