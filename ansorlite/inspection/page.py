"""The page that `--report` writes: one file, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from ansorlite.inspection import charts
from ansorlite.inspection.profile import Profile, bytes_moved, peak_tflops
from ansorlite.inspection.report import Report, Trial, before_and_after, tally
from ansorlite.inspection.text import printable
from ansorlite.ir.definition import Definition
from ansorlite.plan.plan import Launch
from ansorlite.plan.target import Target

_CAUSES = {
    "compile_error": "Triton refused it",
    "too_large": "it needs more memory than it may have",
    "wrong": "it disagreed with the reference",
    "crash": "it took its worker down",
    "timeout": "it took too long to compile or run",
    "spills": "it spills registers",
}
_EXAMPLES = 5


@dataclass(frozen=True)
class Tuned:
    """A network, or one operator."""

    name: str
    report: Report
    target: Target
    launches: Sequence[Launch]
    #: Only if its launches were timed inside the network.
    profile: Profile | None = None


def page(tuned: Sequence[Tuned], curve: Sequence[tuple[float, float]]) -> str:
    """`curve` has the measured sum of the tasks' best times, by the seconds of the run."""
    first = tuned[0].report
    title = f"Tuning {', '.join(each.name for each in tuned)}"
    if first.measured:
        notice = f"Times were measured on {first.where}."
    else:
        notice = f"No GPU was used. Every time is the cost model's prediction for {first.where}."
        curve = _predicted_curve([each.report for each in tuned])
    parts = [
        f"<h1>{_text(title)}</h1>",
        f'<p class="notice">{_text(notice)} {tally(first.history, first.seconds)}.</p>',
        _results(tuned),
        _progress(curve, first, len(tuned)),
        _failures(first.history),
    ]
    for number, each in enumerate(tuned):
        parts += [f"<h1>{_text(each.name)}</h1>"] * (len(tuned) > 1)
        parts += [_tasks(each.report), *_speeds(each, number), _sources(each, number)]
    style = resources.files(__package__).joinpath("page.css").read_text()
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{_text(title)}</title><style>{style}</style></head>\n"
        f'<body class="{first.kind}">{"".join(parts)}</body></html>\n'
    )


def _text(text: object) -> str:
    return html.escape(printable(text))


def _section(heading: str, note: str, content: str = "") -> str:
    return f"<section><h2>{heading}</h2><p>{_text(note)}</p>{content}</section>\n"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>\n{body}</table></div>'


def _bar(text: str, share: float) -> str:
    return f'{text}<span class="bar"><span style="width: {share:.1%}"></span></span>'


def _results(tuned: Sequence[Tuned]) -> str:
    kind = tuned[0].report.kind
    rows = (
        [
            _text(each.name),
            str(len(each.launches)),
            *before_and_after(report),
            _text(report.error_note or "-") if report.error is None else f"{report.error:.1e}",
        ]
        for each in tuned
        for report in [each.report]
    )
    times = f"before, µs, {kind}", f"after, µs, {kind}"
    reference = " or ".join(dict.fromkeys(each.report.reference for each in tuned))
    table = _table(["", "launches", *times, f"error against {reference}"], rows)
    kept = [list(map(_text, (x.name, *pair))) for x in tuned for pair in x.report.kept_fp32.items()]
    return table + (_table(["", "kept in fp32", "because"], kept) if kept else "")


def _predicted_curve(reports: Sequence[Report]) -> list[tuple[float, float]]:
    """The sum falls as each task's kernel is accepted."""
    if any(report.before_us is None for report in reports):
        return []
    accepted = {trial.task: trial.seconds for trial in reports[0].history}
    gains = [
        (accepted.get(task.name, 0.0), task.weight * (task.before_us - task.after_us))
        for report in reports
        for task in report.tasks
        if task.before_us and task.after_us
    ]
    points = [(0.0, sum(report.before_us or 0.0 for report in reports))]
    for seconds, gain in sorted(gains):
        points.append((seconds, points[-1][1] - gain))
    return points


def _progress(curve: Sequence[tuple[float, float]], report: Report, networks: int) -> str:
    heading = "Latency over tuning time"
    if not curve:
        return _section(heading, "The run ended before every task had a time.")
    note = f"Each task's best {report.kind} time so far, summed over its calls"
    note += " in all the networks." if networks > 1 else "."
    if report.measured:
        note += " Tasks are timed alone, so the sum differs from a run of the whole."
    return _section(heading, note, charts.curve(curve, report.seconds, report.kind))


