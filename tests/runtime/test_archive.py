"""A saved model that is damaged gives one clear error, or else the right answer."""

import json
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import pytest

import ansorlite as al
from support.graphs import normal

FORMATS = Path(__file__).parent.parent / "formats"


def test_damaged_bytes_never_change_an_answer(tmp_path):
    whole, random, x = (FORMATS / "version1.ansor").read_bytes(), Random(0), normal(20, 64)
    wanted, refused = al.load(FORMATS / "version1.ansor", device="cpu")(x), 0
    for _ in range(400):
        damaged = bytearray(whole)
        place = random.choice([random.randrange(len(whole)), -random.randrange(1, 260)])
        damaged[place] ^= 1 << random.randrange(8)
        (tmp_path / "m.ansor").write_bytes(damaged)
        try:
            np.testing.assert_array_equal(al.load(tmp_path / "m.ansor", device="cpu")(x), wanted)
        except al.Error:
            refused += 1
    assert refused > 200


def places(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from places(data[key])


@pytest.mark.parametrize("name", ["version1.ansor", "version1-shared.ansor"])
def test_a_mutated_manifest_loads_or_is_refused(name, tmp_path):
    with zipfile.ZipFile(FORMATS / name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    random, refused = Random(0), 0
    for _ in range(400):
        manifest = json.loads(members["manifest.json"])
        parent, key = random.choice(list(places(manifest)))
        parent[key] = random.choice([None, -1, 0, 2**70, "", "../x", "#999", [], {}, [[]], 1.5])
        with zipfile.ZipFile(tmp_path / "m.ansor", "w") as archive:
            for member, content in (members | {"manifest.json": json.dumps(manifest)}).items():
                archive.writestr(member, content)
        try:
            al.load(tmp_path / "m.ansor", device="cpu")
        except al.Error as error:
            assert "m.ansor" in str(error) or "providers" in str(error)
            refused += 1
    assert refused > 100
