"""How models and kernels appear in a notebook."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Sequence

from ansorlite.errors import quantity
from ansorlite.inspection.report import Report, Trial
from ansorlite.inspection.text import html_table, html_text
from ansorlite.plan.plan import Launch, Plan


def _time(value: float | None, measured: bool) -> str:
    if value is None:
        return "not measured"
    return f"{value:.2f} us {'measured' if measured else 'predicted'}"


def _details(title: str, content: str) -> str:
    return f"<details><summary>{html_text(title)}</summary>{content}</details>"


def _code(text: object) -> str:
    return f"<pre>{html.escape(str(text))}</pre>"


def model_html(title: str, plan: Plan | None, report: Report | None) -> str:
    parts = [f"<p><b>{html_text(title)}</b></p>"]
    if report is not None:
        before, after = (_time(x, report.measured) for x in (report.before_us, report.after_us))
        line = f"{quantity(len(report.history), 'trial')}. Before: {before}. After: {after}."
        if report.error is not None:
            line += f" Error against {report.reference}: {report.error:.1e}."
        if report.kept_fp32:
            line += f" Kept in fp32: {', '.join(report.kept_fp32)}."
        parts.append(f"<p>{html_text(line)}</p>")
    if plan is not None:
        ends = (
            (role, name, plan.buffers[b].dtype, f"[{', '.join(map(str, plan.buffers[b].shape))}]")
            for role, names in (("input", plan.inputs), ("output", plan.outputs))
            for name, b in names.items()
        )
        rows = ((n, x.label, ", ".join(x.nodes), x.schedule) for n, x in enumerate(plan.launches))
        parts.append(html_table(["", "name", "type", "shape"], ends))
        headings = "launch", "operators", "ONNX nodes", "schedule"
        parts.append(_details("Kernels", html_table(headings, rows)))
    return "".join(parts)


def kernel_html(
    launch: Launch, latency_us: float | None, predicted_us: float | None, history: Sequence[Trial]
) -> str:
    time = _time(predicted_us, False) if latency_us is None else _time(latency_us, True)
    outcomes = Counter(trial.outcome for trial in history).most_common()
    facts = {
        "ONNX nodes": ", ".join(launch.nodes),
        "schedule": str(launch.schedule),
        "time": time,
        "trials": ", ".join(f"{count} {outcome}" for outcome, count in outcomes),
    }
    table = html_table(["Kernel", launch.label], (pair for pair in facts.items() if pair[1]))
    return table + _code(launch.definition) + _details("Triton source", _code(launch.spec.source))
