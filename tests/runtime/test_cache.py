import os

import pytest
from triton import knobs

import ansorlite as al
from ansorlite.runtime import cache
from ansorlite.runtime.build import build, cached_binary, compile_with_triton
from support.graphs import model_of, normal


def test_the_cache_drops_what_was_unused_for_longest_and_nothing_else(monkeypatch, tmp_path):
    monkeypatch.setenv("ANSORLITE_CACHE", str(tmp_path))
    monkeypatch.setenv("ANSORLITE_CACHE_MB", "1")
    digests, content = [f"{number:020x}" for number in (1, 2, 3, 4, 64)], bytes(300_000)
    for age, digest in enumerate(digests[:-1]):
        cache.store(90, digest, content)
        (path,) = tmp_path.glob(f"*/*/{digest}")
        os.utime(path, (age, age))
    (notes := path.with_name("notes.txt")).write_bytes(content * 9)
    assert cache.fetch(90, digests[0]) == content
    cache.store(90, digests[-1], content)
    assert [bool(cache.fetch(90, digest)) for digest in digests] == [True, False, False, True, True]
    assert notes.exists()


def test_a_limit_that_is_no_number_is_an_error(monkeypatch):
    monkeypatch.setenv("ANSORLITE_CACHE_MB", "2G")
    with pytest.raises(al.Error, match="ANSORLITE_CACHE_MB must be a whole number"):
        cache.settings()


@pytest.fixture
def spec(monkeypatch, tmp_path):
    monkeypatch.setenv("ANSORLITE_CACHE", str(tmp_path / "kernels"))
    file = model_of("a = Mul(x, x); y = Add(a, x)", {"x": normal(256)})
    (task,) = al.extract_tasks(file)
    return al.space_of(task, target="h100").candidate().spec


@pytest.mark.parametrize(
    ("name", "value"), [("TRITON_DEFAULT_FP_FUSION", "0"), ("DISABLE_PTXAS_OPT", "1")]
)
def test_a_build_under_other_settings_is_tritons_own_and_is_kept_apart(
    spec, monkeypatch, name, value
):
    usual = build(spec, 90).cubin
    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        assert build(spec, 90).cubin == compile_with_triton(spec, 90).asm["cubin"] != usual
    assert cached_binary(spec, 90).cubin == usual


def test_which_settings_share_an_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("ANSORLITE_CACHE", str(tmp_path))
    cache.store(90, digest := "1" * 20, b"usual")
    (libdevice := tmp_path / "libdevice.bc").write_bytes(b"another")
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 12.1\n")
    ptxas.chmod(0o755)
    for name, value, expected in (
        ("TRITON_DISABLE_LINE_INFO", "1", b"usual"),  # As in the workers.
        ("TRITON_CACHE_DIR", tmp_path, b"usual"),
        ("TRITON_DISABLE_LINE_INFO", "0", b""),
        ("TRITON_F32_DEFAULT", "tf32x3", b""),
        ("TRITON_OVERRIDE_ARCH", "sm80", b""),
        ("DISABLE_MMA_V3", "1", b""),
        ("DISABLE_LLVM_OPT", "disable-lsr", b""),
        ("TRITON_LIBDEVICE_PATH", libdevice, b""),
        ("TRITON_PTXAS_PATH", ptxas, b""),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            assert cache.fetch(90, digest) == expected, name
    with knobs.language.scope(), knobs.compilation.scope():
        knobs.language.default_fp_fusion = False
        assert not cache.fetch(90, digest)
        knobs.compilation.override = True
        cache.store(90, digest, b"edited by hand")
        assert not cache.fetch(90, digest)
    assert cache.fetch(90, digest) == b"usual"


def test_kernels_are_built_although_no_cache_can_be_written(spec, monkeypatch):
    for name in "ANSORLITE_CACHE", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, "/dev/null/cache")
    with knobs.cache.scope():
        cache.ensure_triton_cache()
        assert build(spec, 90).cubin.startswith(b"\x7fELF")
