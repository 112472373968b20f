"""Saved models of format 2, which every later version must open. Never write this file again."""

from pathlib import Path

import numpy as np
import pytest
import torch

import ansorlite as al

HERE = Path(__file__).parent


def test_a_cache_in_place_with_a_branch_and_sizes_as_data(device):
    """It is attention over a cache of `x @ w`, which starts anew unless `go_on`."""
    model = al.load(HERE / "version2.ansor", device=device)
    plan = model.executable.package.plan
    roles = {argument.role for launch in plan.launches for argument in launch.spec.arguments}
    assert plan.caches and plan.size_rules.readings and roles >= {"address", "stored_size"}
    assert model.metadata == {"purpose": "a fixture"}
    w, keys = (torch.arange(256).view(16, 16) % 7 - 3) / 16, torch.empty(1, 0, 16)
    for step, (count, go_on) in enumerate([(2, False), (3, False), (1, True), (3, True)]):
        x = torch.randn(1, count, 16, generator=torch.Generator().manual_seed(step))
        keys = torch.cat([keys, x @ w], 1) if go_on else x @ w
        got = model(x.numpy(), np.array([go_on]))
        np.testing.assert_allclose(got, (x @ keys.mT).softmax(-1) @ keys, atol=1e-5)
    with pytest.raises(al.Error, match="is full"):
        model(x.numpy(), np.array([True]))
    np.testing.assert_allclose(model.state["cache"].cpu(), keys, atol=1e-5)
