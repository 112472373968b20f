import subprocess
import sys
from importlib import metadata

import numpy as np
import onnx
import pytest

from ansorlite.cli.main import main
from support.graphs import model_of, normal

X, W = normal(4, 40), normal(40, 24)


@pytest.fixture(autouse=True)
def files(tmp_path):
    file = model_of("m = MatMul(x, w); file = Relu(m)", {"x": ["batch", 40]}, "file", {"w": W})
    onnx.save(file, tmp_path / "net.onnx")
    np.savez(tmp_path / "x.npz", x=X)


@pytest.fixture
def ansorlite(tmp_path):
    def run(line):
        command = [sys.executable, "-m", "ansorlite", *line.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def here(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # The command replaces it.

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ansorlite", *line.split()])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, "".join(capsys.readouterr())

    return run


def test_a_file_is_tuned_saved_and_run(ansorlite, device, tmp_path):
    done = ansorlite(f"tune net.onnx --shape batch=4 --trials 8 --precision fp16 --device {device}")
    kind, other = (
        ("predicted", "Network, measured") if device == "cpu" else ("measured", "predicted")
    )
    for words in (
        "MatMul+Relu 4x24 over 40",
        "100.0%",
        f"Network, {kind}",
        "Error against onnxruntime",
    ):
        assert words in done.stdout
    assert other not in done.stdout
    assert "starting workers" in done.stderr
    assert (
        "file: float32[4, 24]"
        in ansorlite("run net.ansor --inputs x.npz -o y.npz --device cpu").stdout
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["file"], np.maximum(X @ W, 0), atol=0.03)


def test_compile_and_tasks_take_their_shapes_from_sample_inputs(here, tmp_path):
    assert "MatMul+Relu 4x24" in here("tasks net.onnx --inputs x.npz")[1]
    here("compile net.onnx --inputs x.npz --device cpu -o out.ansor")
    assert (tmp_path / "out.ansor").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune net.onnx", "the sizes of ['batch'] are not known"),
        ("tune net.onnx --shape batch", "--shape takes batch=8"),
        ("tune net.onnx -o nowhere/net.ansor", "its folder does not exist"),
        ("tasks net.onnx --inputs net.onnx", "as an .npz file"),
    ],
)
def test_an_error_is_one_message_without_a_traceback(here, line, message):
    status, shown = here(line)
    assert status == 1 and message in shown.splitlines()[-1]
    assert "Traceback" not in shown


def test_names_from_a_file_cannot_steer_the_terminal(here):
    name = "\x1b[2J[bold]"
    file = model_of("y = custom.F(x)", {"x": X})
    file.graph.node[0].op_type = file.graph.node[0].output[0] = file.graph.output[0].name = name
    onnx.save(file, "unknown.onnx")
    body = [onnx.helper.make_node("Relu", ["a"], ["b"])]
    function = file.functions.add(domain="custom", name=name, input=["a"], output=["b"], node=body)
    function.opset_import.add(version=17)
    function.attribute_proto.append(onnx.helper.make_attribute("unused", 1))
    onnx.save(file, "net.onnx")
    np.save("given.npy", X)
    assert here("compile net.onnx --device cpu")[0] == 0
    for line, expected in (
        ("tasks unknown.onnx", 1),
        ("tasks net.onnx", 0),
        ("run net.ansor --device cpu --inputs given.npy", 0),
        ("profile net.ansor --device cpu --inputs given.npy", 0),
    ):
        status, shown = here(line)
        assert status == expected
        assert "\x1b" not in shown and r"\x1b[2J[bold]" in shown


def test_the_version_is_the_installed_one(here):
    assert here("--version") == (0, f"ansorlite {metadata.version('ansorlite')}\n")
