"""The manual describes this code."""

import json
import re
from pathlib import Path

import numpy as np

import ansorlite as al
from ansorlite.frontend import functions, operators, registry  # noqa: F401
from benchmarks import conformance, report
from support.graphs import normal, relative_error

DOCS = Path(__file__).parent.parent / "docs"


def test_the_operator_table_is_that_of_the_stored_run_and_lists_all_that_is_lowered():
    page = conformance.PAGE.read_text()
    assert conformance.filled(page, json.loads(conformance.RESULTS.read_text())) == page
    assert set(re.findall(r"[\w.]+", page)) >= {*registry.LOWERINGS, *functions.EXPANDED}


def test_the_tables_of_speeds_are_those_of_the_stored_results():
    for page in (page.read_text() for page in report.PAGES):
        assert "<!-- speed -->\n| network" in page
        assert report.filled(page) == page


def test_the_example_of_a_definition_computes_what_it_says(ray):
    example = re.findall(r"```python\n(.*?)```", (DOCS / "api.md").read_text(), re.S)[-1]
    exec(example, scope := {"al": al})
    kernel = al.auto_schedule(scope["task"], trials=0, device="cpu")
    x, up, gate = normal(128, 512), normal(512, 1024) / 20, normal(512, 1024, seed=1) / 20
    got = kernel(*(array.astype(np.float16) for array in (x, up, gate)))
    assert relative_error(got, (x @ up) * (x @ gate) / (1 + np.exp(-x @ gate))) < 3e-3
