"""Write the tables and the chart of the docs from the rows in `benchmarks/results`."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGES = (
    ROOT / "README.md",
    *(
        ROOT / "docs" / f"{name}.md"
        for name in ("performance", "shapes", "checking", "language-models")
    ),
)
_NAMES = {
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "bert": "BERT-base",
    "vit_b_16": "ViT-B/16",
    "gpt2": "GPT-2",
    "vae_decoder": "Stable Diffusion's VAE decoder",
    "unet": "Stable Diffusion's U-Net, two levels",
    "bert_large": "BERT-large",
    "convnext_tiny": "ConvNeXt-T",
    "whisper_encoder": "Whisper-small's encoder",
    "densenet121": "DenseNet-121",
    "lstm": "LSTM",
    "yolov8s": "YOLOv8s",
}
_DECODERS = {"llama-1b": "Llama-3.2-1B", "llama-8b": "Llama-3.1-8B", "smollm2": "SmolLM2-135M"}
_PEERS = "max-autotune", "eager"

Rows = Mapping[str, Mapping[str, Any]]


def read(name: str, having: str = "times") -> Rows:
    rows = json.loads((RESULTS / f"{name}.json").read_text())
    return {key: row for key, row in rows.items() if having in row}


def _title(workload: str) -> str:
    name, _, batch = workload.rpartition("-")
    return f"{_NAMES[name]}, {batch}"


def _us(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}" if time >= 10 else f"{time:.2f}"


def _times(row: Mapping[str, Any], *names: str) -> list[str]:
    return [_us(row["times"][name]["us"]) for name in names]


def _error(error: float) -> str:
    return f"{error:.1e}".replace("e-0", "e-")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [headings, *rows]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(headings) - 1), *lines[1:]])


def _with_mean(headings: Sequence[str], lines: Sequence[Sequence[str]], rows: Rows) -> str:
    speedups = [row["speedup"] for row in rows.values()]
    cells = [[*line, f"{speedup:.2f}×"] for line, speedup in zip(lines, speedups, strict=True)]
    mean = f"**{statistics.geometric_mean(speedups):.2f}×**"
    cells.append(["geometric mean", *[""] * (len(headings) - 1), mean])
    return _table([*headings, "speedup"], cells)


def _vendor_us(row: Mapping[str, Any]) -> float:
    return float(min(time["us"] for who, time in row["times"].items() if who != "ansorlite"))


def _ranges() -> str:
    rows = [
        [
            _NAMES[name.removesuffix("-ranged")],
            size.replace("x", " × "),
            *(_us(times[run]["us"]) for run in ("ranged", size)),
            f"{times['ranged']['us'] / times[size]['us'] - 1:.0%}",
        ]
        for name, row in read("budgets").items()
        if name.endswith("-ranged")
        for size, times in row["times"].items()
    ]
    return _table(["network", "sizes", "for the range, µs", "for those sizes, µs", "slower"], rows)


def _deploying() -> str:
    rows = [
        [
            _title(name) if "load_s" in row else name,
            f"{row['ratio'] - 1:+.1%}",
            f"{row['load_s']:.2f}" if "load_s" in row else "",
        ]
        for name, row in read("deploying", having="ratio").items()
    ]
    return _table(["network or operator", "apart", "load, s"], rows)


def _races() -> str:
    counts = {
        "kernels": "kernels",
        "racing": "racing",
        "caught_by_repeats": "caught by repeats",
        "caught_by_scan": "caught by the scan",
        "flagged_by_scan": "refused by the scan",
    }
    rows = [
        [
            f"{task}, {version}",
            *(found[count] for count in counts),
            f"{found['seconds_of_repeats']:.3f}",
            _us(found["best_us"]),
        ]
        for task, row in read("races", having="fenced").items()
        for version, found in (("no wait", row["unfenced"]), ("as generated", row["fenced"]))
    ]
    return _table(["product", *counts.values(), "repeats, s", "fastest, µs"], rows)


def _decoding() -> str:
    """Only times with right logits are shown, and only peers on the same card."""
    rows, cards = [], set()
    for name, row in read("decoding", having="speedup").items():
        if not (ours := row["ansorlite"])["is_right"]:
            continue
        decoder, _, batch = name.rpartition("-")
        cards.add(ours["card"])
        peers = (
            [
                x["us"]
                for x in map(row.get, sides)
                if x and x["is_right"] and x["card"] == ours["card"]
            ]
            for sides in (["hugging-face"], ["module", "module-masked"])
        )
        work = "a prompt of 512" if batch == "prompt" else f"batch {batch}"
        rows.append(
            [
                f"{_DECODERS.get(decoder, decoder)}, {work}",
                f"{ours['tuning_s']:.0f}" if ours["tuning_s"] else "from a log",
                _us(ours["us"]),
                *(_us(min(times)) if times else "" for times in peers),
                f"{row['speedup']:.2f}×" if row["speedup"] else "",
                f"{ours['tokens_per_s']:,}",
                "" if batch == "prompt" else f"{row['bandwidth_share']:.0%}",
                _error(ours["error"]),
            ]
        )
    times = (f"{who}, µs" for who in ("ansorlite", "Hugging Face", "plain module"))
    rest = "speedup", "tokens a second", "of the bandwidth", "error"
    return _table([f"on {' and '.join(sorted(cards))}", "tuning, s", *times, *rest], rows)


def _headline(networks: Rows, operators: Rows) -> str:
    def line(title: str, rivals: str, rows: Rows) -> list[str]:
        speedups = [row["speedup"] for row in rows.values()]
        mean, span = statistics.geometric_mean(speedups), (min(speedups), max(speedups))
        return [
            f"{len(rows)} {title} {rivals}",
            f"**{mean:.2f}×**",
            "{:.2f}× to {:.2f}×".format(*span),
        ]

    rows = [
        line("networks,", "against the faster of `torch.compile` and eager PyTorch", networks),
        line("operators,", "against cuBLAS, cuDNN and PyTorch's fused kernels", operators),
    ]
    return _table(["speedup of", "geometric mean", "range"], rows)


def tables() -> dict[str, str]:
    """A tuned network's time stands in `speed` alone. Other runs give ratios within themselves."""
    networks, operators, first = read("networks"), read("operators"), "network, batch"
    speed = [[_title(name), *_times(row, "fp16", *_PEERS)] for name, row in networks.items()]
    on_h100, on_h200 = read("retimed"), read("retimed-h200")
    details = [
        [
            _title(name),
            f"{row['times']['untuned']['us'] / row['times']['fp16']['us']:.2f}×",
            f"{row['roofline']['us'] / row['times']['fp16']['us']:.0%}",
            "{fp16:.0f} / {eager:.0f}".format(**row["peak_mib"]),
        ]
        for name, row in on_h200.items()
    ]
    tuning = [
        [
            _title(name),
            f"{row['tuning_s']:.0f}",
            f"{row['trials']:,}",
            row["kernels"],
            f"{row['tuner']['before_us'] / row['tuner']['after_us']:.2f}×",
        ]
        for name, row in read("networks", having="tuner").items()
    ]
    effort = "tuning, s", "trials", "kernels", "defaults over tuned"
    memory = "peak MiB, ours / eager"
    others = {"bf16": on_h100, "fp32": on_h100, "tf32": on_h200}
    precisions = [
        [_title(name), *(_error(row["error"][who]) for who in ("eager", "fp16"))]
        + [f"{_error(r[name]['error'][p])}, {_times(r[name], p)[0]} µs" for p, r in others.items()]
        for name, row in on_h100.items()
    ]
    single = [
        [name, *_times(row, "ansorlite"), _us(_vendor_us(row))] for name, row in operators.items()
    ]
    return {
        "headline": _headline(networks, operators),
        "speed": _with_mean(
            [first, *(f"{x}, µs" for x in ("ansorlite", *_PEERS))], speed, networks
        ),
        "details": _table([first, "untuned over tuned", "roofline", memory], details),
        "tuning": _table([first, *effort], tuning),
        "precisions": _table(
            [first, "eager fp16", "fp16", "bf16", "fp32", "tf32, H200"], precisions
        ),
        "operators": _with_mean(["operator", "ansorlite, µs", "vendor, µs"], single, operators),
        "ranges": _ranges(),
        "deploying": _deploying(),
        "races": _races(),
        "decoding": _decoding(),
    }


def fill_page(page: str) -> str:
    """The page with each table between `<!-- name -->` and `<!-- end -->` written anew."""
    made = tables()
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{made[found[1]]}".rstrip() + "\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def chart(path: Path) -> None:
    from matplotlib.figure import Figure

    networks = {_title(name): row for name, row in read("networks").items()}
    panels = {
        "Networks, against the faster of torch.compile and eager": networks,
        "Operators, against cuBLAS, cuDNN and PyTorch's kernels": read("operators"),
    }
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        speedups = [row["speedup"] for row in rows.values()]
        colours = ["#2b6cb0" if speedup >= 1 else "#c05621" for speedup in speedups]
        axes.bar_label(axes.barh(list(rows), speedups, color=colours), fmt="%.2f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(f"speedup in fp16 on {next(iter(rows.values()))['card']}")
        axes.margins(x=0.12, y=0.02)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill_page(page.read_text()))
    chart(ROOT / "docs" / "speedups.png")
