"""The accounting of a network's time is tested on made-up events, and on a GPU on real ones."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path
from random import Random

import onnx
import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli.main import app
from ansorlite.compiler.assembly import build_package
from ansorlite.inspection.profile import timed_profile
from ansorlite.measure import timeline
from ansorlite.plan.graph_branches import Slot, assign
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import model_from, plan_of, program_of, spaces_of
from support.graphs import integers, model_of, normal

NAMES = ["=1+1", "[red]<b>$x$</b>\x1b[2J\nraise SystemExit", "third", "fourth"]


def network():
    body = "a = MatMul(x, u); b = Relu(a); c = MatMul(b, v); y = Tanh(c)"
    file = model_of(body, {"x": [64, 32]}, "y", {"u": normal(32, 128), "v": normal(128, 16)})
    for node, name in zip(file.graph.node, NAMES, strict=True):
        node.name = name
    return file


def trace(spans, looks, period, runs=3):
    """As PyTorch's profiler writes it, with another program's kernel among the events."""
    events = [{"cat": "kernel", "name": "spin_kernel", "ts": 0, "dur": 9}, {"ph": "M", "name": "x"}]
    for run in range(runs):
        for (start, end), (tiles, parts, threads) in zip(spans, looks, strict=True):
            facts = {"grid": [tiles, parts, 1], "block": [threads, 1, 1], "correlation": run}
            times = {"ts": 1000 + run * period + start, "dur": end - start}
            events.append({"ph": "X", "cat": "kernel", "name": "Kernel", **times, "args": facts})
    Random(0).shuffle(events)
    return events


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    looks, slots = [(4, 1, 128)] * 3, [Slot(0, (), n) for n in range(3)]
    run, _ = timeline.replays(trace([(0, 10), (2, 14), (15, 18)], looks, 20), looks, slots)
    assert (run.shares, run.idle) == ({0: 10, 1: 4, 2: 3}, 3)


def test_kernels_side_by_side_share_their_time():
    looks = [(1, 1, 32), (2, 1, 32), (3, 1, 32), (1, 1, 32)]
    slots = assign([("x", "a"), ("a", "b"), ("a", "c"), ("bc", "y")], 2)
    run, _ = timeline.replays(trace([(0, 2), (3, 9), (2, 5), (9, 10)], looks, 10), looks, slots)
    assert run.busy == {0: 2, 1: 6, 2: 3, 3: 1}
    assert (run.shares, run.idle) == ({0: 2, 1: 5, 2: 2, 3: 1}, 0)


def test_a_run_with_a_lost_event_is_left_out_and_an_empty_launch_needs_none():
    looks, slots = [(4, 1, 64), (0, 1, 64), (5, 1, 64)], [Slot(0, (), n) for n in range(3)]
    events = trace([(0, 4), (1, 6)], looks[::2], 8, runs=4)
    (run,) = timeline.replays([x for x in events if x.get("ts") != 1008], looks, slots)
    assert (run.shares, run.period) == ({0: 4, 2: 2}, 8)


@pytest.mark.parametrize("seed", range(40))
def test_any_legal_timeline_is_matched_and_adds_up(seed):
    random, count = Random(seed), 30
    reads = [random.sample(range(-1, n), min(n + 1, random.randint(1, 2))) for n in range(count)]
    slots = assign(((read, [n]) for n, read in enumerate(reads)), random.randint(1, 4))
    looks = [(random.randint(1, 3) if seed % 2 else n + 1, 1, 32) for n in range(count)]
    spans, tails, work = [], {}, {}
    for n, slot in enumerate(slots):
        before = [spans[other] for other in (*slot.after, *tails.get(slot.track, ()))]
        ready = max((end for _, end in before), default=0)
        is_early = len(before) == 1 and random.random() < 0.5
        start = random.uniform(*before[0]) if is_early else ready + random.random()
        work[n], tails[slot.track] = random.uniform(1, 5), [n]
        spans.append((start, max(start, ready) + work[n]))
    period = max(end for _, end in spans) + 1
    run, _ = timeline.replays(trace(spans, looks, period), looks, slots)
    moments = [period * (n + 0.5) / 2000 for n in range(2000)]
    covered = sum(any(start <= t < end for start, end in spans) for t in moments) / 2000
    assert sum(run.shares.values()) == pytest.approx(covered * period, rel=0.01)
    if seed % 2 == 0:  # No two launches look alike.
        assert run.busy == pytest.approx(work)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "net.ansor"
    al.compile(network(), precision="fp16", device="cpu", target="a100").save(path)
    return al.load(path, device="cpu")


def made_up_profile(model, latency):
    package = model.executable.package
    looks = [(*x.spec.grid, 32 * x.spec.warps) for x in package.plan.launches]
    return timed_profile(
        package, [latency - 1, latency, latency + 1], trace([(0, 4), (1, 6)], looks, 8)
    )


def test_rates_and_shares_follow_from_the_work_and_the_events(model):
    profile = made_up_profile(model, 8)
    first, second = profile.kernels
    assert (first.nodes, second.nodes) == (tuple(NAMES[:2]), tuple(NAMES[2:]))
    assert (first.flops, first.bytes) == (64 * 128 * 65, 64 * 32 * 4 + (32 + 64) * 128 * 2)
    assert (first.time_us, first.share, second.time_us, second.share) == (4, 0.5, 2, 0.25)
    assert (first.tflops, first.gb_per_s) == (first.flops / 4e6, first.bytes / 4e3)
    assert first.roofline == pytest.approx(first.bytes / 2039e9 / 4e-6)
    assert (profile.latency_us, profile.spread_us, profile.idle_us) == (8, 0.5, 2)
    assert "5%" not in profile._summary()
    slower = made_up_profile(model, 7)
    assert (slower.accounted_us, "more than 5%" in slower._summary()) == (8, True)
    with pytest.raises(al.Error, match="saw no whole run"):
        timed_profile(model.executable.package, [8], [])


def test_overlapping_launches_get_their_own_lines_in_a_trace(model):
    events = json.loads(made_up_profile(model, 8).to_trace())["traceEvents"]
    spans = [(x["tid"], x["ts"], x["dur"], x["args"]["nodes"]) for x in events if x["ph"] == "X"]
    assert spans == [(0, 0, 4, NAMES[:2]), (1, 1, 5, NAMES[2:])]


def test_without_a_gpu_there_are_no_times(model):
    profile = model.profile()
    assert (profile.measured, profile.latency_us) == (False, None)
    assert all(row.time_us is row.tflops is None and row.registers > 8 for row in profile.kernels)
    with pytest.raises(al.Error, match="needs a GPU"):
        profile.to_trace()


def test_only_the_rows_of_a_table_that_are_looked_up_count_as_bytes():
    file = model_of("y = Gather(t, i)", {"i": integers(0, 9, 5)}, "y", {"t": normal(1000, 8)})
    (row,) = al.compile(file, device="cpu").profile().kernels
    assert (row.bytes, row.registers) == (5 * 8 + 2 * 5 * 8 * 4, None)


def test_a_model_saved_without_the_names_of_nodes_has_none():
    old = al.load(Path(__file__).parent.parent / "formats" / "version1.ansor", device="cpu")
    assert {row.nodes for row in old.profile().kernels} == {()}


def test_a_launch_that_takes_over_its_producer_has_the_nodes_of_both():
    body = "a = LayerNormalization(x, g); y = MatMul(a, w)"
    file = model_of(body, {"x": [32, 64]}, "y", {"g": normal(64), "w": normal(64, 32)})
    program, target = program_of(file, precision="fp16"), machine_for("cpu", None).target
    chosen = [space.candidate() for space in spaces_of(program, target).values()]
    chosen[1] = Space(program.alternatives[0].calls[1].definition, target).candidate()
    assert [x.nodes for x in plan_of(program, target, chosen).launches] == [("a", "y")]


def test_the_command_takes_networks_and_models_and_keeps_names_as_text(model, device, tmp_path):
    def run(*words):
        line = ["profile", *map(str, words), "--device", device]
        return CliRunner().invoke(app, line, catch_exceptions=False).stdout

    onnx.save(network(), tmp_path / "net.onnx")
    model.save(tmp_path / "saved")
    shown = run(tmp_path / "net.onnx", "--precision", "fp16", "--csv", tmp_path / "table.csv")
    assert "[red]" in shown
    assert "\x1b" not in shown
    assert ("No GPU was used" in shown) == (device == "cpu") == ("TFLOP/s" not in shown)
    first, _ = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert first["nodes"] == r"'=1+1 | [red]<b>$x$</b>\x1b[2J\nraise SystemExit"
    assert json.loads(run(tmp_path / "saved", "--json"))["kernels"][0]["nodes"] == NAMES[:2]
    with pytest.raises(al.Error, match="profiled as it is"):
        run(tmp_path / "saved", "--precision", "fp16")


def test_names_stay_text_in_a_notebook(model):
    for shown in model, model.kernels[0], model.profile():
        parser, tags, texts = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = (
            (lambda t, _, s=tags: s.append(t)),
            texts.append,
        )
        parser.feed(shown._repr_html_())
        assert "[red]<b>$x$</b>" in "".join(texts)
        assert tags.count("b") == (shown is model)
    assert "not measured" in model.kernels[0]._repr_html_()


def test_a_model_without_one_plan_says_so():
    model = al.compile(model_of("y = Relu(x)", {"x": ["n"]}), device="cpu")
    for use in model.profile, lambda: model.kernels, lambda: model.with_kernel(0, "k.py"):
        with pytest.raises(al.Error, match="needs one set of kernels"):
            use()
    assert "open dimensions" in model._repr_html_()


@pytest.mark.gpu
@pytest.mark.parametrize(("overlap", "tracks"), [("off", 1), ("early", 1), ("late", 2)])
def test_a_real_trace_gives_every_launch_a_time(overlap, tracks):
    program, machine = program_of("resnet18", precision="fp16"), machine_for("cuda", None)
    spaces = spaces_of(program, machine.target)
    own = (spaces[call.definition] for call in program.calls)
    chosen = [s.candidate(s.candidate().schedule.changed(overlap=overlap)) for s in own]
    package = build_package(plan_of(program, machine.target, chosen, tracks), machine)
    profile = model_from(package, machine).profile()
    times = [row.time_us for row in profile.kernels]
    assert len(times) == len(program.calls) and all(time > 0 for time in times)
    assert profile.accounted_us == pytest.approx(sum(times) + profile.idle_us)
