"""The manual describes this code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import ansorlite as al
from ansorlite.frontend import functions, registry
from benchmarks import conformance, models, report
from support.graphs import model_of, normal, relative_error

DOCS = Path(__file__).parent.parent / "docs"


def test_the_operator_table_is_that_of_the_stored_run_and_lists_all_that_is_lowered():
    page = conformance.PAGE.read_text()
    assert conformance.filled(page, json.loads(conformance.RESULTS.read_text())) == page
    assert set(re.findall(r"[\w.]+", page)) >= {*registry.LOWERINGS, *functions.EXPANDED}


def test_the_tables_of_speeds_are_those_of_the_stored_results():
    for page in (page.read_text() for page in report.PAGES):
        assert re.search(r"<!-- (speed|ranges) -->\n\| network", page)
        assert report.filled(page) == page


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
    (example,) = blocks(readme)
    exec(re.sub(r"(seconds|trials)=\d+", "trials=1", example), scope := {"x": x})
    assert relative_error(scope["outputs"]["y"], x @ w) < 2e-3
    assert "tl.dot" in scope["kernel"].source
    command = blocks(readme, "sh")[0].split("&& tune_network")[1].replace("30", "5").split()
    subprocess.run([sys.executable, "-m", "ansorlite", "tune", *command], check=True)
    assert al.load("tiny.ansor").outputs == ["output"]


def test_the_examples_of_extensions_work_together(ray, monkeypatch):
    monkeypatch.setattr("ansorlite.tasks.workloads.WORKLOADS", {})
    exec("\n".join(blocks(DOCS / "extending.md")), scope := {"al": al, "__name__": "page"})
    own = {"cost_model": scope["FewWaves"](), "policy": scope["BestOfMany"]}
    kernel = al.auto_schedule(scope["scaled"](8, 64), 2, rules=[scope["either_way"]], **own)
    np.testing.assert_array_equal(kernel(x := normal(8, 64)), 2 * x)


def test_the_table_of_real_models_is_that_of_the_stored_run():
    page, results = models.PAGE.read_text(), json.loads(models.RESULTS.read_text())
    assert models.filled(page, results) == page
    assert all(models.is_right(row) for rows in results.values() for row in rows.values())


def test_links_lead_somewhere():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [h.replace(" ", "-") for h in headings], (page, name, anchor)
