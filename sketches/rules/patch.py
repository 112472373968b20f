"""The patch rule: a convolution whose tile is a box of pixels, which TMA loads for each tap.

The box is shifted from tap to tap, and what lies outside the image reads as zero. So the loop
computes no addresses or masks.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Load, Reduce
from ansorlite.ir.index import Axis, highest, terms
from ansorlite.ir.structure import operands, span
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.nest import Nest, Tile, memory_order
from ansorlite.sketches.rules.contract import Axes, contract_all, main_product, on_tensor_cores
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.pieces import stretch
from ansorlite.sketches.tma import ALIGNMENT, LONGEST_SIDE, can_move

_FILTERS = 64  # The fewest that fill the rows of a `wgmma`.
_LARGEST_AREA = 1 << 15
_SHORTEST_ROW = 64  # Bytes of a pixel.


def has_patches(nest: Nest) -> bool:
    """Whether the main product slides a window over a channels-last image that TMA can load."""
    found = main_product(nest.outermost, nest.axes)
    if found is None or not nest.target.has_descriptors or not on_tensor_cores(nest, found[0]):
        return False
    total, pixels, filters = found
    image = _image(total, pixels, filters)
    if image is None or span(filters) <= _FILTERS // 4 or span(pixels) < 32:
        return False
    channels, size = 1, dtypes.ITEMSIZE[image.dtype]
    for axis in reversed(memory_order(total)):
        channels *= highest(axis.extent) if terms(image.indices[-1]).get(axis) == channels else 1
    return (
        can_move(image.dtype)
        and image.dtype == nest.definition.operand_type(total.dtype).replace("tf32", "float32")
        and channels * size >= _SHORTEST_ROW
        and image.tensor.shape[-1] * size % ALIGNMENT == 0
        and all(isinstance(extent, int) for extent in image.tensor.shape[1:])
    )


@lru_cache(maxsize=1024)
def _image(total: Reduce, pixels: Axes, filters: Axes) -> Load | None:
    """The operand that varies over the pixels, if it is a plain or zero-padded sliding window."""
    found = operands(total, pixels, filters)
    operand = None if found is None else found[0]
    while isinstance(operand, Apply) and operand.op in ("where", "cast"):
        match operand.operands:
            case (_, inner, Const(0)) | (inner,):
                operand = inner
            case _:
                return None
    if not isinstance(operand, Load):
        return None
    every = [terms(index) for index in operand.indices]
    if any(not isinstance(x, Axis) and not x.free.isdisjoint(pixels) for s in every for x in s):
        return None
    for steps in every:
        own = [step for axis, step in steps.items() if axis in pixels]
        if len(own) == 1 and (own[0] > 1 or not steps.keys().isdisjoint(total.axes)):
            return operand
    return None


@lru_cache(maxsize=4096)
def _box(pixels: Axes, block: int) -> tuple[int, ...]:
    """The sides that leave the fewest lanes outside the image, and then the longest lines."""
    choices = [powers_of_two(1, min(block, LONGEST_SIDE))] * len(pixels)

    def cost(sides: tuple[int, ...]) -> tuple[int, ...]:
        counts = (
            -(-highest(axis.extent) // side) for axis, side in zip(pixels, sides, strict=True)
        )
        return math.prod(counts), *sides

    return min((x for x in itertools.product(*choices) if math.prod(x) == block), key=cost)


def contract_patches(nest: Nest, choose: Choices) -> Nest:
    nest = stretch(tile_patches(nest, choose), choose)
    return contract_all(nest, choose, nest.values, *nest.tiles[1:])


def tile_patches(nest: Nest, choose: Choices, wanted: tuple[int, int] | None = None) -> Nest:
    """The patch is the right operand. On the left it would pass through registers."""
    found = main_product(nest.outermost, nest.axes)
    assert found is not None
    _, pixels, filters = found
    batch = Tile("b", tuple(axis for axis in nest.axes if axis not in pixels + filters))
    area = _LARGEST_AREA // min(round_up(len(nest.outermost)), 4)
    wanted_m, wanted_n = wanted or _default_block(
        nest, span(batch.axes), span(pixels), span(filters)
    )
    widths = powers_of_two(_FILTERS, min(round_up(span(filters)), LONGEST_SIDE, area // 32))
    block_n = choose.among("block_n", widths, wanted_n)
    heights = powers_of_two(32, min(round_up(span(pixels)), LONGEST_SIDE, area // block_n))
    block_m = choose.among("block_m", heights, wanted_m)
    m = Tile("m", pixels, block_m, COLUMNS, box=_box(pixels, block_m))
    n = Tile("n", filters, block_n, ROWS)
    return nest.but(tiles=(batch, m, n))


def _default_block(nest: Nest, batch: int, pixels: int, filters: int) -> tuple[int, int]:
    """The largest block that wastes few filters, and gives most multiprocessors a program."""
    blocks = (128, 128), (256, 64), (128, 64), (64, 64)
    for m, n in blocks[1:] if 0 < filters % 128 <= 64 else blocks:
        if batch * -(-pixels // m) * -(-filters // n) >= 0.7 * nest.target.multiprocessors:
            return m, n
    return 32, 64
