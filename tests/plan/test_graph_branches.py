"""However launches on several graph branches interleave, each finds its inputs whole."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from ansorlite.ir.graph import Buffer
from ansorlite.plan.graph_branches import slots_among
from ansorlite.plan.kernel import KernelSpec
from ansorlite.plan.plan import Launch, Plan, capacity
from ansorlite.plan.target import TARGETS


def plan_from(steps, tracks, sizes=()):
    """Each step is a list of the buffers that it reads, and the one that it writes."""
    spec = KernelSpec("", (), (1, 1), 1, 1, ())
    launches = tuple(Launch(None, None, spec, tuple(reads), (write,)) for reads, write in steps)
    written = dict.fromkeys(write for _, write in steps)
    buffers = {name: Buffer((64 * n,), "float32") for name, n in zip(written, sizes, strict=False)}
    buffers["x"] = Buffer((64,), "float32")
    return Plan(TARGETS["h100"], {"x": "x"}, {}, buffers, {}, launches, tracks)


@st.composite
def plans(draw):
    steps, names = [], ["x"]
    for number in range(draw(st.integers(1, 14))):
        reads = draw(st.lists(st.sampled_from(names[-5:]), max_size=3))
        read = {name for earlier, _ in steps for name in earlier}.union(reads, "x")
        is_piece = names[-1] not in read and draw(st.booleans())
        names += [] if is_piece else [f"b{number}"]
        steps.append((reads, names[-1]))
    sizes = draw(st.lists(st.integers(1, 4), min_size=14, max_size=14))
    return plan_from(steps, draw(st.integers(1, 4)), sizes)


def ancestors(slots):
    found = []
    for number, slot in enumerate(slots):
        direct = {n for n in range(number) if slots[n].track == slot.track} | set(slot.after)
        found.append(direct.union(*(found[n] for n in direct)))
    return found


@settings(max_examples=300)
@given(plans())
def test_readers_follow_writers_and_buffers_share_bytes_only_in_order(plan):
    before, launches = ancestors(plan.slots), list(enumerate(plan.launches))
    for (first, a), (second, b) in combinations(launches, 2):
        assert a.outputs[0] not in b.inputs or first in before[second]
    users = {
        name: {n for n, x in launches if name in x.inputs + x.outputs} for name in plan.offsets
    }
    cells = {
        n: set(range(at, at + capacity(plan.buffers[n]), 256)) for n, at in plan.offsets.items()
    }
    for a, b in combinations(sorted(users, key=lambda name: min(users[name])), 2):
        assert cells[a].isdisjoint(cells[b]) or all(users[a] <= before[n] for n in users[b])


def test_branches_fork_and_join_and_a_chain_stays_on_its_track():
    steps = [("x", "a"), ("a", "b"), ("b", "c"), ("a", "d"), ("a", "e"), ("cde", "f"), ("f", "g")]
    slots = plan_from(steps, 4).slots
    assert [slot.track for slot in slots] == [0, 0, 0, 1, 2, 0, 0]
    assert [slot.after for slot in slots] == [(), (), (), (0,), (0,), (4, 3), ()]


@settings(max_examples=200)
@given(plans(), st.sets(st.integers(0, 13)))
def test_launches_keep_just_their_order_when_others_do_not_run(plan, skipped):
    running = [n for n in range(len(plan.launches)) if n not in skipped]
    whole, own = ancestors(plan.slots), ancestors(slots_among(plan.slots, running))
    assert [{running[n] for n in each} for each in own] == [whole[n] - skipped for n in running]


def test_the_buckets_of_a_call_stay_on_one_track():
    steps = [("x", "a"), ("x", "a"), ("x", "b"), ("x", "b"), ("ab", "c"), ("ab", "c")]
    slots = slots_among(plan_from(steps, 4).slots, [0, 3, 5])
    assert [(slot.track, slot.after) for slot in slots] == [(0, ()), (1, ()), (0, (1,))]
