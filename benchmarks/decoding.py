"""Greedy generation in fp16 against PyTorch, by the wall time of a real loop."""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch

import ansorlite as al
from ansorlite.cli.display import show_report
from ansorlite.inspection.report import Status
from ansorlite.measure.timing import time_us
from ansorlite.measure.tolerances import TOLERANCES
from benchmarks import decoders, examples, generators, harness, peers, together

OURS = "ansorlite"
PEERS = "hugging-face", "module", "module-masked"
RANGES = {"past": (0, 4096), "sequence": (1, generators.CHUNK)}
_ROUNDS = 9
_PROMPTS = 16  # In a round of a prompt's row.
_PEER_TOLERANCE = 0.05


@dataclass(frozen=True)
class Workload:
    decoder: str
    batch: int = 1
    context: int = 960
    #: Tokens that are timed after the context. With none, the context itself is timed.
    steps: int = 128
    #: Steps of ansorlite that are compared with the reference.
    checked: int = 200


_EVERY = {
    **{f"{x}-{batch}": Workload(x, batch) for x in decoders.CONFIGS for batch in (1, 8)},
    **{f"{x}-prompt": Workload(x, context=512, steps=0, checked=0) for x in decoders.CONFIGS},
}
WORKLOADS = "llama-1b-1", "smollm2-1", "llama-1b-8", "llama-1b-prompt"


def write_file(options: argparse.Namespace, decoder: str) -> Path:
    """The decoder's file in `--folder`, which is exported unless it is there."""
    kind = options.file_type or ("float16" if decoder == "llama-8b" else "float32")
    path: Path = options.folder / f"{decoder}-{kind}{'-all' * options.all_logits}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            began, model = time.monotonic(), decoders.seeded_model(decoder, "cuda")
            decoders.export(model.float() if kind == "float32" else model, path, options.all_logits)
            print(f"{path} took {time.monotonic() - began:.1f} s", flush=True)
    return path


def reference_logits(workload: Workload, steps: int, device: str) -> tuple[torch.Tensor, Any]:
    """Seeded tokens, and the logits after the context and each step: in fp32, with no cache."""
    model = decoders.seeded_model(workload.decoder, device).float()
    shape, seeded = (workload.batch, workload.context + steps), torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, shape, generator=seeded).to(device)
    return tokens, model(tokens, use_cache=False, logits_to_keep=steps + 1).logits


def forced_logits(
    generator: generators.Generator, tokens: torch.Tensor, context: int
) -> Iterator[torch.Tensor]:
    """The logits after the context and each later token, whatever the generator would pick."""
    yield generator.start(tokens[:, :context]).clone()
    for ids in tokens.T[context:]:
        generator.ids.copy_(ids[:, None])
        yield generator.step().clone()


def worst_error(logits: Iterator[torch.Tensor], expected: torch.Tensor) -> float:
    """The largest relative L2 error of one sequence at one step."""
    errors = (torch.stack(list(logits), 1) - expected).norm(dim=2) / expected.norm(dim=2)
    return float(f"{errors.max().item():.2g}")


