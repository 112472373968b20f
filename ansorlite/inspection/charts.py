"""The report's charts, as SVG. A launch's mark shows its name, and links to its source."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ansorlite.inspection.text import printable

_SVG, _XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
_COLOURS = {"measured": "#2b6cb0", "predicted": "#b7791f"}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Mark:
    """One launch that has a time."""

    title: str
    #: The id of the element that shows its source.
    anchor: str
    start_us: float
    end_us: float
    #: How long it worked; less than the span if it started early and waited.
    busy_us: float
    flops: int
    bytes: int
    peak_tflops: float


def curve(points: Sequence[tuple[float, float]], seconds: float, kind: str) -> str:
    """`points` are seconds and microseconds; `kind` is "measured" or "predicted"."""
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(2.8, "tuning time, s", f"latency, µs, {kind}")
        moments, latencies = zip(*points, (seconds, points[-1][1]), strict=True)
        axes.step(moments, latencies, where="post", color=_COLOURS[kind], linewidth=2)
        axes.set(xlim=(0, None), ylim=(0, 1.1 * max(latencies)))
        axes.grid(axis="y", alpha=0.3)
        return _svg(axes)


def roofline(marks: Sequence[Mark], bandwidth: float, kind: str) -> str:
    """`bandwidth` is in GB/s. Every mark must do some arithmetic."""
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(3.6, "FLOP for each byte", f"TFLOP/s, {kind}")
        intensities = [mark.flops / mark.bytes for mark in marks]
        peaks = sorted({mark.peak_tflops for mark in marks}, reverse=True)
        ridge = peaks[0] * 1e3 / bandwidth
        across = np.geomspace(min(*intensities, 1) / 2, 3 * max(*intensities, ridge), 200)
        for peak in peaks:
            axes.loglog(across, np.minimum(across * bandwidth / 1e3, peak), color="#718096")
            axes.text(across[-1], 1.1 * peak, f"{peak:.0f} TFLOP/s", ha="right", va="bottom")
        longest = max(mark.busy_us for mark in marks)
        for number, (mark, intensity) in enumerate(zip(marks, intensities, strict=True)):
            size = 4 + 10 * (mark.busy_us / longest) ** 0.5
            style = {"ms": size, "alpha": 0.6, "color": _COLOURS[kind], "gid": f"mark{number}"}
            axes.plot(intensity, mark.flops / mark.busy_us / 1e6, "o", **style)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        return _svg(axes, marks)


def timeline(marks: Sequence[Mark], kind: str) -> str:
    """Each launch takes the first line that is free when it starts."""
    ends: dict[int, float] = {}
    lines = []
    for mark in marks:
        line = next((n for n, end in ends.items() if end <= mark.start_us), len(ends))
        ends[line] = mark.end_us
        lines.append(line)
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(0.9 + 0.35 * len(ends), f"time within a run, µs, {kind}", "")
        for number, (mark, line) in enumerate(zip(marks, lines, strict=True)):
            style = {"color": _COLOURS[kind], "alpha": (0.9, 0.55)[number % 2]}
            span = mark.end_us - mark.start_us
            (bar,) = axes.barh(-line, span, left=mark.start_us, **style)  # type: ignore[arg-type]
            bar.set_gid(f"mark{number}")
        axes.set(yticks=[], xlim=(0, None))
        axes.spines["left"].set_visible(False)
        return _svg(axes, marks)


def _axes(height: float, across: str, up: str) -> Axes:
    return Figure((9, height), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _svg(axes: Axes, marks: Sequence[Mark] = ()) -> str:
    figure = axes.get_figure(root=True)
    assert figure is not None
    blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text := io.StringIO(), format="svg", metadata=blank)
    root = ElementTree.fromstring(text.getvalue())
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
        if link := element.attrib.pop(f"{{{_XLINK}}}href", None):
            element.set("href", link)
    for group in list(root.iter("g")):
        if (name := group.attrib.pop("id", "")).startswith("mark"):
            mark = marks[int(name.removeprefix("mark"))]
            group.tag, group.attrib["href"] = "a", f"#{mark.anchor}"
            ElementTree.SubElement(group, "title").text = printable(mark.title)
    del root.attrib["width"], root.attrib["height"]
    return ElementTree.tostring(root, encoding="unicode")
