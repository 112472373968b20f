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
        for name in ("performance", "search", "shapes", "checking", "language-models", "deploying")
    ),
)
_NAMES = {
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "bert": "BERT-base",
    "vit_b_16": "ViT-B/16",
    "gpt2": "GPT-2",
    "vae_decoder": "VAE decoder",
    "unet": "U-Net",
    "bert_large": "BERT-large",
    "convnext_tiny": "ConvNeXt-T",
    "whisper_encoder": "Whisper-small's encoder",
    "densenet121": "DenseNet-121",
    "lstm": "LSTM",
    "yolov8s": "YOLOv8s",
}
_DECODERS = {"llama-1b": "Llama-3.2-1B", "llama-8b": "Llama-3.1-8B", "smollm2": "SmolLM2-135M"}
_FIRST = "network, batch"
_HELD_OUT = ROOT / "cost_model" / "held_out.json"

Rows = Mapping[str, Mapping[str, Any]]


def read(name: str, having: str = "times") -> Rows:
    rows = json.loads((RESULTS / f"{name}.json").read_text())
    return {key: row for key, row in rows.items() if having in row}


def _title(workload: str, between: str = ", ") -> str:
    name, _, batch = workload.rpartition("-")
    return _NAMES[name] + between + batch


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
    pairs = [
        (_NAMES[name.removesuffix("-ranged")], size, times["ranged"]["us"], times[size]["us"])
        for name, row in read("budgets").items()
        if name.endswith("-ranged")
        for size, times in row["times"].items()
    ]
    pairs += [
        (_NAMES["yolov8s"], size, times["ranged"]["us"], times["fixed"]["us"])
        for size, times in sorted(read("dynamic", having="tuning_s")["detector-ranged"].items())
        if size.endswith("pixels")
    ]
    rows = [
        [name, re.sub(r"(?<=\d)x", " × ", size), _us(ranged), _us(own), f"{ranged / own - 1:.0%}"]
        for name, size, ranged, own in pairs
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


def _serving() -> str:
    titles = {
        "resnet50-1": "ResNet-50 at batch 1",
        "bert-ranged": "BERT-base, of another size in each call",
        "smollm2": "SmolLM2-135M, a prompt and 127 tokens",
        "yolov8s-nms": "YOLOv8s with NMS",
    }
    rows = [
        [
            titles[name],
            *(_us(row[side]["run_us"]) for side in ("python", "c")),
            *(f"{row[side]['host_us_moving']:.1f}" for side in ("python", "c")),
            f"{row['c']['first_answer_s']:.2f}",
            *(
                f"{row['python']['run_us'] / row['python'][f'run_us_in_{n}_sessions']:.1f}×"
                for n in (4, 8)
            ),
        ]
        for name, row in read("serving", having="c").items()
    ]
    times = (f"{what} in {side}, µs" for what in ("run", "host") for side in ("Python", "C"))
    return _table(["model", *times, "start in C, s", "4 sessions", "8 sessions"], rows)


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


def _recurrence() -> str:
    rows = [
        [steps, *(_us(time["us"]) for time in times.values())]
        for steps, times in read("dynamic", having="tuning_s")["lstm-free"].items()
        if steps.endswith("steps")
    ]
    return _table(["length", "ansorlite, µs", "cuDNN, µs"], rows)


def _suppression() -> str:
    titles = {
        "nms-by-class": "NMS, with a row of scores for each class",
        "nms-by-offset": "NMS, with each class's boxes moved apart",
        "detector-nms": "YOLOv8s at 640 pixels, with NMS",
    }
    rows = [
        [titles[name], _us(ours), _us(peer), f"{peer / ours:.2f}×"]
        for name, row in read("dynamic", having="wall_us").items()
        for ours, peer in [row["wall_us"].values()]
    ]
    return _table(["wall time of", "ansorlite, µs", "PyTorch, µs", "speedup"], rows)


def _headline(networks: Rows, operators: Rows) -> str:
    def line(title: str, rivals: str, rows: Rows) -> list[str]:
        speedups = {name: row["speedup"] for name, row in rows.items()}
        ends = (end(speedups, key=speedups.__getitem__) for end in (min, max))
        return [
            f"{len(rows)} {title}, against {rivals}",
            f"**{statistics.geometric_mean(speedups.values()):.2f}×**",
            *(f"{speedups[name]:.2f}× ({name})" for name in ends),
        ]

    titled = {_title(name, " at batch "): row for name, row in networks.items()}
    rows = [
        line("networks", "the faster of `torch.compile` and eager PyTorch", titled),
        line("operators", "cuBLAS, cuDNN and PyTorch's fused kernels", operators),
    ]
    return _table(["speedup of", "geometric mean", "lowest", "highest"], rows)


def _speed(networks: Rows) -> str:
    lines = [
        [_title(name), *_times(x, "fp16", "compiled", "eager")] for name, x in networks.items()
    ]
    times = (f"{who}, µs" for who in ("ansorlite", "`torch.compile`", "eager"))
    return _with_mean([_FIRST, *times], lines, networks)


def _details(networks: Rows) -> str:
    cold = read("compiling", having="compile_s")
    rows = [
        [
            _title(name),
            f"{row['tuning_s']:.0f} of {row['budget_s']:.0f}",
            f"{row['trials']:,}",
            f"{cold[name]['compile_s']:.0f}",
            row["kernels"],
            f"{row['roofline']['us'] / row['times']['fp16']['us']:.0%}",
            "{fp16:,.0f} / {eager:,.0f}".format(**row["peak_mib"]),
            " / ".join(_error(row["error"][who]) for who in ("fp16", "eager")),
        ]
        for name, row in networks.items()
    ]
    both = "peak MiB, ours / eager", "error, ours / eager"
    return _table(
        [_FIRST, "tuning, s", "trials", "`compile`, s", "launches", "roofline", *both], rows
    )


def _untuned(networks: Rows) -> str:
    held_out = json.loads(_HELD_OUT.read_text())
    rows = [
        [
            _title(name),
            *_times(row, "untuned"),
            f"{row['times']['fp16']['us'] / row['times']['untuned']['us']:.0%}",
        ]
        for name, row in networks.items()
        if name in held_out
    ]
    return _table([_FIRST, "untuned, µs", "of the tuned speed"], rows)


def _precisions() -> str:
    runs = {"bf16": read("retimed"), "tf32": read("retimed-h200")}
    rows = [
        [_title(name)]
        + [f"{_error(r[name]['error'][p])}, {_times(r[name], p)[0]} µs" for p, r in runs.items()]
        for name in runs["bf16"]
    ]
    return _table([_FIRST, "bf16", "tf32, H200"], rows)


def tables() -> dict[str, str]:
    networks, operators = read("networks"), read("operators")
    single = [
        [name, *_times(row, "ansorlite"), _us(_vendor_us(row))] for name, row in operators.items()
    ]
    return {
        "headline": _headline(networks, operators),
        "speed": _speed(networks),
        "details": _details(networks),
        "untuned": _untuned(networks),
        "precisions": _precisions(),
        "operators": _with_mean(["operator", "ansorlite, µs", "vendor, µs"], single, operators),
        "ranges": _ranges(),
        "recurrence": _recurrence(),
        "suppression": _suppression(),
        "deploying": _deploying(),
        "serving": _serving(),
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
    figure = Figure(figsize=(12, 6), layout="constrained")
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