def _failures(history: Sequence[Trial]) -> str:
    failed = defaultdict(list)
    for trial in history:
        if trial.outcome != "ok":
            failed[trial.outcome].append(trial)
    if not failed:
        return _section("Failures by cause", "No trial failed.")
    parts = []
    for outcome, trials in sorted(failed.items(), key=lambda pair: -len(pair[1])):
        more = f"<p>And {len(trials) - _EXAMPLES} more.</p>" * (len(trials) > _EXAMPLES)
        shown = "".join(
            f"<p>{_text(trial.task)}: {_text(trial.schedule)}</p>{_code(trial.message)}"
            for trial in trials[:_EXAMPLES]
        )
        summary = f"<b>{len(trials)} {_text(outcome)}</b>: {_CAUSES.get(outcome, 'it failed')}"
        parts.append(f"<details><summary>{summary}</summary>{shown}{more}</details>")
    count = sum(map(len, failed.values()))
    note = f"{count} of {len(history)} trials failed. A kernel that fails is not used."
    return _section("Failures by cause", note, "".join(parts))


def _tasks(report: Report) -> str:
    most = max((task.trials for task in report.tasks), default=0) or 1
    rows = (
        [
            _text(task.name),
            str(task.weight),
            _bar(str(task.trials), task.trials / most),
            "-" if share is None else _bar(f"{share:.1%}", share),
            *before_and_after(task),
        ]
        for task, share in report.shares
    )
    times = f"before, µs, {report.kind}", f"after, µs, {report.kind}"
    note = "Before is a task's default schedule, and after the chosen one, each on its own."
    note += " Trials include those that the log had." * report.measured
    table = _table(["task", "calls", "trials", "share of the time", *times], rows)
    return _section("Trials per task", note, table)


def _speeds(tuned: Tuned, number: int) -> list[str]:
    kind, marks = tuned.report.kind, list(_marks(tuned, number))
    if tuned.profile is not None:
        note = "One typical run, traced inside the network. Launches that overlap are stacked."
    else:
        note = f"Not a trace: each kernel's {kind} time on its own, laid end to end."
    if missing := len(tuned.launches) - len(marks):
        note += f" {missing} of the launches have no time, and are left out."
    roof = (
        f"The lines are the GPU's nominal peaks, with {tuned.target.bandwidth:.0f} GB/s of memory; "
        "data in the cache can pass them. A larger dot is a longer launch. Point at a dot or a bar "
        "for its name, and click it for its source."
    )
    working = [mark for mark in marks if mark.flops and mark.bytes and mark.busy_us]
    return [
        _section("Roofline", roof, charts.roofline(working, tuned.target.bandwidth, kind))
        if working
        else _section("Roofline", "No kernel both does arithmetic and has a time."),
        _section("Kernel timeline", note, charts.timeline(marks, kind) if marks else ""),
    ]


def _marks(tuned: Tuned, number: int) -> Iterator[charts.Mark]:
    alone, now = _times_alone(tuned), 0.0
    for place, launch in enumerate(tuned.launches):
        if tuned.profile is not None:
            row = tuned.profile.kernels[place]
            start, end, busy = row.start_us, row.end_us, row.busy_us
        else:
            busy = alone.get(launch.definition)
            start, end = now, (now := now + (busy or 0.0))
        if start is not None and end is not None and busy is not None:
            title = f"{place}: {launch.label}, {busy:.2f} µs {tuned.report.kind}"
            work = launch.static_definition.flops, bytes_moved(launch.static_definition)
            peak = peak_tflops(launch, tuned.target)
            yield charts.Mark(title, _anchor(launch, number), start, end, busy, *work, peak)


def _times_alone(tuned: Tuned) -> dict[Definition, float | None]:
    times = {task.key: task.after_us for task in tuned.report.tasks}
    return {launch.definition: times.get(launch.definition.key) for launch in tuned.launches}


def _anchor(launch: Launch, number: int) -> str:
    return f"kernel-{number}-{launch.spec.digest}"


def _code(text: object, anchor: str = "") -> str:
    lines = "\n".join(map(_text, str(text).splitlines()))
    return f'<pre id="{anchor}">{lines}</pre>' if anchor else f"<pre>{lines}</pre>"


def _sources(tuned: Tuned, number: int) -> str:
    places = defaultdict(list)
    for place, launch in enumerate(tuned.launches):
        places[launch.spec.digest].append(place)
    parts = []
    for same in places.values():
        launch = tuned.launches[same[0]]
        nodes = ", ".join(node for place in same for node in tuned.launches[place].nodes)
        summary = f"{', '.join(map(str, same))}: {_text(launch.label)}"
        facts = [str(launch.schedule), *[f"ONNX nodes: {nodes}"] * bool(nodes)]
        inside = "".join(f"<p>{_text(fact)}</p>" for fact in facts)
        inside += _code(launch.spec.source, _anchor(launch, number))
        parts.append(f"<details><summary>{summary}</summary>{inside}</details>\n")
    note = "Each kernel's schedule and Triton source, after the numbers of its launches."
    return _section("Kernels", note, "".join(parts))
