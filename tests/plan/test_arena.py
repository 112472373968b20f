import itertools
from random import Random

import pytest

from ansorlite.plan.arena import Block, assign_offsets


@pytest.mark.parametrize("most_live", [600, 2])
def test_blocks_that_are_live_together_never_overlap(most_live, monkeypatch):
    monkeypatch.setattr("ansorlite.plan.arena._MOST_LIVE", most_live)
    random = Random(0)
    for _ in range(200):
        starts = (random.randrange(20) for _ in range(25))
        blocks = {
            str(n): Block(random.randrange(9), first, first + random.randrange(6))
            for n, first in enumerate(starts)
        }
        offsets = assign_offsets(blocks)
        cells = {
            name: set(itertools.product(range(x.first, x.last + 1), range(at, at + x.size)))
            for name, x in blocks.items()
            for at in [offsets[name]]
        }
        assert sum(map(len, cells.values())) == len(set().union(*cells.values()))


def test_small_early_blocks_do_not_split_the_room_of_large_ones():
    blocks = {"a": Block(1, 0, 1), "b": Block(1, 1, 2), "c": Block(4, 2, 3), "d": Block(1, 3, 4)}
    offsets = assign_offsets(blocks)
    assert max(offsets[name] + block.size for name, block in blocks.items()) == 5
