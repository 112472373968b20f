"""No command loses a file. The workers are pretended."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli import main
from ansorlite.search import driver
from support import stand_ins
from support.graphs import model_of, normal

X = normal(2, 8)
RELEASED = Path(__file__).parent.parent / "formats" / "version1.ansor"


def save(path, seed=0, **options):
    Path(path).parent.mkdir(exist_ok=True)
    weights = {"w": normal(8, 8, seed=seed)}
    onnx.save(model_of("y = MatMul(x, w)", {"x": X}, weights=weights), path, **options)


def save_apart(path, location, seed=0):
    save(path, seed, save_as_external_data=True, location=location, size_threshold=0)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def holds(path, seed):
    return np.allclose(al.load(path, device="cpu")(X), X @ normal(8, 8, seed=seed), atol=1e-4)


@pytest.fixture
def ansorlite(tmp_path, monkeypatch):
    """Runs a command, and gives the models that it saved. `said` has its warnings."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        words = [*line.split(), "--json", *["--device=cpu"] * (not line.startswith("log"))]
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            if line.startswith("tune"):
                stand_ins.pretend_everything(patch)
                words.append("--trials=1")
            done = CliRunner().invoke(main.app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        run.said, result = " ".join(str(w.message) for w in heard), json.loads(done.stdout)
        return " ".join(row["saved"] for row in result.get("networks", [result]))

    return run


@pytest.fixture
def no_work(monkeypatch):
    for name in "search.driver.tune", "compile", "load":
        monkeypatch.setattr(f"ansorlite.{name}", lambda *_, **__: pytest.fail("work has started"))
    monkeypatch.setattr("ansorlite.cli.logs._records", lambda _: pytest.fail("work has started"))


@pytest.mark.parametrize("name", ["in/w.data", "soft", "hard", "folder/w.data", "in/../in/w.data"])
@pytest.mark.parametrize(
    "line",
    [
        "compile in/m.onnx -o {}",
        "compile plain.onnx --log in/w.data -o {}",
        "tune in/m.onnx -o {}",
        "tune in/m.onnx --log {}",
        "tune plain.onnx in/m.onnx --report {}",
        "tune plain.onnx --load-log in/w.data -o {}",
        "tune plain.onnx --inputs x=in/w.data --log {}",
        "tune softmax --shape rows=1,columns=8 --log in/w.data -o {}",
        "profile in/m.onnx --csv {}",
        "run in/w.data -o {}",
    ],
)
def test_no_name_of_a_file_that_is_read_can_be_written(ansorlite, no_work, line, name):
    save("plain.onnx")
    save_apart("in/m.onnx", "w.data")
    os.symlink("in/w.data", "soft")
    os.link("in/w.data", "hard")
    os.symlink("in", "folder")
    before = contents()
    with pytest.raises(al.Error, match=r"would overwrite|cannot be the log"):
        ansorlite(line.format(name))
    assert contents() == before


@pytest.mark.parametrize("place", ["branch", "function", "default", "sparse"])
def test_weights_are_protected_wherever_the_model_names_them(ansorlite, no_work, place):
    file = model_of("y = Neg(x)", {"x": X})
    attribute = file.graph.node[0].attribute.add
    tensor = {
        "branch": lambda: attribute().g.node.add().attribute.add().g.initializer.add(),
        "function": lambda: file.functions.add().node.add().attribute.add().t,
        "default": lambda: file.functions.add().attribute_proto.add().t,
        "sparse": lambda: attribute().sparse_tensor.values,
    }[place]()
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="deep.data")
    Path("m.onnx").write_bytes(file.SerializeToString())
    Path("deep.data").write_bytes(b"weights")
    with pytest.raises(al.Error, match=r"would overwrite deep\.data"):
        ansorlite("compile m.onnx -o deep.data")


@pytest.mark.parametrize("path", ["/proc/out", "gone/out", "dangling", "n" * 300, "/proc/"])
@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx -o {}",
        "tune m.onnx -o {}",
        "tune m.onnx --report {}",
        "tune softmax --shape rows=1,columns=8 -o {}",
        "profile m.onnx --csv {}",
        "run m.onnx -o {}",
        "log merge a.jsonl -o {}",
        "log train a.jsonl -o {}",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(ansorlite, no_work, line, path):
    save("m.onnx")
    os.symlink("gone/out", "dangling")
    with pytest.raises(al.Error, match=r"cannot write|saved as one file"):
        ansorlite(line.format(path))
    assert sorted(os.listdir()) == ["dangling", "m.onnx"]


