"""Register pressure: what a thread of a nest's kernel holds at once, counted before it is built."""

from __future__ import annotations

import math
from typing import NamedTuple

from ansorlite.cost_model.reads import body_of
from ansorlite.ir.expr import Expr
from ansorlite.sketches.nest import Nest, Tile
from ansorlite.sketches.rules.contract import on_tensor_cores

#: The most that a thread can have, and those of a multiprocessor. Any more spill.
_MOST_IN_A_THREAD, IN_A_MULTIPROCESSOR = 255, 1 << 16
_VECTOR_BYTES = 16


class Held(NamedTuple):
    """For one thread, in elements or in words of 32 bits."""

    #: The results of products, which stay through their loops.
    accumulators: float = 0
    #: Those again, if split-K adds others' to them, or if they wait beside the next tile's.
    partials: float = 0
    outgoing: float = 0
    #: Blocks of scores or of an inner product, which become operands.
    inner_results: float = 0
    #: Loads of 16 bytes of an operand that need an address, and those that need a mask too.
    addresses: float = 0
    masks: float = 0
    #: Elements of operands that are loaded one by one.
    gathered: float = 0
    #: Operands of a product in plain fp32, whose depth is written out.
    plain_operands: float = 0
    #: Words that are loaded for a step of any other reduction.
    loaded: float = 0
    #: Words that the epilogue loads ahead of the loops, and its elements if no product holds them.
    early: float = 0
    results: float = 0


#: Fitted to what ptxas gave for sm_90; `benchmarks/registers.py` fits and checks them.
_FIXED = 28.0
_EACH = Held(
    accumulators=1.2,
    partials=0.54,
    outgoing=0.38,
    inner_results=1.25,
    addresses=0.9,
    masks=3.6,
    gathered=0.15,
    plain_operands=0.25,
    loaded=0.86,
    early=0.53,
    results=0.59,
)


def registers_needed(nest: Nest) -> float:
    """For each thread, were there no limit."""
    return _FIXED + sum(count * each for count, each in zip(held_by(nest), _EACH, strict=True))


def registers_allowed(nest: Nest) -> int:
    return min(_MOST_IN_A_THREAD, IN_A_MULTIPROCESSOR // (32 * nest.warps))


def held_by(nest: Nest) -> Held:
    threads, found = 32 * nest.warps, dict.fromkeys(Held._fields, 0.0)
    outermost, copies = nest.outermost, nest.tiles[-2].copies
    for total, live in nest.reductions():
        sweep = nest.sweeps[total]
        block, tile = math.prod(tile.block for tile in live), sweep.tile
        if not sweep.product_block:
            steps = tile.steps if getattr(sweep, "unrolled", False) else 1
            words = steps * _words(sweep.inner(total), (*live, tile), threads)
            found["loaded"] = max(found["loaded"], min(words, _MOST_IN_A_THREAD))
            continue
        found["accumulators" if total in outermost else "inner_results"] += block / threads
        for operand, elements in sweep.staged:
            for read in body_of((operand,))[0]:
                own = read.tiles_among((*live, tile))
                each = min(read.elements_in(own), elements) / threads
                vectors = each * read.itemsize / _VECTOR_BYTES
                by_tma = nest.windows != "none" and (read.is_weight or nest.windows != "weights")
                if read.run_in(own) * read.itemsize < _VECTOR_BYTES:
                    found["gathered"] += each
                elif read.is_masked_in(own):
                    found["masks"] += vectors
                elif not by_tma:
                    found["addresses"] += vectors
        if not on_tensor_cores(nest, total):  # Each thread takes a square of the block.
            found["plain_operands"] += tile.block * math.sqrt(block / threads)
    found["early"] = nest.early_loads * _words(nest.values, nest.tiles, threads)
    found["partials"] = found["accumulators"] * (nest.parts > 1)
    found["outgoing"] = found["accumulators"] * bool(nest.persistent)
    if not found["accumulators"]:
        found["results"] = copies * math.prod(tile.block for tile in nest.tiles) / threads
    return Held(**found)


def _words(values: tuple[Expr, ...], tiles: tuple[Tile, ...], threads: int) -> float:
    """Of 32 bits, that a thread loads for one block of the values."""
    reads = body_of(values)[0]
    return sum(x.elements_in(x.tiles_among(tiles)) * x.itemsize for x in reads) / (4 * threads)
