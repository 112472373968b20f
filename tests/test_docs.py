"""The manual describes this code."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import onnx

import ansorlite as al
from ansorlite.frontend import functions, registry
from ansorlite.plan.target import TARGETS
from ansorlite.sketches.space import SKETCHES, Space
from benchmarks import conformance, corpus, models, report
from support.graphs import model_of, normal, relative_error

DOCS = Path(__file__).parent.parent / "docs"
SOURCE = DOCS.parent / "ansorlite"


def test_the_operator_table_is_that_of_the_stored_run_and_lists_all_that_is_lowered():
    page = conformance.PAGE.read_text()
    assert conformance.fill_page(page, json.loads(conformance.RESULTS.read_text())) == page
    assert set(re.findall(r"[\w.]+", page)) >= {*registry.LOWERINGS, *functions.EXPANDED}


def test_the_tables_of_speeds_are_those_of_the_stored_results():
    for page in (page.read_text() for page in report.PAGES):
        assert re.search(r"<!-- (headline|speed|untuned|ranges|races|decoding|serving) -->\n", page)
        assert report.fill_page(page) == page


def test_the_example_of_a_definition_computes_what_it_says(ray):
    example = re.findall(r"```python\n(.*?)```", (DOCS / "api.md").read_text(), re.S)[-1]
    exec(example, scope := {"al": al})
    kernel = al.auto_schedule(scope["task"], trials=0, device="cpu")
    x, up, gate = normal(128, 512), normal(512, 1024) / 20, normal(512, 1024, seed=1) / 20
    got = kernel(*(array.astype(np.float16) for array in (x, up, gate)))
    assert relative_error(got, (x @ up) * (x @ gate) / (1 + np.exp(-x @ gate))) < 3e-3


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_readmes_examples_run_with_smaller_budgets(ray, tmp_path, monkeypatch):
    readme, x, w = DOCS.parent / "README.md", normal(4, 32), normal(32, 16)
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of("y = MatMul(input, w)", {"input": x}, weights={"w": w}), "net.onnx")
    example, _ = blocks(readme)  # The other is run with the page on language models.
    exec(re.sub(r"(seconds|trials)=\d+", "trials=1", example), scope := {"x": x})
    assert relative_error(scope["outputs"]["y"], x @ w) < 2e-3
    assert "tl.dot" in scope["kernel"].source
    command = blocks(readme, "sh")[0].split("&& tune_network")[1].replace("30", "5").split()
    subprocess.run([sys.executable, "-m", "ansorlite", "tune", *command], check=True)
    subprocess.run([sys.executable, "-m", *blocks(readme, "sh")[1].split()[:5]], check=True)
    assert (tmp_path / "net" / "net_example.c").exists()
    assert al.load("tiny.ansor").outputs == ["output"]


def test_the_examples_of_extensions_work_together(ray, monkeypatch):
    monkeypatch.setattr("ansorlite.tasks.workloads.WORKLOADS", {})
    exec("\n".join(blocks(DOCS / "extending.md")), scope := {"al": al, "__name__": "page"})
    own = {"cost_model": scope["FewWaves"](), "policy": scope["BestOfMany"]}
    kernel = al.auto_schedule(scope["scaled"](8, 64), 2, rules=[scope["either_way"]], **own)
    np.testing.assert_array_equal(kernel(x := normal(8, 64)), 2 * x)


def test_the_table_of_real_models_is_that_of_the_stored_run():
    page, results = models.PAGE.read_text(), json.loads(models.RESULTS.read_text())
    assert models.fill_page(page, results) == page
    assert all(models.is_right(row) for rows in results.values() for row in rows.values())


def paired_products():
    body = "h = MatMul(x, w); a, b = Split<axis=1, num_outputs=2>(h); y = Mul(a, b)"
    file = model_of(body, {"x": (256, 64)}, weights={"w": normal(64, 256)}, opset=18)
    return al.extract_tasks(file, precision="fp16")[0]


def test_the_knob_table_lists_exactly_the_knobs_that_rules_ask_for():
    sketches, knobs, _ = re.split(r"(?m)^## .*", (DOCS / "knobs.md").read_text())
    assert re.findall(r"(?m)^\| `(\w+)`", sketches) == list(SKETCHES)
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \|.+\|.+\| (.+) \|$", knobs))
    tasks = [
        *corpus.held_out_tasks(),
        al.tasks.attention(8, 16, 1024, 64, causal=True),
        al.tasks.attention(8, 16, 1024, 80),
        al.tasks.matmul(4096, 4096, 4096),
        al.tasks.conv2d(8, 28, 28, 128, 128, 1, dtype="float32"),
        al.tasks.conv2d(8, 28, 28, 128, 128, 3, groups=32),
        paired_products(),
    ]
    asked, random = {}, Random(0)
    for task in tasks:
        space = Space(task.definition, TARGETS["h100"], chained=True)
        for _ in range(60):
            for knob, options in space.sample(random).options.items():
                asked.setdefault(re.sub(r"(?<=_[kr])\d+$", "", knob), set()).update(
                    map(str, options)
                )
    assert listed.keys() == asked.keys()
    for knob, values in listed.items():
        if words := re.findall(r"`(\w+)`", values):
            assert set(words) == asked[knob], knob

    # A knob that none of those tasks reaches is still found in the source.
    for node in (n for path in SOURCE.glob("sketches/**/*.py") for n in nodes_of(path)):
        match node:
            case ast.Call(ast.Attribute(attr="among" | "whether"), [ast.Constant(knob), *_]):
                assert re.sub(r"(?<=_[kr])\d+$", "", knob) in listed


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text()))


def test_the_architecture_lists_every_private_import():
    listed = (DOCS / "architecture.md").read_text().partition("## Private interfaces")[2]
    paths = [path for folder in SOURCE.iterdir() for path in folder.glob("**/*.py")]
    imports = (n for path in paths for n in nodes_of(path) if isinstance(n, ast.ImportFrom))
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    private = {name for name in names if re.match(r"(?!ansorlite)\w.*\._", name)}
    assert private
    assert not [name for name in private if name.rpartition(".")[2] not in listed]


def test_the_source_files_that_pages_name_exist():
    for page in [*DOCS.glob("*.md"), DOCS.parent / "CONTRIBUTING.md"]:
        for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
            assert (SOURCE / name).exists() or (DOCS.parent / name).exists(), (page, name)


def test_the_table_of_races_follows_the_benchmarks_rows(tmp_path, monkeypatch):
    for path in report.RESULTS.glob("*.json"):
        (tmp_path / path.name).symlink_to(path)
    (races := tmp_path / "races.json").unlink()
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    page = "<!-- races -->\n<!-- end -->"
    counts = {"kernels": 9, "racing": 6, "caught_by_repeats": 4, "caught_by_scan": 5}
    row = counts | {"flagged_by_scan": 7, "seconds_of_repeats": 0.02, "best_us": 41.5}
    races.write_text(json.dumps({"small": {"unfenced": row, "fenced": row | {"racing": 0}}}))
    assert "| small, no wait | 9 | 6 | 4 | 5 | 7 | 0.020 | 41.5 |" in report.fill_page(page)


def test_links_lead_somewhere():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [h.replace(",", "").replace(" ", "-") for h in headings], (
                    page,
                    name,
                    anchor,
                )
