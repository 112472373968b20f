import os

import pytest

import ansorlite as al
from ansorlite.runtime import cache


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
