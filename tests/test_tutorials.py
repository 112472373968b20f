"""The notebooks run. Each asserts its own answers."""

import re
from pathlib import Path

import huggingface_hub
import pytest

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

FOLDER = Path(__file__).parent.parent / "tutorials"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_draws_and_says_whether_it_had_a_gpu(path):
    stored, fresh = nbformat.read(path, 4), nbformat.read(path, 4)
    for name in re.findall(r'NAME = \\"(\S+/\S+)\\"', path.read_text()):
        try:
            huggingface_hub.hf_hub_download(name, "config.json")
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
    nbclient.execute(fresh, cwd=str(FOLDER), timeout=600)
    for notebook in stored, fresh:
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        shown = [output.get("data", {}) for output in outputs]
        assert any("image/png" in data for data in shown)
        first = outputs[0].get("text", "")
        assert first.startswith(("No GPU", "Measured on")) or "no GPU" in notebook.cells[0].source
        if any("progress=True" in cell.source for cell in notebook.cells):
            assert sum(" trial" in data.get("text/plain", "") for data in shown) == 1
