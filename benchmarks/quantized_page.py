"""Write the stored results of `benchmarks.quantized` into the manual."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "quantized.json"
PAGE = ROOT / "docs" / "quantized.md"


def table(rows: Mapping[str, Any]) -> str:
    lines = [
        "| row | µs | against | its µs | speedup | tuning, s | also | card |",
        "|---|--:|---|--:|--:|--:|---|---|",
    ]
    for name, row in rows.items():
        (_, ours), (other, theirs) = row["times"].items()
        notes = []
        for key, unit in ("launches", "launches"), ("weights_mib", "MiB of weights"):
            if key in row:
                notes.append("{:,.0f} {unit} against {:,.0f}".format(*row[key].values(), unit=unit))
        if "error" in row:
            notes.append(f"error against float64 {row['error']:.0e}")
        cells = name, f"{ours['us']:,.0f}", other, f"{theirs['us']:,.0f}", f"{row['speedup']:.2f}×"
        rest = f"{row['tuning_s']:.0f}", ", ".join(notes), row["card"].removeprefix("NVIDIA ")
        lines.append(f"| {' | '.join((*cells, *rest))} |")
    return "\n".join(lines)


def fill_page(page: str) -> str:
    rows = "No run of these rows is stored."
    if RESULTS.exists():
        rows = table(json.loads(RESULTS.read_text()))
    return re.sub("(?s)(<!-- quantized -->\n).*?(<!-- end -->)", rf"\g<1>{rows}\n\g<2>", page)


if __name__ == "__main__":
    PAGE.write_text(fill_page(PAGE.read_text()))
