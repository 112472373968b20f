import subprocess
import sys

import numpy as np
import onnx
import pytest

from ansorlite.cli.main import main
from support.graphs import model_of, normal

X, W = normal(4, 40), normal(40, 24)


@pytest.fixture
def ansorlite(tmp_path):
    file = model_of("m = MatMul(x, w); file = Relu(m)", {"x": ["batch", 40]}, "file", {"w": W})
    onnx.save(file, tmp_path / "net.onnx")
    np.savez(tmp_path / "x.npz", x=X)

    def run(line, status=0):
        command = [sys.executable, "-m", "ansorlite", *line.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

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


def test_compile_and_tasks_take_their_shapes_from_sample_inputs(ansorlite, tmp_path):
    assert "MatMul+Relu 4x24" in ansorlite("tasks net.onnx --inputs x.npz").stdout
    ansorlite("compile net.onnx --inputs x.npz --device cpu -o out.ansor")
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
def test_an_error_is_one_message_without_a_traceback(ansorlite, line, message):
    stderr = ansorlite(line, status=1).stderr
    assert message in stderr
    assert "Traceback" not in stderr


def test_names_from_a_file_cannot_steer_the_terminal(tmp_path, monkeypatch, capsys):
    name = "\x1b[2J[bold]"
    file = model_of("y = custom.F(x)", {"x": X})
    file.graph.node[0].op_type = file.graph.node[0].output[0] = file.graph.output[0].name = name
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # The command replaces it.
    onnx.save(file, "unknown.onnx")
    body = [onnx.helper.make_node("Relu", ["a"], ["b"])]
    function = file.functions.add(domain="custom", name=name, input=["a"], output=["b"], node=body)
    function.opset_import.add(version=17)
    function.attribute_proto.append(onnx.helper.make_attribute("unused", 1))
    onnx.save(file, "net.onnx")
    np.save("given.npy", X)
    for line, status in (
        ("tasks unknown.onnx", 1),
        ("tasks net.onnx", 0),
        ("compile net.onnx --device cpu && run net.ansor --device cpu --inputs given.npy", 0),
        ("profile net.ansor --device cpu --inputs given.npy", 0),
    ):
        for command in line.split(" && "):
            monkeypatch.setattr(sys, "argv", ["ansorlite", *command.split()])
            with pytest.raises(SystemExit) as end:
                main()
            assert end.value.code == status
        shown = "".join(capsys.readouterr())
        assert "\x1b" not in shown and r"\x1b[2J[bold]" in shown