def sessions_agree(
    make: Callable[[], generators.Generator], tokens: torch.Tensor, context: int
) -> bool:
    """Whether two sessions that take turns, on two streams, give the bits that each gives alone."""
    texts = (tokens, context), (tokens.flip(1)[:, context // 2 :], context - context // 2)
    alone = [torch.stack(list(forced_logits(make(), *text))) for text in texts]
    device = torch.get_device_module(tokens.device)
    runs = [(forced_logits(make(), *text), device.Stream()) for text in texts]
    device.synchronize()
    same = []
    for step in range(len(alone[0])):
        for (logits, stream), expected in zip(runs, alone, strict=True):
            with device.stream(stream):
                same.append((next(logits) == expected[step]).all())
    device.synchronize()
    return all(same)


def time_loop(
    generator: generators.Generator, workload: Workload, tokens: torch.Tensor
) -> harness.Row:
    """Wall time for a token, or for a prompt, and the part of it in which the host was busy."""
    prompt = tokens[:, : workload.context].contiguous()
    advance = generator.step if workload.steps else partial(generator.start, prompt)
    text = generator.ids.new_empty(workload.steps or _PROMPTS, *generator.ids.shape)
    walls, hosts = [], []
    for _ in range(1 + _ROUNDS):
        generator.start(prompt)
        torch.cuda.synchronize()
        began = time.perf_counter()
        for ids in text:
            advance()
            ids.copy_(generator.ids)
        hosts.append((time.perf_counter() - began) * 1e6 / len(text))
        text.cpu()
        walls.append((time.perf_counter() - began) * 1e6 / len(text))
    low, median, high = (round(us, 1) for us in statistics.quantiles(walls[1:]))
    count = workload.batch * (1 if workload.steps else workload.context)
    return {
        "us": median,
        "quartiles": [low, high],
        "first_round_us": round(walls[0], 1),
        "host_us": round(statistics.median(hosts), 1),
        "tokens_per_s": round(count / median * 1e6),
        "card": torch.cuda.get_device_name(),
    }


def bytes_read(workload: Workload) -> int:
    """What a step must read in fp16: weights, but for tables that are only looked up, and cache."""
    model = decoders.seeded_model(workload.decoder, "meta")
    tables = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    tables.discard(id(model.lm_head.weight))
    weights = sum(x.numel() for x in model.parameters() if id(x) not in tables)
    length = workload.context + workload.steps // 2
    cache = torch.Size(decoders.cache_shape(model.config, workload.batch, length)).numel()
    return int(2 * (weights + 2 * model.config.num_hidden_layers * cache))


def measure_bandwidth() -> int:
    """GB/s in the faster of a sum and a copy of 2 GiB."""
    source, target = torch.zeros(2, 2**29, device="cuda")
    sums, copies = time_us([source.sum, partial(target.copy_, source)], 9)
    return round(int(source.nbytes) / min(min(sums), min(copies) / 2) / 1e3)


def make_peer(side: str, workload: Workload, all_logits: bool, device: str) -> generators.Peer:
    model = decoders.seeded_model(workload.decoder, device)
    sizes = model, workload.batch, workload.context + workload.steps, all_logits
    peer: generators.Peer
    if side == "hugging-face":
        peer = generators.HuggingFace(*sizes)
    else:
        peer = generators.Plain(*sizes, masked=side == "module-masked")
    prompt = torch.ones(workload.batch, workload.context, dtype=torch.int64, device=device)
    if workload.steps:
        peer.compile_steps(prompt, workload.steps)
    else:
        peer.compile_start(prompt)
    return peer


def measure_peer(peer: generators.Peer, workload: Workload) -> harness.Row:
    tokens, expected = reference_logits(workload, workload.steps, "cuda")
    error = worst_error(forced_logits(peer, tokens, workload.context), expected)
    checks = {"error": error, "is_right": error <= _PEER_TOLERANCE}
    return time_loop(peer, workload, tokens) | checks


def make_ours(options: argparse.Namespace, workload: Workload) -> tuple[al.Model, harness.Row]:
    path, shapes = write_file(options, workload.decoder), RANGES | {"batch": workload.batch}
    settings: dict[str, Any] = {"shapes": shapes, "precision": "fp16", "state": "auto"}
    tune = al.tune_network  # Its modules are imported before the clock starts.
    gc.collect()
    torch.cuda.empty_cache()
    began, before = time.monotonic(), torch.cuda.memory_allocated()
    row: harness.Row = {"tuning_s": options.seconds}
    if options.seconds:
        stages: dict[str, float] = {}

        def note(status: Status) -> None:
            stage = status.stage + ", with trials" * (status.trials > 0)
            stages.setdefault(stage, round(time.monotonic() - began, 1))

        model = tune(path, **settings, seconds=options.seconds, log=options.log, progress=note)
        assert model.report is not None
        show_report(model.report)
        row |= {"trials": len(model.report.history), "stages_began_s": stages}
    else:
        model = al.compile(path, **settings, log=options.log if options.log.exists() else None)
    row["build_s"] = round(time.monotonic() - began, 1)
    gc.collect()
    return model, row | {"held_mib": (torch.cuda.memory_allocated() - before) >> 20}


def measure_ours(options: argparse.Namespace, model: al.Model, workload: Workload) -> harness.Row:
    tokens, expected = reference_logits(workload, workload.checked, "cuda")
    capacity = workload.context + max(workload.steps + 1, workload.checked)
    make = partial(generators.Ours, model, workload.batch, capacity, tokens.device)
    row = time_loop(ours := make(), workload, tokens)
    print(workload, row, flush=True)
    row["error"] = worst_error(forced_logits(make(), tokens, workload.context), expected)
    row["sessions_agree"] = sessions_agree(make, tokens, workload.context)
    row["is_right"] = row["error"] <= TOLERANCES["float16"] and row["sessions_agree"]
    if options.profile:
        inputs = ours.step_inputs() | ours.session.state
        if not workload.steps:
            places = torch.arange(workload.context, device=tokens.device).expand_as(tokens)
            given = tokens, torch.ones_like(tokens), places
            inputs = dict(zip(ours.step_inputs(), given, strict=True))
            inputs |= {name: x[:, :, :0] for name, x in ours.session.state.items()}
        try:
            options.profile.mkdir(parents=True, exist_ok=True)
            name = next(name for name, known in _EVERY.items() if known == workload)
            (options.profile / f"{name}.csv").write_text(model.profile(inputs).to_csv())
        except al.Error as error:
            print(f"no profile: {error}")
    return row


def prepare(
    options: argparse.Namespace, job: str, turn: Callable[[], Any]
) -> Callable[[], dict[str, harness.Row]]:
    """A job is a side, or `file`, and the rows that share its model. It gives fields by row."""
    side, *names = job.split()
    workload, began = _EVERY[names[0]], time.monotonic()
    if side == "file":
        write_file(options, workload.decoder)
        return dict
    torch.set_grad_enabled(False)
    if side == OURS:
        model, row = make_ours(options, workload)
        return lambda: {x: {side: row | measure_ours(options, model, _EVERY[x])} for x in names}
    torch.cuda.set_stream(torch.cuda.Stream())
    peers.benchmark_in_turns(turn)
    peer = make_peer(side, workload, options.all_logits, "cuda")
    row = {"build_s": round(time.monotonic() - began)}
    return lambda: {names[0]: {side: row | measure_peer(peer, workload)}}


def plan_jobs(names: Sequence[str], sides: Sequence[str]) -> list[str]:
    """A prompt's row and that of single tokens share ansorlite's model, and so its tuning."""
    models: dict[tuple[str, int], list[str]] = {}
    jobs = []
    for name in names:
        workload = _EVERY[name]
        models.setdefault((workload.decoder, workload.batch), []).append(name)
        is_plain = decoders.CONFIGS[workload.decoder]["model_type"] in generators.Plain.KINDS
        suitable = PEERS[: 1 if not is_plain else 3 if workload.steps else 2]
        jobs += [f"{side} {name}" for side in suitable if side in sides]
    return [" ".join([OURS, *rows]) for rows in models.values() if OURS in sides] + jobs


def summary(workload: Workload, row: harness.Row) -> harness.Row:
    """The share of the bandwidth, and the speedup over the fastest right peer on the same card."""
    ours, found = row[OURS], {"bytes": bytes_read(workload), "gb_per_s": measure_bandwidth()}
    share = {"bandwidth_share": round(found["bytes"] / ours["us"] / 1e3 / found["gb_per_s"], 3)}
    others = [row[side] for side in PEERS if side in row]
    times = [peer["us"] for peer in others if peer["is_right"] and peer["card"] == ours["card"]]
    return found | share | {"speedup": round(min(times) / ours["us"], 2) if times else None}


def main() -> None:
    parser = harness.parser(__doc__, _EVERY)
    parser.add_argument("--seconds", type=float, default=120, help="of tuning; 0 applies the log")
    parser.add_argument("--sides", nargs="*", choices=[OURS, *PEERS], default=[OURS, *PEERS])
    parser.add_argument("--jobs", type=int, default=14, help="models that are prepared at once")
    examples.add_folder(parser)
    parser.add_argument("--file-type", choices=["float32", "float16"], help="of the file's floats")
    parser.add_argument("--all-logits", action="store_true", help="not only the last token's")
    parser.add_argument("--profile", type=Path, help="a folder for each row's launches, as CSV")
    options = parser.parse_args()
    results, names = harness.Results(options, _EVERY, WORKLOADS), options.rows or WORKLOADS
    jobs = plan_jobs(names, options.sides)
    # Tuning needs the whole machine, so only the files that it reads are made beside the peers.
    tuned = [job for job in jobs if job.startswith(OURS) and options.seconds]
    jobs = [job.replace(OURS, "file") if job in tuned else job for job in jobs]
    failed = []

    def record(job: str, rows: dict[str, harness.Row] | None) -> None:
        for name, fields in (rows or {}).items():
            results.add(name, fields)
        if rows is None or not all(x["is_right"] for row in rows.values() for x in row.values()):
            failed.append(job)

    for job, rows in together.measure_rows(partial(prepare, options), jobs, options.jobs):
        record(job, rows)
    for job in tuned:
        record(*next(together.measure_rows(partial(prepare, options), [job], 1)))
    for name in names:
        if OURS in (row := results.row(name)) and row[OURS]["card"] == row["card"]:
            results.add(name, summary(_EVERY[name], row))
    if failed:
        raise SystemExit(f"these failed, or gave wrong logits: {', '.join(failed)}")


if __name__ == "__main__":
    main()
