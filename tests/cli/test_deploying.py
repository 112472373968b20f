import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli import main
from support.graphs import model_of, normal

RELEASED = Path(__file__).parent.parent / "formats" / "version1.ansor"


def ansorlite(*arguments):
    return CliRunner().invoke(main.app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = model_of("y = MatMul(x, w)", {"x": normal(2, 8)}, weights={"w": normal(8, 4)})
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model = al.compile(file, shapes={"batch": (1, 4)}, device="cpu", target="a100")
    model.save(path := tmp_path_factory.mktemp("saved") / "net.ansor")
    return path


def test_info_gives_the_signature_the_weights_and_the_gpu(saved):
    lines = ansorlite("info", saved).splitlines()
    assert lines[:3] == [
        "input 'x': float32[batch, 8]",
        "output 'y': float32[batch, 4]",
        "batch: 1 to 4",
    ]
    assert {"weights: 128 bytes", "checked on: no GPU yet"} <= set(lines)
    facts = json.loads(ansorlite("info", saved, "--json"))
    assert facts["inputs"]["x"]["shape"] == ["batch", 8] and facts["ranges"] == {"batch": [1, 4]}
    assert "A100" in facts["targets"][0] and not facts["is_checked"]


def test_info_reads_a_released_model_and_refuses_other_files():
    assert json.loads(ansorlite("info", RELEASED, "--json"))["kernels"] > 0
    with pytest.raises(al.Error, match="is not a saved model"):
        ansorlite("info", __file__)


def test_a_missing_library_is_named_with_its_remedy(capsys, monkeypatch):
    monkeypatch.setattr("warnings.showwarning", None)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(SystemExit, match="1"):
        main._run(lambda: __import__("xgboost"))
    assert 'needs xgboost; install any variant of it, or ansorlite with its extra "tuning"' in (
        capsys.readouterr().err
    )


def test_export_writes_what_the_method_does(saved, tmp_path):
    said = ansorlite("export", saved, "-o", tmp_path / "a", "--name", "mine", "--device", "cpu")
    al.load(saved, device="cpu").export(tmp_path / "b", name="mine")
    a, b = ({x.name: x.read_bytes() for x in (tmp_path / n).iterdir() if x.is_file()} for n in "ab")
    assert said == f"Saved {tmp_path / 'a'}\n" and "mine.h" in a and a == b