def test_only_the_same_network_is_replaced_and_compile_spares_a_tuned_one(ansorlite):
    save("encoder/model.onnx", seed=1)
    save("decoder/model.onnx", seed=2)
    assert ansorlite("compile encoder/model.onnx") == "model.ansor"
    assert ansorlite("compile encoder/model.onnx") == "model.ansor" and not ansorlite.said
    assert ansorlite("tune encoder/model.onnx --log log") == "model.ansor"
    assert ansorlite("tune encoder/model.onnx --log log") == "model.ansor"
    assert ansorlite("tune decoder/model.onnx") == "model-2.ansor"
    assert "other weights, so the model is saved as model-2.ansor" in ansorlite.said
    assert ansorlite("tune decoder/model.onnx") == "model-2.ansor"
    tuned = contents()
    assert ansorlite("compile encoder/model.onnx --log log") == "model-3.ansor"
    assert "model.ansor holds a tuned model" in ansorlite.said
    assert ansorlite("compile encoder/model.onnx") == "model-4.ansor"
    assert tuned.items() <= contents().items()
    assert holds("model.ansor", 1) and holds("model-2.ansor", 2)
    assert ansorlite("compile decoder/model.onnx -o model.ansor") and holds("model.ansor", 2)


def test_weights_count_wherever_they_are_stored(ansorlite):
    save("a/m.onnx", seed=1)
    save_apart("b/m.onnx", "w.data", seed=1)
    save_apart("c/m.onnx", "w.data", seed=2)
    assert Path("b/m.onnx").read_bytes() == Path("c/m.onnx").read_bytes()
    saved = [ansorlite(f"compile {folder}/m.onnx") for folder in "abc"]
    assert saved == ["m.ansor", "m.ansor", "m-2.ansor"]


def test_a_file_of_unknown_origin_is_kept(ansorlite):
    save("m.onnx")
    shutil.copy(RELEASED, "m.ansor")
    Path("m-2.ansor").write_text("notes")
    os.mkdir("m-3.ansor")
    os.symlink("elsewhere", "m-4.ansor")
    before = contents()
    assert ansorlite("tune m.onnx --log m-5.ansor") == "m-6.ansor"
    assert before.items() <= contents().items()


def test_namesakes_share_a_folder_and_each_finds_its_own_model_again(ansorlite):
    save("a/m.onnx", seed=1)
    save("b/m.onnx", seed=2)
    assert ansorlite("tune a/m.onnx b/m.onnx -o out") == "out/m.ansor out/m-2.ansor"
    assert ansorlite("tune b/m.onnx a/m.onnx -o out") == "out/m-2.ansor out/m.ansor"
    assert ansorlite("tune b/m.onnx -o out/") == "out/m-2.ansor"
    assert holds("out/m.ansor", 1) and holds("out/m-2.ansor", 2)


def test_a_name_that_is_taken_during_tuning_is_left_alone(ansorlite, monkeypatch):
    def tune(*arguments, real=driver.tune):
        Path("m.ansor").write_text("another run's")
        return real(*arguments)

    save("m.onnx")
    monkeypatch.setattr(driver, "tune", tune)
    assert ansorlite("tune m.onnx") == "m-2.ansor"
    assert Path("m.ansor").read_text() == "another run's"


def test_a_suffix_counts_in_any_case(ansorlite):
    save("M.ONNX")
    np.save("x.npy", X)
    ansorlite(f"run {ansorlite('tune M.ONNX --log log')} --inputs x.npy -o Y.NPY")
    np.testing.assert_allclose(np.load("Y.NPY"), X @ normal(8, 8), atol=1e-4)
    ansorlite("log merge log -o LOG.GZ")
    assert Path("LOG.GZ").read_bytes().startswith(b"\x1f\x8b")


def test_a_network_comes_through_a_pipe(ansorlite):
    save("m.onnx")
    np.save("sample.npy", X)
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(Path("m.onnx").read_bytes())
        assert holds(ansorlite(f"compile /dev/fd/{reader} --inputs sample.npy -o m.ansor"), 0)
