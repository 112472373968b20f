"""Saving a model and exporting a kernel treat the file that is there as other tools do."""

import os
import stat
import threading
import zipfile
from io import BytesIO

import pytest

import ansorlite as al
from ansorlite.runtime import files
from support.graphs import model_of, normal


@pytest.fixture(scope="module")
def model():
    return al.compile(model_of("y = Neg(x)", {"x": normal(4)}), device="cpu")


@pytest.fixture(params=["save", "export"])
def write(request, model):
    return model.save if request.param == "save" else model.kernels[0].export


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_is_kept_and_links_are_followed(write, mode, tmp_path):
    (tmp_path / "store").mkdir()
    (real := tmp_path / "store" / "real").write_bytes(b"old")
    real.chmod(mode)
    (tmp_path / "near").symlink_to("store/real")
    (tmp_path / "far").symlink_to("near")
    write(tmp_path / "far")
    assert [os.readlink(tmp_path / name) for name in ("far", "near")] == ["near", "store/real"]
    assert real.stat().st_size > 100 and stat.S_IMODE(real.stat().st_mode) == mode
    assert os.listdir(real.parent) == ["real"]


def test_a_link_to_nothing_gets_its_file_with_the_usual_mode(write, tmp_path):
    (tmp_path / "link").symlink_to(longest := "é" * 127)
    write(tmp_path / "link")
    (tmp_path / "usual").touch()
    assert (tmp_path / longest).lstat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept(write, tmp_path):
    (path := tmp_path / "theirs").touch()
    os.chown(path, 1234, 4321)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)


def test_a_write_protected_file_is_refused(write, tmp_path, monkeypatch):
    (path := tmp_path / "kept").write_bytes(b"old")
    path.chmod(0o444)
    if os.getuid() == 0:  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda *_, **__: False)
    with pytest.raises(al.Error, match="Permission denied"):
        write(path)
    assert path.read_bytes() == b"old"


def test_a_loop_of_links_and_an_impossible_name_are_errors(write, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for name in "loop", "a\0b", "n" * 300, "":
        with pytest.raises(al.Error, match=r"cannot (save|export)"):
            write(tmp_path / name)
    assert os.listdir(tmp_path) == ["loop"]


def test_a_pipe_is_written_to_and_stays_a_pipe(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    files.check_writable(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    model.save(pipe)
    reader.join(60)
    assert pipe.is_fifo() and "manifest.json" in zipfile.ZipFile(BytesIO(*received)).namelist()


def test_a_descriptor_is_appended_to(tmp_path):
    with (tmp_path / "out").open("ab", buffering=0) as out:
        out.write(b"earlier, ")
        with files.replacing(tmp_path / f"/dev/fd/{out.fileno()}") as file:
            file.write(b"later")
    assert (tmp_path / "out").read_bytes() == b"earlier, later"
